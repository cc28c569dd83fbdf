"""Prints the table of the PyTorch examples in docs/reference/performance.md.

Speed comes from a short run of its own, which needs a quiet machine. Quality comes from a full run.
"""

import argparse
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
MODES = ("plain", "sync", "async", "half-async", "geo")
METRICS = {"clicks": "AUC", "word2vec": "WordSim-353", "simnet": "right to wrong"}


def last_line(program: str, *arguments: str) -> list[str]:
    command = [sys.executable, str(EXAMPLES / f"{program}.py"), *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{ended.stderr}")
    line = ended.stdout.splitlines()[-1]
    print(program, *arguments, "->", line, file=sys.stderr)
    return line.split()


def to_two_digits(speed: str) -> str:
    digits = speed.replace(",", "")
    return f"{round(int(digits), 2 - len(digits)):,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", help="the CSV file for simnet.py")
    parser.add_argument("--only", choices=("speed", "quality"))
    parser.add_argument("--seconds", default="6", help="of each run for speed (default 6)")
    parser.add_argument("--programs", nargs="+", choices=METRICS, default=list(METRICS))
    args = parser.parse_args()

    print("| Program | Measure |", " | ".join(f"`{mode}`" for mode in MODES), "|")
    print("|---|---|" + "--:|" * len(MODES))
    for program in args.programs:
        runs = [[args.texts] * (program == "simnet") + ["--mode", mode] for mode in MODES]
        if args.only != "quality":
            speeds = [last_line(program, *run, "--seconds", args.seconds)[2] for run in runs]
            cells = [to_two_digits(each) for each in speeds]
            print(f"| `{program}.py` | examples/s |", " | ".join(cells), "|", flush=True)
        if args.only != "speed":
            cells = [f"{float(last_line(program, *run)[-1]):#.3g}" for run in runs]
            print(f"| `{program}.py` | {METRICS[program]} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
