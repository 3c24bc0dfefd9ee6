"""The links of `acme doctor DEST`: its address, its route, and that route against the SA's."""

from __future__ import annotations

import re
import shlex

import libacm
from ibacm.admin.protocol import Document
from libacm import PathRecord
from libacm.queries import Answer

from ..commands.listing import fetch_entries
from ..report import reason
from .diagnosis import Broken, Finding, Patient, skipped


def _entry(patient: Patient) -> Document:
    """The one that answered us, if it is still there."""
    assert patient.destination
    name, outcome = str(patient.destination).lower(), patient.outcome
    for entry in fetch_entries(patient.control, [patient.destination]):
        if entry["destination"].lower() == name and not entry["variant"]:
            path = entry["path"] or {}
            if not isinstance(outcome, Answer):
                is_ours = entry["state"] == "FAILED"
            else:
                is_ours = all(
                    path.get(key) == getattr(outcome.path, key) for key in ("sgid", "pkey")
                )
            if is_ours:
                return entry
    return {}


def _story(patient: Patient, error: libacm.AcmError) -> tuple[str, str]:
    """The stage at which the lookup failed, if the daemon has said, and its account of that."""
    patient.read_status()
    name = re.escape(str(patient.destination))
    story = re.compile(rf": cannot resolve (?:LID )?{name}: (\w+) stage: (.*)", re.IGNORECASE)
    for logged in reversed(patient.status["last_errors"]):
        if found := story.search(logged["message"]):
            return found[1], found[2]
    return "", reason(error)


def check_address(patient: Patient) -> Finding:
    destination, outcome = patient.destination, patient.outcome
    assert destination
    if isinstance(outcome, (libacm.ServiceError, libacm.Overloaded, libacm.InvalidRequest)):
        raise Broken(str(outcome.strerror), "see `acme status`, and try again")
    if destination.is_port_address:
        return skipped(f"a {destination.type.name} needs no address lookup")
    entry = _entry(patient)
    if isinstance(outcome, Answer):
        origin = f" ({entry['address_origin']})" if entry else ""
        return Finding(f"{destination} is at {outcome.path.dgid}{origin}")
    if entry.get("gid"):
        return Finding(f"{destination} is at {entry['gid']}")
    stage, account = _story(patient, outcome)
    # Only silence is an address's fault. A refusal is the SA's, of an address that we had.
    if stage == "route" or not isinstance(outcome, libacm.ResolveTimeout):
        return Finding(f"{destination} was known")
    raise Broken(
        f"nobody has {destination}: {account}",
        "check the spelling, and run `acme doctor` on that node: its ibacm needs this address,"
        " our partition, and our min_mtu and min_rate",
    )


def check_route(patient: Patient) -> Finding:
    outcome = patient.outcome
    if not isinstance(outcome, Answer):
        raise Broken(
            f"no path to {patient.destination}: {_story(patient, outcome)[1]}",
            "see that its port is active (`ibstat` there), that one end is a full member of the"
            " partition (the SM's partitions.conf), and that a preloaded GID is still right",
        )
    path, origin = outcome.path, _entry(patient).get("route_origin")
    return Finding(
        f"LID {path.dlid}, P_Key {path.pkey:#06x}, SL {path.sl}, MTU {path.mtu_bytes},"
        f" {path.rate_gbps} Gb/s" + (f" ({origin})" if origin else "")
    )


def check_cached_path(patient: Patient) -> Finding:
    assert isinstance(patient.outcome, Answer)
    cached, origin = patient.outcome.path, _entry(patient).get("route_origin")
    if origin == "local":
        return skipped("a path to this node comes from its own port")
    mend = f"`acme cache flush {shlex.quote(str(patient.destination))}`"
    if origin == "preloaded":
        mend = f"renew {patient.option('route_data_file')} from the SM and `acme reload`"
    try:
        current = patient.client.query_sa(
            PathRecord(dgid=cached.dgid, sgid=cached.sgid, pkey=cached.pkey)
        )
    except (libacm.ResolveTimeout, libacm.ServiceError, libacm.Overloaded) as error:
        raise Broken(str(error.strerror), "see `sminfo`, and try again") from None
    except libacm.AcmError:
        raise Broken(
            f"the cache leads to LID {cached.dlid}, but the SA has no path to {cached.dgid}", mend
        ) from None
    lmc = max(each["lmc"] for each in patient.status["endpoints"])
    if found := differences(cached, current, lmc, from_group=origin == "group"):
        raise Broken(f"the cache has {', and '.join(found)}", mend)
    return Finding("agrees with the SA's")


def differences(cached: PathRecord, current: PathRecord, lmc: int, from_group: bool) -> list[str]:
    """Those that would hurt. A path may be slower than it need be, as a group's always is."""
    found = []
    if cached.dlid >> lmc != current.dlid >> lmc:
        found.append(("LID", cached.dlid, current.dlid))
    elif cached.dlid == current.dlid and cached.sl != current.sl and not from_group:
        found.append(("SL", cached.sl, current.sl))
    if cached.mtu > current.mtu:
        found.append(("MTU", cached.mtu_bytes or 0, current.mtu_bytes or 0))
    texts = [f"{name} {ours} where the SA says {theirs}" for name, ours, theirs in found]
    if current.rate_gbps and (cached.rate_gbps or 0) > current.rate_gbps:
        texts.append(f"{cached.rate_gbps} Gb/s where the SA says {current.rate_gbps}")
    return texts
