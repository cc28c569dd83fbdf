"""Draws the step benchmark: every contender's speed as a multiple of the fastest peer's."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_LABELS = {
    "shm": "stepwire, shm",
    "shm_in_place": "stepwire, shm in place",
    "tcp": "stepwire, TCP",
    "rdma": "stepwire, RDMA",
    "gloo": "gloo",
    "torch_rpc": "torch RPC",
    "grpc_streams": "gRPC streams",
}


def draw(ratios: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    figure.suptitle("Steps a second, as a multiple of the fastest peer's (longer is faster)")
    for place, (workload, speeds) in enumerate(ratios.items(), 1):
        axes = figure.add_subplot((len(ratios) + 1) // 2, 2, place)
        shown = {_LABELS[name]: speed for name, speed in speeds.items() if name in _LABELS}
        colours = ["#1f6feb" if label.startswith("stepwire") else "#9aa4b0" for label in shown]
        bars = axes.barh(list(shown), list(shown.values()), color=colours)
        axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}", padding=3)
        axes.set(title=workload, xticks=[], xmargin=0.18)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stepwire"}):
        figure.savefig(path, metadata={"Date": None})
