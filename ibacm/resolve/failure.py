"""Why a lookup has failed, and its line in the log."""

from __future__ import annotations

from libacm.addresses import Address, AddressType
from libacm.wire import Status

from ..base.retry import Outcome
from ..cache.policy import Failed
from ..endpoint_info import EndpointInfo
from ..peers.client import count_tries
from ..sa.client import is_denial


class LookupFailed(Exception):
    def __init__(self, outcome: Outcome, *, at_address: bool = False) -> None:
        self.outcome = outcome
        self.at_address = at_address

    @property
    def was_not_sent(self) -> bool:
        """Whether no query went out, so that the failure says nothing about the destination."""
        outcome = self.outcome
        return not outcome.is_answer and outcome.status in (Status.ENOMEM, Status.ENOTCONN)

    @property
    def kind(self) -> Failed:
        """With no peer to ask, that the neighbour table lacks an address counts as a denial."""
        outcome = self.outcome
        is_silence = not outcome.is_answer and outcome.status in (Status.ETIMEDOUT, Status.ENOMEM)
        return Failed.SILENCE if is_silence else Failed.DENIAL

    def report(self, info: EndpointInfo, address: Address, *, is_stale: bool) -> None:
        """Each kind has a call of its own, since each call has its own allowance in the log."""
        outcome, report = self.outcome, info.context.report
        kind = "LID " if address.type is AddressType.LID else ""
        start = f"{info}: cannot resolve {kind}{address}"
        end = "; serving the last known path meanwhile" * is_stale
        asked = f"asked the SA at LID {info.state.sm_lid} {count_tries(outcome.tries)}"
        if self.was_not_sent:
            report(f"{start}: {outcome.reason}{end}")
        elif self.at_address:
            report(f"{start}: address stage: {outcome.reason}{end}")
        elif is_denial(outcome) and outcome.tries:
            cause = "so the port is probably down, gone or not in this partition"
            report(f"{start}: route stage: {asked}: {outcome.reason}, {cause}")
        else:
            report(f"{start}: route stage: {asked}: {outcome.reason}{end}")
