"""The links of `acme doctor` from pyverbs to the subnet manager, and the daemon's privileges."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import attrs

import libacm
from ibacm import privileges
from ibacm.admin.protocol import Document

from ..control import NotRunning, Stuck
from ..subcommands import port_name
from .diagnosis import Broken, Finding, Patient, note, skipped

DEVICES = Path("/sys/class/infiniband")

_START_SM = "start a subnet manager (`systemctl start opensm`, or the switch's); see `sminfo`"
# The buffers alone. The adapter's own queues come on top, so a limit under this cannot do.
_BYTES_PER_RECEIVE = 296
_BYTES_PER_QUEUE_PAIR = 36 << 10
_SA_RECEIVES = 256


@attrs.frozen
class _Port:
    device: str
    number: int
    state: str  # DOWN, INIT, ARMED or ACTIVE
    physical_state: str = ""
    lid: int = 0
    sm_lid: int = 0

    def __str__(self) -> str:
        return f"{self.device} port {self.number}"


def _read_ports() -> list[_Port]:
    """The InfiniBand ones, from sysfs, which needs no rights."""
    ports = []
    for folder in sorted(DEVICES.glob("*/ports/*")):
        with contextlib.suppress(OSError, ValueError, IndexError):
            names = "link_layer", "state", "phys_state", "lid", "sm_lid"
            layer, state, physical, lid, sm_lid = (
                (folder / name).read_text().split()[-1] for name in names
            )
            if layer == "InfiniBand":
                where = folder.parents[1].name, int(folder.name)
                ports.append(_Port(*where, state, physical, int(lid, 16), int(sm_lid, 16)))
    return ports


def _ports(patient: Patient) -> list[_Port]:
    """The daemon knows only whether a port is active; sysfs, why not."""
    known = {} if patient.control.is_simulated else {str(port): port for port in _read_ports()}
    if not patient.status:
        return list(known.values())
    ports = []
    for each in patient.status["ports"]:
        state = "ACTIVE" if each["active"] else "DOWN"
        port = _Port(each["device"], each["port"], state, "", each["lid"], each["sm_lid"])
        ports.append(port if each["active"] else known.get(str(port), port))
    return ports


def check_pyverbs(patient: Patient) -> Finding:
    if patient.control.is_simulated:
        return skipped("the subnet is simulated")
    if patient.status:
        return Finding("loaded by the daemon")
    from ibacm.fabric.interface import FabricError
    from ibacm.fabric.verbs import VerbsFabric

    try:
        VerbsFabric()
    except FabricError as error:
        raise Broken(
            str(error).partition(": install")[0],
            "install the package python3-pyverbs, and ibacm in a virtual environment made with"
            " --system-site-packages; with no InfiniBand, try `ibacm --simulate 4`",
        ) from None
    return Finding("loads in this Python")


def check_device(patient: Patient) -> Finding:
    problems = [f"{name}: {why}" for name, why in patient.status.get("device_problems", {}).items()]
    if ports := _ports(patient):
        names = ", ".join(dict.fromkeys(port.device for port in ports))
        return note("; ".join([names, *problems])) if problems else Finding(names)
    if _read_ports():
        raise Broken(
            f"the daemon cannot use the adapter ({'; '.join(problems) or 'verbs do not list it'})",
            "`modprobe ib_uverbs`, install its libibverbs provider (ibverbs-providers), and see"
            " that the daemon may open /dev/infiniband/uverbs*",
        )
    if others := sorted(path.name for path in DEVICES.glob("*")):
        raise Broken(
            f"no port of {', '.join(others)} is InfiniBand",
            "RoCE and iWARP need no ibacm; to switch an adapter's port, `mlxconfig -d DEVICE set"
            " LINK_TYPE_P1=IB`",
        )
    raise Broken(
        f"there is no RDMA device in {DEVICES}",
        "load the adapter's driver, as in `modprobe mlx5_ib` (`lspci -k` names it); with no"
        " InfiniBand, try `ibacm --simulate 4`",
    )


def check_port(patient: Patient) -> Finding:
    """A second port with no cable is usual. Whether an address needs it is asked later."""
    ports = _ports(patient)
    linked = [port for port in ports if port.state != "DOWN"]
    if linked:
        return Finding(", ".join(f"{port} is {_describe(port)}" for port in ports))
    mend = "check the cable and the switch's port; `ibstat` shows the state"
    if all(port.physical_state == "Disabled" for port in ports):
        mend = (
            f"`ibportstate -C {ports[0].device} -P {ports[0].number} -D 0 {ports[0].number} enable`"
        )
    raise Broken(", ".join(f"{port} is {_describe(port)}" for port in ports), mend)


def _describe(port: _Port) -> str:
    if port.state == "ACTIVE":
        return f"active with LID {port.lid}"
    if port.state == "DOWN":
        return f"down ({port.physical_state})" if port.physical_state else "down"
    return f"linked ({port.state})"


def check_sm(patient: Patient) -> Finding:
    ports = _ports(patient)
    active = [port for port in ports if port.state == "ACTIVE"]
    if not active:
        waiting = next(port for port in ports if port.state != "DOWN")
        raise Broken(f"{waiting} has a link, but no subnet manager has activated it", _START_SM)
    # A port stays active when its SM dies, so only an answer proves that there is one.
    mute = {port_name(port) for port in patient.status.get("ports", ()) if port["sa_problem"]}
    askers = {port_name(each): each for each in patient.status.get("endpoints", ())}
    answers = [_ask_sa(patient, each) for name, each in askers.items() if name not in mute]
    if answers and all(answers):
        return Finding(f"answers at LID {', '.join(dict.fromkeys(answers))}")
    return skipped(f"last seen at LID {active[0].sm_lid}; only a working daemon can ask it")


def _ask_sa(patient: Patient, endpoint: Document) -> str:
    """The SM's LID; empty if the question never got that far."""
    gid = endpoint["gid"]
    try:
        patient.client.query_sa(libacm.PathRecord(dgid=gid, sgid=gid, pkey=endpoint["pkey"]))
    except (libacm.ResolveTimeout, libacm.ServiceTimeout):
        raise Broken(
            f"the SA at LID {endpoint['sm_lid']} does not answer {port_name(endpoint)}", _START_SM
        ) from None
    except (libacm.ServiceError, libacm.BadSource, libacm.NotConnected):
        return ""
    except libacm.AcmError:
        pass  # a limited member has no path to itself, but "no" is an answer too
    return str(endpoint["sm_lid"])


