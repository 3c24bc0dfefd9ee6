"""The checks of this node below the daemon: pyverbs, the adapter, the SM and privileges."""

from __future__ import annotations

import os

from ibacm import privileges
from ibacm.admin.node_schema import NodeStatus
from ibacm.fabric.links import DEVICES, Link, read_links

from ..control import NoControlSocket, NotRunning, Stuck
from . import endpoints
from .endpoints import option
from .findings import Broken, Finding, note, skipped
from .local import LocalNode
from .sa import check_sa_answers

# The buffers alone. The adapter's own queues come on top, so a lower limit is surely too low.
_BYTES_PER_RECEIVE = 296
_BYTES_PER_QUEUE_PAIR = 36 << 10
_SA_RECEIVES = 256

_SIMULATED = skipped("the subnet is simulated")
_NOT_VISIBLE = skipped("it cannot be seen from here; run `acme doctor` on the node itself")


def _is_hidden(node: LocalNode) -> bool:
    """Whether the daemon says nothing, and this machine's own view would be a container's."""
    return not node.status and bool(node.bound_socket or isinstance(node.absence, NoControlSocket))


def _links(node: LocalNode) -> list[Link]:
    if isinstance(node.status, NodeStatus):
        return endpoints.links_of(node.status.ports, node.status.links)
    from_sysfs = [] if node.control.is_simulated else read_links()
    return endpoints.links_of(node.status.ports, from_sysfs) if node.status else from_sysfs


def check_pyverbs(node: LocalNode) -> Finding:
    if node.control.is_simulated:
        return _SIMULATED
    if _is_hidden(node):
        return _NOT_VISIBLE
    if not node.needs_verbs:
        return skipped("addr_prot none does not need it")
    if node.status and node.status.ports:
        return Finding("loaded by the daemon")
    if node.status and not (node.full_status and node.full_status.device_problems):
        return skipped("the daemon needs it only for an InfiniBand port")
    from ibacm.fabric.pyverbs_loader import PyverbsUnavailable
    from ibacm.fabric.verbs import VerbsFabric

    try:
        VerbsFabric()
    except PyverbsUnavailable as error:
        raise Broken(error.cause, error.remedy) from None
    return Finding("loads in this Python")


def check_device(node: LocalNode) -> Finding:
    if _is_hidden(node):
        return _NOT_VISIBLE
    by_device = node.full_status.device_problems if node.full_status else {}
    problems = [f"{name}: {why}" for name, why in by_device.items()]
    if node.status and (gone := node.status.missing_ports):
        if not any(each.device in by_device for each in gone):
            raise endpoints.adapter_gone(gone)
    elif links := _links(node):
        names = ", ".join(dict.fromkeys(link.device for link in links))
        return note("; ".join([names, *problems])) if problems else Finding(names)
    if problems or read_links():
        raise Broken(
            f"the daemon cannot use the adapter ({'; '.join(problems) or 'verbs do not list it'})",
            "unless that names the cure, `modprobe ib_uverbs`, install its libibverbs provider"
            " (ibverbs-providers), and see that the daemon may open /dev/infiniband/uverbs*",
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


def check_port(node: LocalNode) -> Finding:
    """A second port with no cable is usual, so only one that has been in use must have a link."""
    if _is_hidden(node):
        return _NOT_VISIBLE
    links, used = _links(node), endpoints.used_ports(node.status)
    down = [link for link in links if link.state == "DOWN"]
    if faulty := [link for link in down if link.port_name in used] or (down == links and down):
        raise endpoints.port_fault(faulty)
    return Finding(", ".join(map(endpoints.describe_link, links)))


async def check_sm(node: LocalNode) -> Finding:
    if _is_hidden(node):
        return _NOT_VISIBLE
    links, used = _links(node), endpoints.used_ports(node.status)
    active = [link for link in links if link.state == "ACTIVE"]
    waiting = [link for link in links if link.state not in ("ACTIVE", "DOWN")]
    if faulty := [link for link in waiting if link.port_name in used or not active]:
        raise endpoints.port_fault(faulty)
    if node.status and (as_client := await node.as_client()).sa_answers:
        check_sa_answers(as_client)
        lids = dict.fromkeys(str(link.sm_lid) for link in active)
        return Finding(f"answers at LID {', '.join(lids)}")
    return skipped(f"last seen at LID {active[0].sm_lid}; only a working daemon can ask it")


def check_privileges(node: LocalNode) -> Finding:
    if node.status and not node.full_status:
        return endpoints.check_rights(node.status)
    if unknown := _why_unknown(node):
        return unknown
    who, held = _capabilities(node)
    # Older kernels do not ask for CAP_NET_RAW, so the daemon's own experience is better evidence.
    if (
        node.needs_verbs
        and "CAP_NET_RAW" not in held
        and not (node.status and node.status.endpoints)
    ):
        raise endpoints.lacks_net_raw(who)
    if node.status:
        endpoints.check_rights(node.status)
    if "CAP_NET_ADMIN" not in held and option(node.status, "kernel_requests") != "no":
        return note(f"{who} lacks CAP_NET_ADMIN, so the kernel asks the SA for its own paths")
    return Finding(f"{who} has {', '.join(held)}")


def check_locked_memory(node: LocalNode) -> Finding:
    if unknown := _why_unknown(node):
        return unknown
    if not node.needs_verbs:
        return skipped("addr_prot none locks none")
    who, held = _capabilities(node)
    status = node.full_status
    limit = status.locked_memory_limit if status else privileges.locked_memory_limit()
    if limit is None:
        return Finding("unlimited")
    if "CAP_IPC_LOCK" in held:
        return Finding(f"CAP_IPC_LOCK lifts the limit of {limit >> 10} KiB")
    ports, served = (status.ports, status.endpoints) if status else ([], [])
    depths = [int(option(status, "recv_depth"))] * (len(served) or 1)
    depths += [_SA_RECEIVES] * (option(status, "sa_transport") == "verbs")
    needed = sum(depth * _BYTES_PER_RECEIVE + _BYTES_PER_QUEUE_PAIR for depth in depths)
    refusals = [each.locked_memory_refused for each in served]
    refusals += [each.locked_memory_refused for each in ports]
    if limit < needed or any(refusals):
        raise Broken(
            f"{who} may lock only {limit >> 10} KiB, and ibacm's queues need over"
            f" {max(needed, limit) >> 10} KiB",
            "start the daemon after `ulimit -l unlimited` (LimitMEMLOCK=infinity under systemd)"
            " or with CAP_IPC_LOCK; or lower recv_depth",
        )
    return Finding(f"{limit >> 10} KiB is enough")


def _why_unknown(node: LocalNode) -> Finding | None:
    """This shell's privileges matter only if it is about to start the daemon."""
    if node.control.is_simulated:
        return _SIMULATED
    if _is_hidden(node) or (node.status and not node.full_status):
        return _NOT_VISIBLE
    if node.status or (isinstance(node.absence, NotRunning) and os.geteuid() == 0):
        return None
    is_stuck = isinstance(node.absence, Stuck)
    return skipped("the daemon does not say" if is_stuck else "there is no Python ibacm to ask")


def _capabilities(node: LocalNode) -> tuple[str, list[str]]:
    if node.full_status:
        return "the daemon", node.full_status.capabilities
    return "this shell", privileges.capabilities()
