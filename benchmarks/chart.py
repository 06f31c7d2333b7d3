"""Draws the README's chart from the table in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
LABELS = {"single": "1 sequence", "batch-16": "16", "batch-64": "64", "batch-256": "256"}


def figures(name):
    """Ours, the peer's and the limit."""
    row = re.search(rf"^\| `{name}` \|(.*)\|$", (DOCS / "performance.md").read_text("utf-8"), re.MULTILINE)
    return [int(cell.split()[0].replace(",", "")) for cell in row[1].split("|")]


ours, peers, limits = np.transpose([figures(name) for name in LABELS])
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
figure, axes = plt.subplots(figsize=(7, 2.9), layout="constrained")
for shift, label, speeds, colour in (
    (-0.19, "jaxllm", ours, "#2563eb"),
    (0.19, "Best peer", peers, "#a3a3a3"),
):
    bars = axes.bar(np.arange(len(LABELS)) + shift, 100 * speeds / limits, 0.36, label=label, color=colour)
    axes.bar_label(bars, [f"{speed:,}" for speed in speeds], padding=2)
axes.set(
    xticks=range(len(LABELS)),
    xticklabels=LABELS.values(),
    ylim=(0, 100),
    ylabel="% of the H100's limit in int4",
)
axes.set_title("Tokens a second", loc="left")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(frameon=False, ncols=2, loc="upper right")
figure.savefig(DOCS / "speed.svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
