"""Writes the manual's Python reference from the docstrings, so that it says what help() says."""

import inspect
import os
import pkgutil
import re

from tests.pins import surface

PAGE = surface.ROOT / "docs/reference/python.md"
OPENING = """<!-- `make pins` writes this page from the docstrings. Edit those. -->

# Python reference

These names keep their signatures and meaning in later releases. Names that start with an
underscore, modules that are not listed here, the wording of messages, and the constructors of
classes that you get from a call are private. The package is fully typed. For C and C++, see
[`stepwire.h`](../../csrc/include/stepwire/stepwire.h),
[`stepwire.hpp`](../../csrc/include/stepwire/stepwire.hpp) and
[`store.h`](../../csrc/include/stepwire/store.h).

| Argument | Is, wherever it appears |
|---|---|
| `keys` | [Integers or strings](tables.md#keys-and-rows), in an array, CPU tensor or list |
| `grads`, `rows` | Floats in the shape `keys.shape + (dim,)`. Rows come back as float32 |
| `out` | A C-contiguous float32 array of that shape, to fill in place of a new one |
| `timeout` | Seconds. `None` is the session's, which by default is the client's |
| `urls` | One [URL](transports.md), several with commas between them, or a list |

A wrong argument is a `ValueError` or `TypeError`, and sends nothing. Any other failure is a
[`StepwireError`](#stepwireerror). A `with` block closes whatever has a `close()`, except that an
exception aborts a session for every rank.
"""
# These are read from their source alone, since their framework may not be installed.
FRAMEWORKS = ("keras", "spark", "torch")
# Their members are left to the page that their docstring links.
OWN_PAGE = ("stepwire.Limits",)
FIRST = ["connect", "Client", "Table", "Session", "ModelSession", "Dense", "DenseSession", "Server"]
FIRST += ["distribute", "run", "listen", "dial"]


def is_compiled(target):
    return target.filepath.suffix == ".pyi"


def docstring(path, target):
    """A compiled module's stub has none, so there it is the one that help() finds."""
    if target.docstring:
        text = target.docstring.value
    elif is_compiled(target) and not target.is_attribute:
        text = inspect.getdoc(pkgutil.resolve_name(path)) or ""
    else:
        return ""
    return re.sub(r"docs/[\w/]+\.md", link, text)


def link(mention):
    page = surface.ROOT / mention[0]
    title = page.read_text().split("\n")[0].removeprefix("# ")
    return f"[{title}]({os.path.relpath(page, PAGE.parent)})"


def call(name, function):
    listed, is_starred = [], False
    for each in function.parameters:
        stars = {each.kind.var_positional: "*", each.kind.var_keyword: "**"}.get(each.kind, "")
        if each.kind is each.kind.keyword_only and not is_starred:
            listed.append("*")
        is_starred |= bool(stars) or each.kind is each.kind.keyword_only
        default = re.sub(r"^field\(.*", "...", str(each.default))
        if each.name not in ("self", "cls"):
            listed.append(stars + each.name + f"={default}" * (not stars and bool(each.default)))
    return f"`{name}({', '.join(listed)})`"


def is_settings(path, target):
    """Their constructors are made at run time, from their fields."""
    is_plain = path.count(".") == 1 and target.is_class
    return is_plain and hasattr(pkgutil.resolve_name(path), "__struct_fields__")


def describe(path, target, described):
    """A member that an earlier class has described in the same words refers to that class."""
    name = path.rpartition(".")[2]
    members = surface.members(target) if target.is_class else {}
    made_by = members.get("__init__", target)
    start, arguments = "", []
    if made_by.is_function and (path.split(".")[1] in FRAMEWORKS or is_compiled(target)):
        start, arguments = call(name, made_by), [each.name for each in made_by.parameters]
    elif made_by.is_function or is_settings(path, target):
        signature = inspect.signature(pkgutil.resolve_name(path))
        arguments = signature.parameters
        bare = [each.replace(annotation=each.empty) for each in arguments.values()]
        start = f"`{name}{inspect.Signature(bare)}`"
    yield "\n\n".join(filter(None, [f"### {name}", start, docstring(path, target)]))
    plain, lines, borrowed = [], [], {}
    for member, each in members.items():
        if member.startswith("_") or path in OWN_PAGE:
            continue
        shown = call(member, each) if each.is_function else f"`{member}`"
        text = " ".join(docstring(f"{path}.{member}", each).split())
        if text and (first := described.setdefault((member, text), name)) != name:
            borrowed.setdefault(first, []).append(shown)
        elif text:
            lines.append(f"- **{shown}** {text}")
        elif member not in arguments:
            plain.append(shown)
    lines += [f"- As in `{first}`: {', '.join(each)}." for first, each in borrowed.items()]
    if plain:
        lines.append(f"- It has {', '.join(plain)}.")
    if lines:
        yield "\n".join(lines)


def render():
    pieces, exports, described = [OPENING.rstrip()], surface.exports(), {}
    for module in surface.public_modules():
        if names := sorted(module.exports or (), key=lambda n: ([*FIRST, n].index(n), n.lower())):
            pieces.append(f"## {module.path}\n\n{docstring(module.path, module)}")
        for path in (f"{module.path}.{name}" for name in names):
            pieces += describe(path, exports[path], described)
    return "\n\n".join(each.rstrip() for each in pieces) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
