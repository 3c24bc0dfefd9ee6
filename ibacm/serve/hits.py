"""Answers cache hits straight from the tables, for clients and for the kernel.

The first request of each shape takes the slow path, which shows the endpoint for such requests.
After that a hit loop finds the shape, then the destination's row, and puts the row into the shape's
reply. Nothing is kept for each destination, so a row that changes affects only itself.
"""

from __future__ import annotations

import functools
import importlib
import os
import struct
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import trio

from libacm.addresses import Address, AddressType

from .. import __version__
from ..base.host import Host
from ..cache.cache import Cache
from ..cache.keys import PLAIN, Key, PathParameters
from ..cache.policy import Caller, Decision
from ..cache.routes import DGID_FIELD, DLID_FIELD, LINK_LOCAL, join_path
from ..cache.state import staggered
from ..resolve.requests import Answer
from ..topology.endpoint import Endpoint
from ..topology.resolver import Resolver
from . import hit_loop, protocol
from .shapes import TID_END, TID_START, Layout, Layouts, ReplyParts, Shape, Tables, without_padding

LOOP_VARIABLE = "IBACM_HIT_LOOP"

# A node has a few for each endpoint and service. Clients can vary their bytes without end.
MOST_SHAPES = 1024
_PREFIX_SIZE = 8  # of a GID; the rest is the GUID
_MOST_TEMPLATES = 64  # for each shape; a subnet has few, unless each path has its own flow label

# From a path record to the reply that holds it, or to None if that path does not suit the request.
MakeReply = Callable[[bytes], "bytes | None"]


def choose_loop() -> ModuleType:
    """The compiled loop if this release's is installed, and otherwise `hit_loop`."""
    if os.environ.get(LOOP_VARIABLE) == "python":
        return hit_loop
    try:
        compiled = importlib.import_module("._hit_loop", __package__)
    except ImportError:
        return hit_loop
    return compiled if __version__ == compiled.VERSION else hit_loop


class Hits:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._context = context = resolver.context
        if TYPE_CHECKING:
            self.module = hit_loop
        else:
            self.module = choose_loop()
        self.client_layouts: Layouts = {}
        self.kernel_layouts: Layouts = {}
        self.generation = 0  # grows whenever the shapes are forgotten
        self._shape_count = 0
        self._tables = _TablesOnDemand()
        self.finder = self.module.Finder(self._tables, context.usage.hits)

    @property
    def loop_name(self) -> str:
        return "python" if self.module is hit_loop else "compiled"

    def forget_tables(self) -> bool:
        """Call it before looking for a hit, if anything but a hit loop has run since the last.

        Returns whether a request of a known shape has come since the last call.
        """
        were_read = bool(self._tables)
        self._tables.clear()
        return were_read

    def forget_shapes(self) -> None:
        """Call it whenever a request might go to another endpoint, or the options have changed."""
        self.client_layouts.clear()
        self.kernel_layouts.clear()
        self._shape_count = 0
        self.generation += 1

    def answer_client(self, request: bytes, slot: int) -> bytes | None:
        """The reply, if the request is a hit. Counts it, also for the caller in `slot`."""
        return self.finder.answer(self.client_layouts, request, slot, trio.current_time())

    def answer_kernel(self, request: bytes) -> bytes | None:
        self.forget_tables()
        return self.finder.answer(
            self.kernel_layouts, without_padding(request), 0, trio.current_time()
        )

    def learn_from_client(self, request: bytes, answer: Answer) -> None:
        """The request must have been given to the resolver in this `generation`."""

        def make_reply(path: bytes) -> bytes:
            return protocol.resolve_reply(request, Answer(0, path, source))

        source = answer.chosen_source
        if answer.entry and (place := protocol.find_destination(request)):
            self._learn(self.client_layouts, request, place, answer, make_reply, None)

    def learn_from_kernel(
        self, request: bytes, dgid: slice, answer: Answer, make_reply: MakeReply, service_id: int
    ) -> None:
        """As `learn_from_client`. `dgid` is the place of the destination in `request`."""
        slot = self._context.usage.kernel_slot(service_id)
        self._learn(self.kernel_layouts, without_padding(request), dgid, answer, make_reply, slot)

    def _learn(
        self,
        layouts: Layouts,
        request: bytes,
        place: slice,
        answer: Answer,
        make_reply: MakeReply,
        slot: int | None,
    ) -> None:
        if not answer.entry or self._context.wants_every_request:
            return
        if self._shape_count >= MOST_SHAPES:
            self.forget_shapes()
        cache, key = answer.entry
        kind, start = AddressType(key.destination[0]), place.start
        if kind is AddressType.GID:
            start += _PREFIX_SIZE  # the prefix stays in the shape, since it may choose the endpoint
        layout = _layout_for(layouts, len(request), start, place.stop)
        head, _, before, _, after = layout.split(request)
        shapes: MutableMapping[bytes, Any] = layout.shapes
        name = head + before + after
        if answer.chosen_source and key.address.is_ip:
            shapes = shapes.setdefault(name, _BySource(self._context.host, kind)).shapes
            name = answer.chosen_source.data
        if name in shapes or not (reply := make_reply(answer.path)):
            return
        for endpoint in self._resolver.endpoints:
            if endpoint.cache is cache:
                replies = _Replies(make_reply, reply.rindex(answer.path))
                shapes[name] = _make_shape(endpoint, key, replies, slot)
                self._shape_count += 1


