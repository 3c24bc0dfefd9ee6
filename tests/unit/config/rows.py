"""A route block's columns as rows."""

from collections import namedtuple

RouteRow = namedtuple("RouteRow", "lid guid sl mtu rate")


def rows_of(block):
    columns = zip(block.lids, block.guids, block.parameters)
    return tuple(RouteRow(lid, guid, *route.to_bytes(3, "big")) for lid, guid, route in columns)
