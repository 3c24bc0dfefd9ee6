"""`acme report` over the kernel's own verbs, MAD layer, RMPP and multicast."""

import json
import os
import re

from tests.guest_fabric import node1, node2


def test_every_probe_passes_and_the_daemon_is_not_disturbed():
    with node1.daemon(wait=False) as ours, node2.daemon() as peer:
        ours.wait_until_ready()
        sections = json.loads(node1.acme("report", "--table", "--json").stdout)["sections"]
        text = {name: "\n".join(lines) for name, lines in sections.items()}
        print(*text.values(), sep="\n\n")
        probes = re.findall(r"(?m)^node1_0 port 1 +(\w+) +(.*?):", text["SM and hardware probes"])
        names = "SA over verbs", "SA over umad", "both answers", "SM", "multicast", "table"
        assert probes == [("ok", name) for name in names]
        assert f"kernel: {os.uname().release}" in text["Versions"]
        assert re.search(r"(?m)^node1_0: .*GUID ", text["Versions"])
        assert "All is well." in text["Doctor"]
        assert "serving on" in text["End of the log"]
        # The peer finds node1 only if that is still in the daemons' multicast group.
        peer.control("flush")
        with peer.client() as client:
            assert client.resolve("node1").dgid == node1.gid()
        assert not peer.control("status")["drops"]["malformed"]  # the probe has not reached it
