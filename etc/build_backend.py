"""setuptools' build back end, in the version that pyproject.toml asks for.

In an environment that sees the system's packages, pip before 22 leaves the system's setuptools
ahead of the one that it fetched for the build. Before version 61 that one ignores pyproject.toml,
and builds an empty package named UNKNOWN.
"""

import sys

sys.path.sort(key=lambda folder: "pip-build-env-" not in folder)
sys.modules.pop("_distutils_hack", None)  # the old setuptools may have loaded it at start-up

import setuptools  # noqa: E402

if int(setuptools.__version__.partition(".")[0]) < 64:
    sys.exit(
        f"ibacm needs setuptools 64 or later to build, but pip offers {setuptools.__version__}."
        " Run `python -m pip install --upgrade pip setuptools`, and try again."
    )

from setuptools.build_meta import *  # noqa: E402, F403
