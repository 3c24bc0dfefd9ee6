"""Questions for the SA, asked through a daemon."""

from __future__ import annotations

from collections.abc import Sequence

import libacm
from ibacm.admin.schema import EndpointStatus
from libacm import Gid, PathRecord
from libacm.queries import path_query
from libacm.wire import QUERY_SA

from ..remote import Node, RemoteDaemon
from .endpoints import START_SM
from .findings import Broken

TIMED_OUT = libacm.ResolveTimeout, libacm.ServiceTimeout
# The SA's "invalid GID" reaches a client as NotConnected, since both are status 5.
DENIED = libacm.NoPath, libacm.NotConnected


def path_between(endpoint: EndpointStatus, gid: str) -> PathRecord:
    return PathRecord(dgid=Gid(gid), sgid=Gid(endpoint.gid), pkey=endpoint.pkey, reversible=True)


def silent_sa(endpoint: EndpointStatus) -> Broken:
    at = f" at LID {endpoint.sm_lid}" if endpoint.sm_lid else ""
    return Broken(f"the SA{at} does not answer {endpoint.port_name}", START_SM, "SM down")


async def ask_sa(
    daemon: RemoteDaemon, endpoint: EndpointStatus, gid: str, timeout: float
) -> PathRecord | None:
    """None if it has no such path. Raises `Broken` if it is silent, or `AcmError`."""
    try:
        return await daemon.resolve(path_query(path_between(endpoint, gid), QUERY_SA), timeout)
    except TIMED_OUT:
        raise silent_sa(endpoint) from None
    except DENIED:
        return None


async def probe_sm(
    daemon: RemoteDaemon, endpoints: Sequence[EndpointStatus], timeout: float
) -> dict[str, bool]:
    """By port name, whether the SA answers. A port stays active when its SM dies.

    A limited member has no path to itself, but "no" is an answer too. Raises `AcmError`.
    """
    ports = {each.port_name: each for each in endpoints}
    queries = [path_query(path_between(each, each.gid), QUERY_SA) for each in ports.values()]
    answers = {}
    for name, outcome in zip(ports, await daemon.resolve_all(queries, timeout)):
        if isinstance(outcome, (PathRecord, *DENIED, *TIMED_OUT)):
            answers[name] = not isinstance(outcome, TIMED_OUT)
        elif not isinstance(outcome, (libacm.BadSource, libacm.Overloaded)):
            raise outcome
    return answers


def check_sa_answers(node: Node) -> None:
    for endpoint in node.status.endpoints:
        if node.sa_answers.get(endpoint.port_name) is False:
            raise silent_sa(endpoint)
