"""Types the tutorial's commands into one shell."""

import doctest
import os
import re
import secrets
import signal
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/start/tutorial.md"


def test_the_commands_print_what_the_page_says(tmp_path):
    text = PAGE.read_text().replace("shm://tutorial", f"shm://tutorial{secrets.token_hex(4)}")
    for name, program in re.findall(r"as `(\w+\.py)`:\n\n```python\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(program)
    lines = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL)).splitlines(True)
    commands = "".join(line[2:] for line in lines if line.startswith("$ "))
    promised = "".join(line for line in lines if not line.startswith("$ "))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "-c", commands + "wait"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed = shell.communicate(timeout=100)[0]
        except BaseException:
            os.killpg(shell.pid, signal.SIGKILL)
            raise
    assert "the same bits" in promised
    assert doctest.OutputChecker().check_output(promised, printed, doctest.ELLIPSIS), printed
