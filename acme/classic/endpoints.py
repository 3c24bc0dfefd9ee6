"""`acme -e`: a row for each endpoint."""

from __future__ import annotations

from collections import Counter

import attrs

from libacm import AcmError, Client, Endpoint
from libacm.errors import bad_argument

from .flags import Flags
from .output import Report, reason


def show_endpoints(client: Client, flags: Flags, report: Report) -> bool:
    try:
        indexed = _index_within_ports(client.endpoints())
    except AcmError as error:
        report.row(f"{report.service}: Failed to query endpoints: {reason(error)}")
        report.record(error)
        return False
    chosen = [(index, endpoint) for index, endpoint in indexed if flags.endpoint in (0, index)]
    if flags.endpoint and not chosen:
        report.line(f" Endpoint {flags.endpoint} is not available")
        report.record(bad_argument(f"there is no endpoint {flags.endpoint}; -e alone lists all"))
        return False
    for index, endpoint in chosen:
        guid = f"{endpoint.guid:#018x}"
        cells = report.service, guid, endpoint.port, f"{endpoint.pkey:#06x}", index
        report.heading("svc,guid,port,pkey,ep_index,prov,addr_0,addresses")
        report.row(*cells, endpoint.provider, *endpoint.addresses)
        # As text, since many JSON readers round numbers of over 53 bits.
        report.record(**{**attrs.asdict(endpoint), "guid": guid, "ep_index": index})
    return True


def _index_within_ports(endpoints: list[Endpoint]) -> list[tuple[int, Endpoint]]:
    """`ib_acme` counts the endpoints of each port number apart, and sorts by that count."""
    counts: Counter[int] = Counter()
    indexed = []
    for endpoint in endpoints:
        counts[endpoint.port] += 1
        indexed.append((counts[endpoint.port], endpoint))
    return sorted(indexed, key=lambda pair: (pair[0], pair[1].port))
