"""Describes all that users may rely on. `make pins` writes that to surface.txt.

Python is read from the installed source, so no framework is imported.
"""

import argparse
import dataclasses
import functools
import re
import subprocess
from pathlib import Path
from unittest import mock

import griffe

import stepwire as sw
from stepwire import cli
from stepwire.wire._codes import Code, Op
from stepwire.wire._errors import error

PINNED = Path(__file__).with_name("surface.txt")
ROOT = Path(__file__).parents[2]
PACKAGE = Path(sw.__file__).parent
# Attributes of Exception and of Keras, and special methods that only check, print or copy.
PLUMBING = re.compile(r"args|built|__(post_init|repr|str|reduce|getattr|getstate|slots|module)__")
# These come from a function or a method, and their constructors take private things.
NOT_CONSTRUCTED = {
    "Batches",
    "Client",
    "Dense",
    "DenseSession",
    "MessageListener",
    "ModelSession",
    "PendingRows",
    "PendingPull",
    "PendingSave",
    "Session",
    "Table",
}
PRIVATE_BASES = ("_", "BaseDense", "BaseTable", "SessionWrapper", "Struct", "TableModule")
MESSAGE_MODULES = (
    "wire._messages",
    "wire._stats_messages",
    "checkpoint._description",
    "checkpoint._transfer_messages",
)


@functools.cache
def package():
    return griffe.load("stepwire", search_paths=[PACKAGE.parent], allow_inspection=False)


def public_modules(module=None):
    """Those whose path has no underscore, apart from the files that pytest needs by name."""
    module = package() if module is None else module
    yield module
    for name, member in sorted(module.members.items()):
        is_module = not member.is_alias and member.is_module
        if is_module and not name.startswith(("_", "test_", "conftest")):
            yield from public_modules(member)


def exports():
    """Each exported class and function, by the path that users import."""
    return {
        f"{module.path}.{name}": module[name].final_target
        for module in public_modules()
        for name in sorted(module.exports or ())
    }


def lineage(cls):
    """The class and its bases in this package, the most general first."""
    return [*reversed(cls.mro()), cls]


def members(cls):
    """Its attributes and methods, with those that it inherits from this package."""
    found = {name: each for base in lineage(cls) for name, each in base.members.items()}
    if cls.name in NOT_CONSTRUCTED:
        del found["__init__"]
    return {
        name: each
        for name, each in found.items()
        if (not name.startswith("_") or name.endswith("__")) and not PLUMBING.fullmatch(name)
    }


def signature(function):
    parameters, starred = [], False
    for each in function.parameters:
        stars = {each.kind.var_positional: "*", each.kind.var_keyword: "**"}.get(each.kind, "")
        if each.kind is each.kind.keyword_only and not starred:
            parameters.append("*")
        starred |= bool(stars) or each.kind is each.kind.keyword_only
        text = f"{stars}{each.name}" + (f": {each.annotation}" if each.annotation else "")
        parameters.append(text if stars or each.default is None else f"{text} = {each.default}")
    return f"({', '.join(parameters)}) -> {function.returns}"


def describe_member(name, member):
    labels = sorted(member.labels & {"abstractmethod", "classmethod", "property", "writable"})
    if member.is_function:
        text = f"def {name}{signature(member)}"
    else:
        text = f"{name}: {member.annotation}" if member.annotation else name
        if "class-attribute" in member.labels and member.value is not None:
            text += f" = {member.value}"
    return f"{text}  # {', '.join(labels)}" if labels else text


def functions(target):
    found = [target] if target.is_function else members(target).values()
    return [each for each in found if each.is_function]


def aliases():
    """The package's names for types that the signatures use, with what they stand for."""
    found = {}
    for function in (each for target in exports().values() for each in functions(target)):
        for annotation in filter(None, [each.annotation for each in function.parameters]):
            for name in annotation.iterate(flat=True):
                if isinstance(name, griffe.ExprName) and name.canonical_path.startswith(
                    "stepwire."
                ):
                    meant = package().modules_collection[name.canonical_path]
                    if meant.is_attribute:
                        found[name.name] = meant.value
    return found


