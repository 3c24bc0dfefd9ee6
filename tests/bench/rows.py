"""Every row of the benchmark, by name. Each takes a `Stage` and yields its results."""

from . import cold, hits, sizes, tools

ROWS = {
    row.__name__: row
    for row in (
        *(hits.clients, hits.forms, hits.reconnect, tools.many, hits.watched, hits.tcp),
        *(cold.hammered, cold.by_name, cold.by_lid),
        *(sizes.preloaded, sizes.learnt, sizes.routes, sizes.idle),
        *(tools.fleet, tools.start),
    )
}
