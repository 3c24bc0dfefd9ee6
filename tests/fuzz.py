"""Run every property test under atheris: `python -m tests.fuzz [SECONDS] [-k WORD]`.

The tests share the time, each in a process of its own. What they find is kept in
build/fuzz, where the next run starts. Hypothesis stores a failing input, so pytest replays it.
The tests of the hit loops get more of the time, and the C one is built with ASan and UBSan.
"""

import argparse
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from random import Random

from etc import build_hit_loop

PROJECT = Path(__file__).resolve().parents[1]
PACKAGES = ["libacm", "ibacm", "ib_acme"]
PROPERTIES = "tests.unit.properties"
LONGEST_INPUT = 4096
HIT_LOOPS, HIT_LOOPS_SHARES = "test_hit_loops.", 10
SANITIZED = PROJECT / "build/fuzz/sanitized" / build_hit_loop.IN_PLACE.name


def find_tests():
    for file in sorted(PROJECT.joinpath(*PROPERTIES.split(".")).glob("test_*.py")):
        module = importlib.import_module(f"{PROPERTIES}.{file.stem}")
        for name, test in inspect.getmembers(module, lambda each: hasattr(each, "hypothesis")):
            if inspect.isfunction(test):
                yield f"{file.stem}.{name}"


def fuzz(name, seconds):
    """libFuzzer ends the process."""
    import atheris

    module, _, function = name.partition(".")
    with atheris.instrument_imports(include=PACKAGES):
        if name.startswith(HIT_LOOPS):
            importlib.import_module("ibacm.serve").__path__.insert(0, str(SANITIZED.parent))
            assert importlib.import_module("ibacm.serve._hit_loop").__file__ == str(SANITIZED)
        test = getattr(importlib.import_module(f"{PROPERTIES}.{module}"), function)

    corpus = PROJECT / "build/fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    # An input too short for the strategies never reaches our code, so it would teach nothing.
    for seed in range(8):
        (corpus / f"seed{seed}").write_bytes(Random(seed).randbytes(LONGEST_INPUT >> seed // 2))
    options = {
        "max_total_time": seconds,
        "max_len": LONGEST_INPUT,
        "timeout": 60,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }
    completed = 0

    def try_input(data):
        nonlocal completed
        if test.hypothesis.fuzz_one_input(data) is not None:
            completed += 1
            print(completed, flush=True)

    arguments = [f"-{key}={value}" for key, value in options.items()]
    atheris.Setup([name, *arguments, str(corpus)], try_input)
    atheris.Fuzz()


def sanitize():
    """Build the hit loop, and return the environment in which a fault of it ends the process."""
    SANITIZED.parent.mkdir(parents=True, exist_ok=True)
    flags = "-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    build_hit_loop.build(SANITIZED, *flags)
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    # Python's own allocator would hide its objects' bounds, and it frees little when it exits.
    options = {"LD_PRELOAD": runtime, "PYTHONMALLOC": "malloc", "ASAN_OPTIONS": "detect_leaks=0"}
    return {**os.environ, **options}


def run(name, seconds):
    """How many inputs ran the test to its end; 0 if it failed."""
    command = [sys.executable, "-m", "tests.fuzz", str(seconds), "--only", name]
    environment = sanitize() if name.startswith(HIT_LOOPS) else None
    result = subprocess.run(
        command, cwd=PROJECT, env=environment, capture_output=True, text=True, errors="replace"
    )
    counts = re.findall(r"^\d+$", result.stdout, re.MULTILINE)
    if result.returncode or not counts:
        output = re.sub(r"^\d+\n", "", result.stdout, flags=re.MULTILINE) + result.stderr[-2000:]
        print(f"FAILED {name}\n{output}", flush=True)
        return 0
    print(f"{counts[-1]:>7} inputs {name}", flush=True)
    return int(counts[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=int, nargs="?", default=300, help="in all (default: 300)")
    parser.add_argument("-k", metavar="WORD", default="", help="only tests with this in their name")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        fuzz(arguments.only, arguments.seconds)
    build_hit_loop.update()
    names = [name for name in find_tests() if arguments.k in name]
    if not names:
        parser.error(f"no property test has {arguments.k!r} in its name")
    shares = {name: HIT_LOOPS_SHARES if name.startswith(HIT_LOOPS) else 1 for name in names}
    each = arguments.seconds / sum(shares.values())
    counts = [run(name, max(1, round(each * share))) for name, share in shares.items()]
    print(f"{len(names)} tests, {sum(counts)} inputs, {counts.count(0)} failed")
    return 0 if all(counts) else 1


if __name__ == "__main__":
    sys.exit(main())
