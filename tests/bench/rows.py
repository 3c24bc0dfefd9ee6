"""Every row of the benchmark, by name. Each takes a `Stage` and yields its results."""

from . import cold, doctor, hits, kernel, prefetch, restart, sizes, tools

ROWS = {
    row.__name__: row
    for row in (
        *(hits.first_use, kernel.kernel, hits.forms, hits.one_hit, hits.reconnect, hits.moving),
        *(hits.counting, hits.clients, tools.many, hits.monitored, hits.tcp),
        *(cold.under_load, cold.by_name, cold.peers, cold.by_lid),
        *(sizes.preloaded, sizes.in_use, sizes.listing, sizes.from_sa, sizes.routes, sizes.idle),
        *(prefetch.job_start, prefetch.table, restart.restart, restart.rewritten),
        *(tools.fleet, doctor.doctor, tools.start),
    )
}
