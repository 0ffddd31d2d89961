"""Draws a chart of headline rows from bench/run's output: chart.py LOG SVG. It needs matplotlib."""

import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_HEADLINE = re.compile(r"^ +headline, (.+): ([\d.]+) against ([\d.]+) (\w+)$", re.MULTILINE)
# The headlines that it shows, and their labels. Ties and losses belong here too.
_SHOWN = {
    "A step of accelerate": "A loader-bound step, accelerate",
    "A step of Trainer": "A loader-bound step, Trainer",
    "A step of timm": "A loader-bound step, timm",
    "A step of timm, bound by the GPU": "A GPU-bound step, ResNet-50",
    "A step of timm, bound by decoding": "A step bound by JPEG decoding",
    "Loading TinyLlama's shapes": "Loading a 2.2 GB model",
    "Pinned for a snapshot of TinyLlama's shapes": "Pinned for its snapshot",
    "Pinned by a loader, log-normal": "Pinned by a loader, uneven batches",
    "Pinned by a loader, outlying": "Pinned by a loader, one huge batch",
    "Pinned by a loader, even": "Pinned by a loader, even batches",
}
_BAR = 0.38
_Row = tuple[float, float, str]  # pinpool's figure, PyTorch's, and their unit


def read_headlines(log: str) -> dict[str, _Row]:
    """By their labels. Of a benchmark that ran twice, the last run counts."""
    found = {
        what: (float(ours), float(stock), unit)
        for what, ours, stock, unit in _HEADLINE.findall(log)
    }
    if missing := [what for what in _SHOWN if what not in found]:
        print(f"The log lacks these headlines: {'; '.join(missing)}", file=sys.stderr)
    return {label: found[what] for what, label in _SHOWN.items() if what in found} or sys.exit(1)


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def draw(headlines: dict[str, _Row]) -> Figure:
    rows = [*headlines.values()]
    figure = Figure((8, 0.9 + 0.48 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, column, colour in (("PyTorch", 1, "#b4b4b4"), ("pinpool", 0, "#2166ac")):
        values = [row[:2][column] for row in rows]
        bars = axes.barh(
            [place + _BAR * (0.5 - column) for place in range(len(rows))],
            [value / max(row[:2]) for value, row in zip(values, rows, strict=True)],
            _BAR,
            color=colour,
            label=name,
        )
        labels = [f"{rounded(value)} {row[2]}" for value, row in zip(values, rows, strict=True)]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set_yticks(range(len(rows)), [*headlines])
    axes.set(xticks=[], xlim=(0, 1.17), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_xlabel("Shorter is better. Each pair has its own scale.")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Usage: python3 bench/chart.py LOG SVG")
    # The same log gives the same file, and its text stays text.
    matplotlib.rcParams.update({"svg.hashsalt": "pinpool", "svg.fonttype": "none"})
    chart = draw(read_headlines(Path(sys.argv[1]).read_text()))
    chart.savefig(sys.argv[2], metadata={"Date": None})
