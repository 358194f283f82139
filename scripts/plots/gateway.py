#!/usr/bin/env python3
"""Draws docs/internals/gateway.svg from the gateway benchmark. Give a path to write elsewhere."""

import math
import subprocess
import sys
from pathlib import Path

import matplotlib

matplotlib.use("Agg")
import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[2]
COLOURS = {"in order of arrival": "#c0392b", "`share_by`": "#0072b2"}
REFUSED = 2_300


def measure() -> dict[str, list[tuple[float, float]]]:
    """For each rule, when each of the quiet tenant's requests came and its wait in milliseconds."""
    command = [str(ROOT / "scripts/bench"), "gateway", "shares", "plot"]
    output = subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True).stderr
    rows: dict[str, list[tuple[float, float]]] = {name: [] for name in COLOURS}
    for line in output.splitlines():
        if line.startswith("plot,"):
            _, name, came, wait = line.split(",")
            rows[name].append((float(came), REFUSED if math.isnan(float(wait)) else 1_000 * float(wait)))
    return rows


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gateway", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for name, rows in measure().items():
        axes.scatter(*zip(*rows), s=8, color=COLOURS[name], label=name.strip("`"))
    axes.set_yticks([0, 200, 1_000, 2_000, REFUSED], ["0", "200", "1,000", "2,000", "refused"])
    axes.axhline(200, color="0.85", linewidth=0.8, zorder=0)
    axes.set(xlabel="seconds", ylabel="a quiet tenant's wait (ms)")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else ROOT / "docs/internals/gateway.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
