"""What the prefetcher asks of the SA."""

from __future__ import annotations

from ..endpoint_info import EndpointInfo
from ..fabric.interface import FIRST_MULTICAST_LID
from ..mad.sa import (
    FIRST_FIELD_MASK,
    LINK_RECORD,
    SWITCH_INFO_RECORD,
    Attribute,
    LinkRecord,
    Method,
    SwitchInfoRecord,
)
from ..sa.tables import fetch_paths


class SaTableSource:
    async def paths(self, info: EndpointInfo, timeout: float) -> bytes:
        return await fetch_paths(info.device, info.port, info.state, info.pkey, timeout)

    async def is_answering(self, info: EndpointInfo) -> bool:
        if info.sa.last_answer > info.event_at:
            return True
        return (await info.sa.ask(Method.GET, Attribute.CLASS_PORT_INFO, 0, b"")).is_answer

    async def subnet_size(self, info: EndpointInfo) -> int | None:
        """From the highest LID that our switch forwards, which takes two single queries."""
        state = info.state
        record = LINK_RECORD.encode(LinkRecord(state.lid))
        link = await info.sa.ask(Method.GET, Attribute.LINK_RECORD, FIRST_FIELD_MASK, record)
        if link.status:
            return None
        record = SWITCH_INFO_RECORD.encode(SwitchInfoRecord(LINK_RECORD.decode(link.record).to_lid))
        switch = await info.sa.ask(
            Method.GET, Attribute.SWITCH_INFO_RECORD, FIRST_FIELD_MASK, record
        )
        if switch.status:
            return None
        top_lid = SWITCH_INFO_RECORD.decode(switch.record).top_lid
        return top_lid >> state.lmc if state.lid <= top_lid < FIRST_MULTICAST_LID else None
