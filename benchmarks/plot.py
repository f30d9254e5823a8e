"""Draws docs/benchmarks.svg from the table of times in docs/benchmarks.md, so that the two agree."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
#: Ratios beyond this are written at the edge.
LIMIT = 1.6


def rows():
    section = (DOCS / "benchmarks.md").read_text().partition("\n## Time\n")[2].partition("\n## ")[0]
    for line in section.splitlines():
        if line.startswith("| `"):
            _, ours, beside, ratio, quartiles, *_ = (cell.strip() for cell in line.replace("`", "")[1:].split("|"))
            yield f"{ours} / {beside}", float(ratio), *map(float, quartiles.split(" to "))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default=DOCS / "benchmarks.svg")
    labels, ratios, lows, highs = zip(*rows())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dist_repro", "font.size": 9})
    figure, axes = plt.subplots(figsize=(10, 0.24 * len(labels) + 0.8), layout="constrained")
    axes.barh(labels, ratios, 0.7, color=["#8fb8de" if ratio <= 1.05 else "#f0b27a" for ratio in ratios])
    axes.hlines(labels, lows, highs, color="black", linewidth=1)
    axes.axvline(1, color="gray", linewidth=1)
    for row, (ratio, high) in enumerate(zip(ratios, highs)):
        axes.text(min(high, LIMIT) + 0.02, row, f"{ratio:.2f}" if ratio >= 0.01 else ratio, va="center")
    axes.set(xlim=(0, LIMIT), ylim=(len(labels) - 0.5, -0.5))
    axes.set_xlabel("Our time / theirs, with quartiles. Orange is above 1.05.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(parser.parse_args().output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
