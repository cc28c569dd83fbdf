"""Prints a constraint that pins each dependency to the oldest release that pyproject.toml allows.

With `build` it does so for the requirements of the build.
"""

import re
import sys
import tomllib
from pathlib import Path

# The other extras have the project's own tools, which users do not install.
EXTRAS = ("demo", "examples", "grpc", "keras", "parquet", "snappy", "spark", "torch")
TENSORFLOW = "test-all"  # The extra `keras` leaves TensorFlow to the user, so its floor is here.

if __name__ == "__main__":
    whole = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    extras = whole["project"]["optional-dependencies"]
    wanted = whole["project"]["dependencies"] + [each for name in EXTRAS for each in extras[name]]
    wanted += [each for each in extras[TENSORFLOW] if each.startswith("tensorflow")]
    if sys.argv[1:] == ["build"]:
        wanted = whole["build-system"]["requires"]
    for each in sorted({each for each in wanted if not each.startswith("stepwire[")}):
        if (floor := re.match(r"([\w-]+)>=([\d.]+)", each)) is None:
            sys.exit(f"{each!r} has no floor; give it one with >=")
        print(f"{floor[1]}=={floor[2]}")
