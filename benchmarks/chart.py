"""Draws docs/links.svg, from the table of times on links in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS = "#1f6feb", "#8b949e"


def times(row):
    page = (DOCS / "benchmarks.md").read_text()
    found = re.search(rf"^\| `{row}`.*? (\d+) against (\d+) ms", page, re.M)
    return [int(milliseconds) / 1e3 for milliseconds in found.groups()]


def main():
    one, fp32, fp16, int8 = (
        times(f"links-{row}") for row in ("overlap", "shards", "shards-fp16", "shards-int8")
    )
    bars = [
        ("1 server, plain TCP, up then down", one[1], THEIRS),
        ("Gradwire, 1 server", one[0], OURS),
        ("Gloo all-reduce", fp32[1], THEIRS),
        ("Gradwire, 4 shards", fp32[0], OURS),
        ("Gloo all-reduce, FP16", fp16[1], THEIRS),
        ("Gradwire, 4 shards, FP16", fp16[0], OURS),
        ("Gradwire, 4 shards, INT8", int8[0], OURS),
    ]
    labels, seconds, colours = zip(*reversed(bars), strict=True)
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gradwire"})
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(labels, seconds, color=colours), fmt="%.2f s", padding=3)
    axes.set(xticks=[], xlim=(0, 1.12 * max(seconds)))
    axes.set_title("One ResNet-50 exchange, 4 workers, 1 Gbit/s", loc="left")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "links.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
