"""Translates Cython modules to C++: `translate.py SOURCES OUTPUT MODULE...`.

One process translates them all, since Cython takes far longer to warm up than to translate.
"""

import contextlib
import gc
import io
import sys
from pathlib import Path

from Cython.Compiler import Main, Options

DIRECTIVES = {
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    "autotestdict": False,
    # Plain built-in functions take less code than Cython's own, and can still give a signature.
    "binding": False,
    "embedsignature": True,
    "embedsignature.format": "clinic",
}
# The library has no Python in it, so its codec cannot import what the other modules share.
CODEC = "stepwire.wire._core"
SHARED = "stepwire._cython_shared"


def translate(sources: Path, output: Path, module: str) -> bool:
    """Fails on a performance hint too: each marks a call that takes the GIL."""
    stem = Path(*module.split("."))
    (output / stem).parent.mkdir(parents=True, exist_ok=True)
    options = Options.CompilationOptions(  # type: ignore[no-untyped-call]
        Options.default_options,
        cplus=True,
        language_level=3,
        include_path=[str(sources)],
        compiler_directives=DIRECTIVES,
        output_file=f"{output / stem}.cpp",
        shared_utility_qualified_name=None if module == CODEC else SHARED,
    )
    with contextlib.redirect_stderr(io.StringIO()) as said:
        result = Main.compile(f"{sources / stem}.pyx", options, module)  # type: ignore[no-untyped-call]
    sys.stderr.write(said.getvalue())
    return not result.num_errors and "performance hint" not in said.getvalue()


if __name__ == "__main__":
    gc.disable()  # Collecting takes a quarter of the time, and the process is short-lived.
    sources, output, *modules = sys.argv[1:]
    failed = [name for name in modules if not translate(Path(sources), Path(output), name)]
    sys.exit(f"Cython failed on {', '.join(failed)}" if failed else 0)
