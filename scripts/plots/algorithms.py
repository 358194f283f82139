#!/usr/bin/env python3
"""Draws docs/internals/algorithms.svg, or the file given, from the output of examples/algorithms.rs."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import matplotlib

matplotlib.use("Agg")
import matplotlib.pyplot as plt  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]
PERIOD = 60


def run_example() -> list[dict[str, str]]:
    command = ["cargo", "run", "--quiet", "--example", "algorithms"]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return list(csv.DictReader(output.stdout.splitlines()))


def busiest_period(times: list[int]) -> int:
    return max(sum(start <= time < start + PERIOD for time in times) for start in times)


def main() -> None:
    rows = run_example()
    lanes = {"sent": sorted({int(row["sent"]) for row in rows})}
    for row in rows:
        if row["admitted"]:
            name = re.sub(r"(?<=.)([A-Z])", r" \1", row["algorithm"]).lower()
            lanes.setdefault(name, []).append(int(row["admitted"]))

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "algorithms", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for lane, times in enumerate(lanes.values()):
        color = "#1f6fb2" if lane else "#888888"
        axes.plot(times, [lane] * len(times), "|", markersize=14, markeredgewidth=1.6, color=color)
    for edge in range(PERIOD, 4 * PERIOD, PERIOD):
        axes.axvline(edge - 0.5, color="#c0392b", linewidth=0.8, linestyle="--")
    ticks = range(45, 200, 15)
    axes.set_xticks(ticks, [f"{tick // 60}:{tick % 60:02}" for tick in ticks])
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set_ylim(len(lanes) - 0.4, -0.6)
    axes.set_xlabel("time (dashed: the edges of UTC minutes)")
    axes.set_title("Requests admitted under a limit of 10 a minute", loc="left")
    counts = axes.secondary_yaxis("right")
    counts.set_yticks(range(len(lanes)), [str(busiest_period(times)) for times in lanes.values()])
    counts.set_ylabel("most in any 60 s")
    target = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "docs/internals/algorithms.svg"
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main()
