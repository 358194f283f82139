#!/usr/bin/env python3
"""Draws docs/internals/overload.svg from the simulation in tests/overload. Give a path to write elsewhere."""

import subprocess
import sys
from pathlib import Path

import matplotlib

matplotlib.use("Agg")
import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[2]
LIMITS = {
    "none": ("no limit", "#c0392b"),
    "fixed": ("fixed limit, 380/s", "#e69f00"),
    "adaptive": ("adaptive, ceiling 4,000/s", "#0072b2"),
}
PHASES = [(0, 20, "calm"), (20, 50, "rush"), (50, 80, "rush, half the workers"), (80, 110, "rush"), (110, 140, "calm")]


def simulate() -> dict[str, list[list[float]]]:
    """Each limit's rows of second, goodput and p99."""
    command = ["cargo", "test", "--test", "overload", "a_rush_with_no_limit", "--", "--nocapture"]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows: dict[str, list[list[float]]] = {name: [] for name in LIMITS}
    for line in output.splitlines():
        if "plot," in line:
            name, *numbers = line.split("plot,")[1].split(",")
            rows[name].append([float(number) for number in numbers])
    return rows


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "overload", "font.size": 9})
    figure, (goodput, latency) = plt.subplots(2, sharex=True, figsize=(8, 5), layout="constrained")
    for name, rows in simulate().items():
        label, colour = LIMITS[name]
        seconds, served, p99 = zip(*rows)
        goodput.plot(seconds, served, label=label, color=colour, linewidth=1.2)
        latency.plot(seconds, p99, color=colour, linewidth=1.2)
    for start, end, label in PHASES:
        goodput.text((start + end) / 2, 490, label, ha="center")
        for axes in (goodput, latency):
            axes.axvline(start, color="0.85", linewidth=0.8, zorder=0)
    goodput.set(ylabel="answered within 1 s, per second", ylim=(-10, 530))
    latency.set(ylabel="p99 of those admitted (s)", xlabel="seconds", yscale="log", xlim=(0, 140))
    latency.yaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else ROOT / "docs/internals/overload.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