def check_privileges(patient: Patient) -> Finding:
    if excuse := _why_not_judged(patient):
        return excuse
    who, held = _holder(patient)
    endpoints = patient.status.get("endpoints")
    # Older kernels do not ask for the capability, so a refusal is the better evidence.
    if any(each["qkey_refused"] for each in endpoints) if endpoints else "CAP_NET_RAW" not in held:
        raise Broken(
            f"{who} lacks CAP_NET_RAW, which ibacm needs to ask peers and to answer them",
            "start the daemon as root with that capability, as `systemctl restart ibacm` does;"
            " in a container, add --cap-add NET_RAW",
        )
    for port in patient.status.get("ports", ()):
        if port["active"] and port["sa_problem"] and "locked memory" not in port["sa_problem"]:
            raise Broken(
                f"{port_name(port)} has no channel to the SA: {port['sa_problem']}",
                "see that the daemon may open /dev/infiniband/*; for umad, `modprobe ib_umad`",
            )
    if "CAP_NET_ADMIN" not in held:
        return note(f"{who} lacks CAP_NET_ADMIN, so the kernel asks the SA for its own paths")
    return Finding(f"{who} has {', '.join(held)}")


def check_locked_memory(patient: Patient) -> Finding:
    if excuse := _why_not_judged(patient):
        return excuse
    who, held = _holder(patient)
    status = patient.status
    limit = status["locked_memory_limit"] if status else privileges.locked_memory_limit()
    if limit is None:
        return Finding("unlimited")
    if "CAP_IPC_LOCK" in held:
        return Finding(f"CAP_IPC_LOCK lifts the limit of {limit >> 10} KiB")
    depths = [int(patient.option("recv_depth"))] * (len(status.get("endpoints", ())) or 1)
    depths += [_SA_RECEIVES] * (patient.option("sa_transport") == "verbs")
    needed = sum(depth * _BYTES_PER_RECEIVE + _BYTES_PER_QUEUE_PAIR for depth in depths)
    problems = [each["group_problem"] for each in status.get("endpoints", ())]
    problems += [each["sa_problem"] for each in status.get("ports", ())]
    if limit < needed or any("locked memory" in problem for problem in problems if problem):
        raise Broken(
            f"{who} may lock only {limit >> 10} KiB, and ibacm's queues need over"
            f" {max(needed, limit) >> 10} KiB",
            "start the daemon after `ulimit -l unlimited` (LimitMEMLOCK=infinity under systemd)"
            " or with CAP_IPC_LOCK; or lower recv_depth",
        )
    return Finding(f"{limit >> 10} KiB is enough")


def _why_not_judged(patient: Patient) -> Finding | None:
    """This shell's privileges matter only if it is about to start the daemon."""
    if patient.control.is_simulated:
        return skipped("the subnet is simulated")
    if patient.status or (isinstance(patient.absence, NotRunning) and os.geteuid() == 0):
        return None
    is_stuck = isinstance(patient.absence, Stuck)
    return skipped("the daemon does not say" if is_stuck else "there is no Python ibacm to ask")


def _holder(patient: Patient) -> tuple[str, list[str]]:
    if patient.status:
        return "the daemon", patient.status["capabilities"]
    return "this shell", privileges.capabilities()
