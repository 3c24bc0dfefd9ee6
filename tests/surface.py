"""What programs and scripts may rely on in the installed ibacm, as one fact on each line.

After a release, record it: `python tests/surface.py PORT > fixtures/released-surface.txt`, where
PORT is any free TCP port. A fact is worded so that a compatible addition leaves it true.
"""

import argparse
import contextlib
import inspect
import io
import json
import subprocess
import sys
from unittest import mock

import attrs
from prometheus_client.parser import text_string_to_metric_families

import libacm.aio
from ib_acme import cli as acme_cli
from ibacm import cli as ibacm_cli
from ibacm.config.options import Options

SUBCOMMANDS = "status", "cache", "reload", "check", "doctor", "metrics", "monitor", "resource"
PROTOCOLS = "__bytes__", "__enter__", "__exit__", "__aenter__", "__aexit__"
MACHINE_DEPENDENT = [".locked_memory_limit"]
# Every choice in a release is among these, or in the option's own list of valid values.
OPTION_VALUES = "-1 0 1 2 2.5 0x1 yes no true false off none auto full_opensm_v1 /a :9 [::1]:9"


def python():
    for module in libacm, libacm.aio:
        for name in module.__all__:
            yield from _object(f"{module.__name__}.{name}", getattr(module, name))


def _object(name, value):
    yield f"{name} exists"
    if isinstance(value, int):
        yield f"{name} is {value:d}"
    elif inspect.isclass(value):
        yield from _class(name, value)
    elif callable(value):
        yield f"{name} is {'awaited' if inspect.iscoroutinefunction(value) else 'called'}"
        yield from _signature(name, value)


def _class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("libacm")]
    for base in cls.__mro__:
        if base.__module__ == "builtins" or base.__name__ in libacm.__all__:
            yield f"{name} is a {base.__name__}"
    if any("__init__" in vars(base) or "__new__" in vars(base) for base in ours):
        yield from _signature(name, cls)
    yield from (f"{name}.{method} exists" for method in PROTOCOLS if _defines(cls, method))
    for member in {member for base in ours for member in vars(base) if member[0] != "_"}:
        yield from _object(f"{name}.{member}", getattr(cls, member))


def _defines(cls, method):
    return any(method in vars(base) for base in cls.__mro__)


def _signature(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    yield f"{name} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{name} takes {parameter.name} by name"
        if parameter.default is not parameter.empty:
            yield f"{name} has the default {parameter.name}={parameter.default!r}"


class _Built(BaseException):
    """Carries a program's parser out of it, before it does anything."""


def _parser_of(main, argv):
    def give_up(parser, *_, **__):
        raise _Built(parser)

    methods = dict.fromkeys(["parse_known_args", "parse_known_intermixed_args"], give_up)
    with mock.patch.multiple(argparse.ArgumentParser, **methods):
        try:
            main(argv)
        except _Built as built:
            return built.args[0]
    raise AssertionError(f"{argv} was not parsed with argparse")


def flags():
    yield from _parser("ibacm", _parser_of(ibacm_cli.main, []))
    yield from _parser("acme", _parser_of(acme_cli.main, []))
    for subcommand in SUBCOMMANDS:
        yield from _parser(f"acme {subcommand}", _parser_of(acme_cli.main, [subcommand]))


def _parser(command, parser):
    operands = [0]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _parser(f"{command} {name}", subparser)
            continue
        counts = {None: [1], "?": [0, 1], "*": [0, 1, 2], "+": [1, 2]}.get(action.nargs, [0])
        if not action.option_strings:
            operands = [before + count for before in operands for count in counts]
        for flag in action.option_strings:
            yield from (f"{command} {flag} takes {count} values" for count in counts)
            yield from (f"{command} {flag} takes {choice}" for choice in action.choices or ())
    yield from (f"{command} takes {count} operands" for count in operands)


def options():
    for field in attrs.fields(Options):
        kind = field.metadata["kind"]
        for word in [*OPTION_VALUES.split(), *kind.valid.replace(",", " ").split()]:
            with contextlib.suppress(ValueError):
                kind.parse(word)
                if word in OPTION_VALUES.split() or not _takes_any_word(kind):
                    yield f"{field.name} takes {word}"


def _takes_any_word(kind):
    with contextlib.suppress(ValueError):
        return bool(kind.parse("anything"))


def output(port):
    """The JSON keys and the metrics of a simulation that listens on `port`."""
    simulate = sys.executable, "-m", "ibacm", "--simulate", "3", "--port", str(port)
    with subprocess.Popen(simulate, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            assert process.stdout.readline()
            yield from _output(f"127.61.25.1:{port}", f"127.61.25.9:{port}")
        finally:
            process.terminate()


def _output(host, absent):
    def acme(command):
        argv = command.replace("HOST", host).replace("ABSENT", absent).split()
        text = io.StringIO()
        with contextlib.redirect_stdout(text), contextlib.redirect_stderr(io.StringIO()):
            acme_cli.main(argv)
        return text.getvalue()

    for command in [
        "-S HOST -f n -d host2 -v",
        "-S HOST -f l -d 99",
        "-S HOST -e",
        "-S HOST -P",
        "-S HOST -P all",
        "-P HOST,ABSENT",
        "-S HOST cache warm 12 98",
        "-S HOST cache list",
        "-S HOST status",
        "-S ABSENT status",
        "-S HOST doctor host2",
        "-S HOST doctor 99",
        "-S HOST metrics",
        "-S HOST reload",
        "-S HOST cache flush",
        "check -O /nonexistent/options -A /dev/null",
    ]:
        keys = _keys("", json.loads(acme(f"{command} --json")))
        yield from (f"acme {command} --json has {key}" for key in keys)
    for command in "-S HOST metrics", "-P HOST --prometheus":
        for family in text_string_to_metric_families(acme(command)):
            for sample in family.samples:
                labels = ",".join(sorted(sample.labels))
                yield f"acme {command} has the {family.type} {sample.name}{{{labels}}}"
                for label in sample.labels.keys() - {"version", "host"}:
                    yield f"acme {command} has {sample.name} with {label}={sample.labels[label]}"


def _keys(path, value):
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    kind = "number or null" if path in MACHINE_DEPENDENT else kinds.get(type(value), "number")
    yield f"{path or '.'} ({kind})"
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _keys(f"{path}.{key}", member)
    elif isinstance(value, list):
        for member in value:
            yield from _keys(f"{path}[]", member)


if __name__ == "__main__":
    parts = python(), flags(), options(), output(sys.argv[1])
    for name, facts in zip(["python", "flags", "options", "output"], parts):
        print(*(f"{name}: {fact}" for fact in sorted(set(facts))), sep="\n")