def describe_python():
    yield "# Modules"
    for module in public_modules():
        if module.exports:
            yield f"{module.path}: {', '.join(sorted(module.exports))}"
    for path, target in exports().items():
        yield ""
        if target.is_function:
            yield f"def {path}{signature(target)}"
            continue
        bases = [str(base) for cls in reversed(lineage(target)) for base in cls.bases]
        named = [base for base in bases if not base.startswith(PRIVATE_BASES)]
        yield f"class {path}({', '.join(named)})".removesuffix("()")
        found = members(target)
        # Attributes keep their order, which is that of a setting's arguments.
        fields = [name for name, each in found.items() if "property" not in each.labels]
        fields = [name for name in fields if found[name].is_attribute]
        for name in (*fields, *sorted(found.keys() - set(fields))):
            yield f"    {describe_member(name, found[name])}"
    yield "\n# The types that those signatures name"
    yield from (f"{name} = {value}" for name, value in sorted(aliases().items()))


def describe_limits():
    yield "# The defaults of Limits"
    for name, value in dataclasses.asdict(sw.Limits()).items():
        yield f"{name} = {value}"


def commands():
    """The parser of `stepwire`, and that of each command."""

    class Built(BaseException):
        pass

    def hand_over(parser, *_):
        raise Built(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", hand_over):
            cli.main([])
    except Built as built:
        [parser] = built.args
    [choices] = [each.choices for each in parser._actions if each.nargs == argparse.PARSER]
    return {"stepwire": parser} | {f"stepwire {name}": choices[name] for name in sorted(choices)}


def arguments(parser):
    return [
        each for each in parser._actions if each.nargs != argparse.PARSER and each.dest != "help"
    ]


def describe_commands():
    yield "# Commands"
    for command, parser in commands().items():
        yield command
        for each in arguments(parser):
            value = "" if each.nargs == 0 else each.metavar or each.dest.upper()
            notes = [
                each.required and each.option_strings and "required",
                isinstance(each, argparse._AppendAction) and "repeatable",
                each.nargs and f"nargs {each.nargs}",
                each.choices and f"one of {', '.join(each.choices)}",
                each.default not in (None, False, [], argparse.SUPPRESS)
                and f"default {each.default}",
            ]
            usage = " ".join([*each.option_strings, value]).strip()
            yield f"    {usage}  # {'; '.join(filter(None, notes))}".removesuffix("  # ")


def variables():
    """The environment variables that the package reads."""
    files = [*PACKAGE.rglob("*.py"), *ROOT.glob("src/**/*.pyx")]
    files += [file for each in ("csrc", "transports") for file in (ROOT / each).rglob("*.[ch]pp")]
    reading = re.compile(r'env\w*(?:\.get)?[(\[]b?"(STEPWIRE_\w+)"')
    return sorted({name for file in files for name in reading.findall(file.read_text())})


def error_codes():
    return [error(code, "") for code in Code if code not in (Code.OK, Code.WAIT)]


def describe_numbers():
    yield "# Error codes"
    for each in error_codes():
        yield f"{Code[each.code.upper()]:3d} {each.code}: {type(each).__name__}"
    yield "\n# Operations"
    yield from (f"{op:3d} {op.name}" for op in Op)


def describe_messages():
    yield "# The JSON bodies of operations"
    for path in MESSAGE_MODULES:
        for message in package()[path].members.values():
            if not message.is_alias and message.is_class and message.bases:
                yield message.name
                for name, each in message.attributes.items():
                    if "property" not in each.labels:
                        yield f"    {describe_member(name, each)}"


def describe_header(name):
    yield f"# stepwire/{name}"
    text = Path(sw.get_include(), "stepwire", name).read_text()
    bare = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    yield from (line.rstrip() for line in bare.splitlines() if line.strip())


def describe_symbols():
    yield "# What libstepwire exports, other than to our own extension modules"
    command = [
        "nm",
        "--dynamic",
        "--defined-only",
        "--with-symbol-versions",
        PACKAGE / "lib/libstepwire.so",
    ]
    names = [line.split()[-1] for line in subprocess.check_output(command, text=True).splitlines()]
    yield from sorted(
        name
        for name in names
        if "STEPWIRE_PRIVATE" not in name and "@" in name and not name.startswith("STEPWIRE_")
    )
    yield from (name for name in names if "STEPWIRE_" not in name)  # There must be none of these.


def describe():
    parts = (
        ["# What users may rely on. Written by `make pins`: add to it, and change nothing."],
        describe_python(),
        describe_limits(),
        describe_commands(),
        ["# Environment variables", *variables()],
        describe_numbers(),
        describe_messages(),
        describe_header("store.h"),
        describe_header("stepwire.h"),
        describe_symbols(),
    )
    return "\n\n".join("\n".join(part) for part in parts) + "\n"


if __name__ == "__main__":
    PINNED.write_text(describe())
