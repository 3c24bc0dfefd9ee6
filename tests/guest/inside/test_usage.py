"""`observe yes` and `acme usage`, with real jobs, IPoIB and the kernel's RDMA CM."""

from tests.guest.inside.scenarios import forget_ipoib_paths, wait_for_ipoib
from tests.guest_fabric import PATIENCE, node1, node2
from tests.waiting import wait_for


def callers(daemon):
    return {row["name"]: row for row in daemon.control("usage")["callers"]}


def test_an_observing_daemon_leaves_every_path_to_the_sa_and_names_who_asked():
    before = node1.kernel_queries()
    with node1.daemon("observe yes") as daemon:
        forget_ipoib_paths()
        wait_for_ipoib(node2.ip())
        node1.connect("rping", node2)
        wait_for(lambda: sum(row["queries_sent"] for row in callers(daemon).values()), PATIENCE)
        node1.connect("ucmatose", node2)
        # Nobody listens on NVMe-oF's port, but the route is resolved before that is known.
        node1.run("rping", "-c", "-a", node2.ip(), "-p", 4420, check=False)

        rows = callers(daemon)
        assert rows.keys() == {"IPoIB", "rping", "ucmatose", "for declined programs", "NVMe-oF"}
        assert all(row["declined"] == row["requests"] for row in rows.values())
        from_the_kernel = sum(row["requests"] for row in rows.values() if row["kind"] == "kernel")
        wait_for(lambda: node1.kernel_queries() - before >= from_the_kernel, PATIENCE)
        wait_for(lambda: any(row["audits_agreed"] for row in callers(daemon).values()), PATIENCE)
        assert not any(row["audits_differed"] for row in callers(daemon).values())

        node1.shell("sed -i 's/^observe yes/observe no/' /etc/rdma/ibacm_opts.cfg")
        assert daemon.control("reload")["changed"] == ["observe no"]
        when_live = node1.kernel_queries()
        forget_ipoib_paths()
        wait_for_ipoib(node2.ip())
        node1.connect("rping", node2)
        assert node1.kernel_queries() == when_live
        rows = callers(daemon)
        assert rows["rping"]["queries_saved"] >= 1
        assert rows["IPoIB"]["requests"] > rows["IPoIB"]["declined"]
        text = node1.acme("usage").stdout
        assert "program  rping" in text
        assert "kernel   IPoIB" in text
