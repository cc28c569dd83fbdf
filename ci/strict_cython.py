"""Runs Cython, and fails on a performance hint: each marks a call that takes the GIL."""

import subprocess
import sys

result = subprocess.run(
    [sys.executable, "-m", "cython", *sys.argv[1:]], stderr=subprocess.PIPE, text=True
)
sys.stderr.write(result.stderr)
sys.exit(result.returncode or "performance hint" in result.stderr)
