"""host1 of a lab, as its administrator or one of its users sees it."""

import json
import subprocess

from tests.lab_driver import OUR_ACME

# The soft adapter lies in a folder that only root may enter, and no user needs it.
NO_ADAPTER = "env", "-u", "LD_PRELOAD"
NOBODY = *NO_ADAPTER, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"


def without(*capabilities):
    dropped = ",".join(f"-{name}" for name in capabilities)
    return "setpriv", f"--bounding-set={dropped}", f"--inh-caps={dropped}"


def locking_only(kibibytes):
    return "prlimit", f"--memlock={kibibytes << 10}"


def acme(lab, *arguments, wrapper=()):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with lab.popen("host1", *wrapper, OUR_ACME, *arguments, **pipes) as process:
        output = process.communicate(timeout=120)
    return subprocess.CompletedProcess(arguments, process.returncode, *output)


def acme_json(lab, *arguments, wrapper=()):
    result = acme(lab, *arguments, "--json", wrapper=wrapper)
    assert result.returncode == 0, result
    return json.loads(result.stdout)
