#!/usr/bin/env python3
"""Draws docs/internals/scaling.svg: admitted load and Redis calls against offered load, in a simulated fleet.

An argument names another file to write, in the format of its suffix.
"""

import subprocess
import sys
from pathlib import Path

import matplotlib

matplotlib.use("Agg")
import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[2]


def simulate() -> list[list[float]]:
    """One row for each load: nodes, limit, offered, admitted, admitted exactly, calls."""
    command = [ROOT / "scripts/simulate", "admitted_load_follows_offered_load"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    lines = (line.split() for line in output.splitlines() if line.startswith("curve "))
    return [[float(word) for word in words[1:]] for words in lines]


def main() -> None:
    nodes, limit, offered, admitted, exact, calls = zip(*simulate())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "scaling"})
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    figure.suptitle(f"Simulated: {nodes[0]:,.0f} nodes, one key, {limit[0]:,.0f} a second")

    left.plot(offered, exact, color="0.75", linewidth=5, label="one exact bucket")
    left.plot(offered, admitted, marker="o", markersize=4, label="prefetch")
    left.set(ylabel="admitted / limit", ylim=(0, 1.2))

    requests = [load * limit[0] / nodes[0] for load in offered]
    right.plot(offered, requests, color="0.6", label="requests")
    right.plot(offered, calls, marker="o", markersize=4, label="Redis calls with prefetch")
    right.set(ylabel="a second, on one node", yscale="log", ylim=(10, 10_000))

    for axes in (left, right):
        axes.set(xlabel="offered / limit", xlim=(0, 3.1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="center right")
    target = sys.argv[1] if len(sys.argv) > 1 else ROOT / "docs/internals/scaling.svg"
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main()
