"""setuptools' build back end, in the version that pyproject.toml asks for, and the hit loop.

In an environment that sees the system's packages, pip before 22 leaves the system's setuptools
ahead of the one that it fetched for the build. Before version 61 that one ignores pyproject.toml,
and builds an empty package named UNKNOWN.
"""

import functools
import os
import sys

from build_hit_loop import version_macro

sys.path.sort(key=lambda folder: "pip-build-env-" not in folder)
sys.modules.pop("_distutils_hack", None)  # the old setuptools may have loaded it at start-up

import setuptools  # noqa: E402

if int(setuptools.__version__.partition(".")[0]) < 64:
    sys.exit(
        f"ibacm needs setuptools 64 or later to build, but pip offers {setuptools.__version__}."
        " Run `python -m pip install --upgrade pip setuptools`, and try again."
    )

# pyproject.toml cannot declare an extension that is optional and knows the project's version.
if os.environ.get("IBACM_HIT_LOOP") != "python":
    hit_loop = setuptools.Extension(
        "ibacm.serve._hit_loop",
        ["ibacm/serve/_hit_loop.c"],
        define_macros=[version_macro()],
        py_limited_api=True,
        optional=True,  # without a compiler or Python's headers, the daemon uses its Python loop
    )
    setuptools.setup = functools.partial(
        setuptools.setup,
        ext_modules=[hit_loop],
        options={"bdist_wheel": {"py_limited_api": "cp39"}},
    )

from setuptools.build_meta import *  # noqa: E402, F403
