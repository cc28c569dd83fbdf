"""`python -m tests.fuzz TARGET [libFuzzer's flags and paths]`, for ci/fuzz.

`--fill FOLDER` names a corpus that first gets the seeds and the kept inputs. `--keep FOLDER` does
no fuzzing, and makes that folder's files the kept corpus.
"""

import hashlib
import importlib.util
import os
import shlex
import sys
from pathlib import Path

from tests.fuzz import corpus, mutator, targets


def fill(name, folder):
    with targets.scratch() as scratch:
        inputs = [*targets.load(name).seeds(scratch), *corpus.corpus(name).values()]
    for data in inputs + [path.read_bytes() for path in corpus.findings(name)]:
        (folder / hashlib.sha1(data).hexdigest()).write_bytes(data)


def fuzz(name, flags):
    # The symbolizer could not load the mutator. It gets the array that this process started with,
    # so this must come before anything adds a variable and thereby moves the environment.
    preload = os.environ.pop("LD_PRELOAD")
    import atheris

    package = Path(importlib.util.find_spec("stepwire").origin).parent
    covered = {file for pattern in targets.COVERED[name] for file in package.glob(f"{pattern}.py")}
    others = [
        ".".join(file.relative_to(package.parent).with_suffix("").parts)
        for file in set(package.rglob("*.py")) - covered
    ]
    with atheris.instrument_imports(include=["stepwire"], exclude=others):
        target = targets.load(name)

    if flags[:1] == ["--fill"]:
        flags = flags[1:]
        fill(name, Path(flags[0]))

    def run(data):
        targets.run(target, data)

    def mutate(data, size_max, seed):
        return mutator.mutate(data, size_max, seed, atheris.Mutate)  # Which Fuzz() defines.

    # To merge a corpus, libFuzzer has a shell run its own first argument.
    command = shlex.join(["env", f"LD_PRELOAD={preload}", sys.executable, "-m", "tests.fuzz", name])
    atheris.Setup([command, *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


match sys.argv[1:]:
    case [name, "--keep", folder]:
        corpus.keep(name, Path(folder).iterdir())
    case [name, *flags] if name in targets.NAMES:
        fuzz(name, flags)
    case _:
        sys.exit(f"name a target: {', '.join(targets.NAMES)}")
