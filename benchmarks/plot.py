"""Draws docs/benchmarks.svg from the tables of times in docs/benchmarks.md, so that the two agree."""

import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs"
#: The axis, in percent. A bar beyond it is cut off, and its figure is written at the edge.
LIMITS = (-20, 50)
ROW = re.compile(r"^\| [^|]+ \| (.+) \| (.+) \| (the same|(\d+)% (slower|faster)) \| (\S+)% to (\S+)% \|", re.MULTILINE)


def rows():
    section = (DOCS / "benchmarks.md").read_text().partition("\n## Time\n")[2].partition("\n## ")[0]
    plain = section.replace("`", "").replace("\N{MINUS SIGN}", "-")
    for ours, beside, words, size, way, low, high in ROW.findall(plain):
        yield f"{ours} / {beside}", words, int(size or 0) * (-1 if way == "faster" else 1), int(low), int(high)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default=DOCS / "benchmarks.svg")
    labels, results, percents, lows, highs = zip(*rows())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dist_repro", "font.size": 9})
    figure, axes = plt.subplots(figsize=(11, 0.24 * len(labels) + 0.8), layout="constrained")
    axes.barh(labels, percents, 0.7, color=["#8fb8de" if percent <= 5 else "#f0b27a" for percent in percents])
    axes.hlines(labels, lows, highs, color="black", linewidth=1)
    axes.axvline(0, color="gray", linewidth=1)
    for row, (words, high) in enumerate(zip(results, highs)):
        axes.text(min(max(high, 0), LIMITS[1]) + 1, row, words, va="center")
    axes.set(xlim=LIMITS, ylim=(len(labels) - 0.5, -0.5))
    axes.set_xlabel("Our extra time in percent, with quartiles. Orange is above 5%.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(parser.parse_args().output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
