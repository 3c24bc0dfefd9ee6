"""What a running process uses."""

import os
import time
from pathlib import Path


def megabytes(pid, field="VmRSS"):
    """Resident memory; its peak is the field `VmHWM`."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def cpu_seconds(pid):
    """Of all its threads, to the nanosecond. The number is what clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~int(pid) << 3 | 2)
