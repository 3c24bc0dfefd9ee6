"""Every datagram that the C daemon and OpenSM exchanged decodes, and encodes to the same bytes."""

import json
from pathlib import Path

from ibacm.mad.acm import ACM_CLASS, ACM_MAD, parse_peer_message
from ibacm.mad.sa import MC_MEMBER_RECORD, SA_MAD, Attribute, Method, parse_sa_mad, path_mask
from libacm.path import PATH_RECORD

CAPTURES = json.loads((Path(__file__).parents[2] / "fixtures/captures.json").read_text())
PAYLOADS = [
    bytes.fromhex(packet["payload"])
    for scenario in CAPTURES["scenarios"].values()
    for exchange in scenario["exchanges"]
    for packet in exchange.get("fabric", [])
    if "payload" in packet
]
PEER_MESSAGES = [payload for payload in PAYLOADS if payload[1] == ACM_CLASS]
SA_MADS = [payload for payload in PAYLOADS if payload[1] != ACM_CLASS]
RECORDS = {Attribute.PATH_RECORD: PATH_RECORD, Attribute.MC_MEMBER_RECORD: MC_MEMBER_RECORD}


def test_peer_messages():
    assert {payload[3] for payload in PEER_MESSAGES} == {0x01, 0x81}
    for payload in PEER_MESSAGES:
        assert ACM_MAD.encode(ACM_MAD.decode(payload)) == payload
        assert parse_peer_message(payload).encode() == payload


def test_sa_mads_and_their_records():
    assert {parse_sa_mad(payload).attribute for payload in SA_MADS} == RECORDS.keys()
    for payload in SA_MADS:
        mad = parse_sa_mad(payload)
        assert SA_MAD.encode(mad) == payload
        layout = RECORDS[mad.attribute]
        record = layout.decode(mad.record)
        assert layout.encode(record) == mad.record[: layout.size]
        if mad.method == Method.GET:
            assert path_mask(record) == mad.mask
