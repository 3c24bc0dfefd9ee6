"""What the daemon does to its own process."""

import subprocess
import sys

DEFERRING = """
import sys
from ibacm.service import process

process.defer_imports("colorsys", "graphlib")
import colorsys, graphlib

print("rgb_to_hsv" in vars(sys.modules["colorsys"]))
print(colorsys.rgb_to_hsv(1, 0, 0), colorsys.ONE_THIRD == 1 / 3, hasattr(colorsys, "absent"))
from graphlib import TopologicalSorter

print(TopologicalSorter.__module__, "rgb_to_hsv" in vars(sys.modules["colorsys"]))
"""


def test_a_deferred_module_loads_at_its_first_use_and_not_at_its_import():
    output = subprocess.check_output([sys.executable, "-c", DEFERRING], text=True)
    assert output.splitlines() == ["False", "(0.0, 1.0, 1) True False", "graphlib True"]
