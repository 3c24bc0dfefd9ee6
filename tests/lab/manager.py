"""A stand-in for systemd's descriptor store, in the lab. The guest has the real one."""

import os
import select
import socket
import sys
import threading

from tests.lab_driver import OUR_IBACM
from tests.waiting import wait_for

# Gives the descriptors the numbers from 3 up, and becomes the daemon.
_LAUNCH = """
import fcntl, os, sys
given = [int(word) for word in sys.argv[2:]]
moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3 + len(given)) for fd in given]
for fd in given:
    os.close(fd)
for number, fd in enumerate(moved, 3):
    os.dup2(fd, number)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(given)))
os.execv(sys.argv[1], [sys.argv[1], "--systemd"])
"""


class Manager:
    """A context manager. `store` maps each inode to a name and a descriptor."""

    def __init__(self, lab, host):
        self._lab, self._host = lab, host
        self.store = {}
        self._lock = threading.Lock()
        self._ready = threading.Event()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._path = lab.path(host, "run/notify")
        self._socket.bind(str(self._path))
        self._thread = threading.Thread(target=self._listen)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self.end(9)
        self._send(b"")
        self._thread.join()
        self._socket.close()
        self._path.unlink()
        for _, fd in self.store.values():
            os.close(fd)

    def start(self):
        self._ready.clear()
        with self._lock:
            names, fds = zip(*self.store.values()) if self.store else ((), ())
            command = "env", "NOTIFY_SOCKET=/run/notify", f"LISTEN_FDNAMES={':'.join(names)}"
            command += sys.executable, "-Sc", _LAUNCH, OUR_IBACM, *fds
            self.daemon = self._lab.popen(self._host, *command, pass_fds=fds)
        wait_for(self._ready.is_set, what="READY=1")

    def end(self, signal):
        """Returns once all that the daemon has sent is dealt with."""
        self.daemon.send_signal(signal)
        self.daemon.wait()
        self._ready.clear()
        self._send(b"READY=1")
        self._ready.wait()

    def named(self, wanted):
        with self._lock:
            return [fd for name, fd in self.store.values() if name == wanted]

    def _send(self, text):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(text, str(self._path))

    def _listen(self):
        while (message := socket.recv_fds(self._socket, 4096, 253))[0]:
            said = dict(line.split("=") for line in message[0].decode().split("\n"))
            with self._lock:
                self._obey(said, message[1])

    def _obey(self, said, fds):
        for fd in fds:
            if self.store.setdefault(os.fstat(fd).st_ino, (said["FDNAME"], fd))[1] != fd:
                os.close(fd)
        for inode, (name, fd) in list(self.store.items()):
            poll = select.poll()
            poll.register(fd, 0)
            if poll.poll(0) or ("FDSTOREREMOVE" in said and name == said["FDNAME"]):
                os.close(self.store.pop(inode)[1])
        if "READY" in said:
            self._ready.set()
