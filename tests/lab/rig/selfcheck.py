"""Prove the lab with programs known to work on real InfiniBand."""

import subprocess
import unittest
from pathlib import Path

from tests.lab_driver import C_ACME, C_IBACM, RIG, Lab
from tests.waiting import wait_for

IMPATIENT = "timeout 500\nretries 0\n"
PERSISTENT = "timeout 500\n"  # a new OpenSM ignores joins until its first sweep is over
BLUE = "0x8002=host1,host2,host3:limited,host4:limited"


class Subnet(unittest.TestCase):
    """The C daemon on host1 and host2; host3 and host4 are spare."""

    def setUp(self):
        self.lab = self.enterContext(Lab("--hosts", "4", "--partition", BLUE))
        self.start("host1")
        self.start("host2")

    def start(self, host, options=IMPATIENT):
        self.lab.start_c(host, options, f"{host}-blue ibsim0 1 8002\n", groups=2)

    def acme(self, arguments, host="host1"):
        return self.lab.run(host, C_ACME, *arguments.split(), check=False).stdout

    def assert_resolves(self, arguments, lid, host="host1"):
        output = self.acme(f"-v {arguments}", host)
        self.assertIn(f"dlid: {lid}\n", output)
        self.assertIn("SA verification: success", output)
        return output

    def assert_times_out(self, arguments, host="host1"):
        self.assertIn("timed out", self.acme(arguments, host))

    def test_resolve_by_name_lid_and_gid(self):
        self.assert_resolves("-f n -s host1 -d host2", 12)
        self.assert_resolves("-f l -d 13", 13)
        self.assert_resolves("-f g -d fe80::200:0:0:401", 14)
        self.assertIn("sock,0,6,0,1,0,6,0\n", self.acme("-P"))
        multicast = [packet for packet in self.lab.trace() if packet.get("dest_qp") == 0xFFFFFF]
        self.assertEqual([packet["to"] for packet in multicast], [["host1", "host2"]])

    def test_librdmacm_over_unix_socket_and_tcp(self):
        self.assertIn("dlid=12", self.lab.run("host1", "getroute", "192.0.2.2").stdout)
        self.assertIn("dlid=12", self.lab.run("host1", "getroute", "2001:db8::2").stdout)
        without_daemon = self.lab.run("host3", "getroute", "host2", check=False)
        self.assertEqual(without_daemon.stdout, "no route\n")
        for host in "host1", "host2":  # both on port 6125
            self.start(host, "server_mode loop\n")
        self.assertIn("dlid=11", self.lab.run("host2", "getroute", "host1").stdout)
        self.assert_resolves("-S 127.0.0.1 -f n -s host1 -d host2", 12)

    def test_pyverbs(self):
        self.lab.run("host3", "/usr/bin/python3", "-B", RIG / "selfcheck_verbs.py")

    def test_partitions(self):
        self.start("host3")
        self.start("host4")
        self.assertIn("pkey: 0x8002", self.assert_resolves("-f n -s host1-blue -d host2-blue", 12))
        self.assert_times_out("-f n -s host1 -d host2-blue")
        self.assertIn("dlid: 11", self.acme("-f n -s host3-blue -d host1-blue", "host3"))
        self.assert_times_out("-f n -s host3-blue -d host4-blue", "host3")  # both limited

    def test_partition_added_later(self):
        self.lab.start_c("host1", addresses="host1-red ibsim0 1 8003\n", groups=1)
        self.lab("partition", "0x8003=host1,host2")
        wait_for(lambda: "host1-red" in self.acme("-e"))

    def test_subnet_manager_restart(self):
        self.start("host1", PERSISTENT)
        self.lab("sm", "stop")
        self.assert_times_out("-f l -d 13")
        self.lab("sm", "start")
        wait_for(lambda: self.lab.joins("host1") == 4)
        self.assert_resolves("-f l -d 13", 13)

    def test_cable_and_lid_change(self):
        self.lab("link", "host2", "down")
        self.assertRegex(self.lab("status").stdout, "host2 +DOWN")
        self.assert_times_out("-f n -s host1 -d host2")
        self.lab("link", "host2", "up")
        self.start("host1", PERSISTENT)
        self.lab("lid", "host2", "40")
        wait_for(lambda: self.lab.joins("host1") == 4)
        events = [line.get("event") for line in self.lab.trace() if line["host"] == "host2"]
        events = events[events.index("PORT_ERR") :]
        self.assertLessEqual({"PORT_ACTIVE", "LID_CHANGE", "CLIENT_REREGISTER"}, set(events))
        self.assert_resolves("-f l -d 40", 40)

    def test_injected_event(self):
        self.lab("event", "host1", "CLIENT_REREGISTER")
        wait_for(lambda: self.lab.joins("host1") == 4)

    def test_loss(self):
        self.lab("loss", "1")
        self.assert_times_out("-f n -s host1 -d host2")
        self.lab("loss", "0")
        self.assert_resolves("-f n -s host1 -d host2", 12)


class Lifecycle(unittest.TestCase):
    def test_two_labs_and_a_clean_exit(self):
        bystander = self.enterContext(subprocess.Popen(["sleep", "600"]))
        self.addCleanup(bystander.kill)
        with Lab("--hosts", "24") as large:
            with Lab() as small:
                small.run("host1", C_IBACM, "-D")
                wait_for(lambda: small.joins("host1"))
                files = [*small.folder.glob("pids/*"), small.path("host1", "run/ibacm.pid")]
                pids = [file.read_text().split()[0] for file in files]
            wait_for(lambda: not any(Path("/proc", pid, "fd/0").exists() for pid in pids))
            self.assertFalse(small.folder.exists())
            self.assertIsNone(bystander.poll())
            large.start_c("host1")
            large.start_c("host24")
            self.assertIn("dlid=34", large.run("host1", "getroute", "host24").stdout)


if __name__ == "__main__":
    unittest.main(verbosity=2)