def _make_shape(endpoint: Endpoint, key: Key, replies: _Replies, slot: int | None) -> Shape:
    cache, key_start, is_packed = endpoint.cache, key.destination[:1], key.parameters == PLAIN
    if key.gid:
        prefix = key.gid[:_PREFIX_SIZE]
        key_start += prefix
        is_packed &= prefix in (cache.routes.prefix, LINK_LOCAL)
    elif not key.is_port:
        is_packed &= not cache.settings.has_group_routes
    look_up = functools.partial(_look_up, cache, key.parameters, replies)
    return Shape(key_start, is_packed, cache, endpoint.info.counters.hits, slot, replies, look_up)


def _layout_for(layouts: Layouts, length: int, start: int, end: int) -> Layout:
    known = layouts.setdefault(length, [])
    for layout in known:
        if (layout.start, layout.end) == (start, end):
            return layout
    sizes = TID_START, TID_END - TID_START, start - TID_END, end - start, length - end
    layout = Layout(start, end, {}, struct.Struct("%ds" * 5 % sizes).unpack)
    known.append(layout)
    # DGID before DLID: a request with only a DGID also fits the shape of one that has both.
    known.sort(key=lambda each: each.start)
    return layout


class _BySource:
    """The shapes of a request for an IP address that names no source, by the source it gets."""

    def __init__(self, host: Host, kind: AddressType) -> None:
        self._host = host
        self._kind = kind
        self.shapes: dict[bytes, Shape] = {}

    def __call__(self, destination: bytes) -> Shape | None:
        host = self._host
        source = host.known_source(destination) or host.source_for(Address(self._kind, destination))
        return self.shapes.get(source.data) if source else None


class _Replies(dict[bytes, "ReplyParts | None"]):
    """A shape's reply for each template of a path, made on first use as the slow path makes it."""

    def __init__(self, make_reply: MakeReply, path_start: int) -> None:
        self._make_reply = make_reply
        self._path_start = path_start

    def __missing__(self, template: bytes) -> ReplyParts | None:
        if len(self) >= _MOST_TEMPLATES:
            self.clear()
        parts = None
        if template and (reply := self._make_reply(join_path(template, bytes(8), 0))):
            before, rest = reply[TID_END : self._path_start], reply[self._path_start :]
            parts = (
                reply[:TID_START],
                before + rest[: DGID_FIELD.start + _PREFIX_SIZE],
                rest[DGID_FIELD.stop : DLID_FIELD.start],
                rest[DLID_FIELD.stop :],
            )
        self[template] = parts
        return parts


def _look_up(
    cache: Cache,
    parameters: PathParameters,
    replies: _Replies,
    destination: bytes,
    tid: bytes,
    now: float,
) -> bytes | None:
    """A hit that needs more than a packed row, such as one with a traffic class."""
    key = Key(destination, parameters)
    rows = cache.find(key, now)
    # What the kernel is served, any caller is.
    if not rows.route or cache.decide_path(rows, now, Caller.KERNEL) is not Decision.SERVE:
        return None
    if not (parts := replies[rows.route.template]):
        return None
    cache.note_use(key, rows, 1, is_local=True)
    head, before, middle, after = parts
    guid, lid = rows.route.gid[8:], rows.route.lid.to_bytes(2, "big")
    return b"".join((head, tid, before, guid, middle, lid, after))


class _TablesOnDemand(dict[Cache, Tables]):
    def __missing__(self, cache: Cache) -> Tables:
        routes, addresses, terms = cache.routes, cache.addresses, cache.hit_terms
        exceptions = addresses.flushed, addresses.refuted, addresses.learnt.unused
        cache.uses.trim()
        self[cache] = tables = Tables(
            terms.until,
            cache.uses.plain,
            routes.rows,
            terms.least_route,
            routes.clock_offset,
            routes.template_list,
            routes.guids,
            routes.lids,
            routes.base(0xFFFF),
            routes.others_of,
            (routes.prefix, LINK_LOCAL),
            addresses.hosts,
            addresses.loaded + staggered(addresses.life, 1),
            addresses.pinned,
            addresses.learnt.used,
            terms.least_address,
            tuple(filter(None, exceptions)),
        )
        return tables
