"""Draws rows of figures as groups of bars."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from tables import Row

_COLOURS = {"Stock": "#b4b4b4", "Best rival": "#e0a458", "pinpool": "#2166ac"}
_BAR = 0.28


def _value_in(cell: str) -> float:
    number = re.match(r"\**(\d[\d,]*\.?\d*)", cell)
    return float(number[1].replace(",", "")) if number else 0


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure((9, 0.9 + 0.6 * len(rows)), layout="constrained")
    axes = figure.subplots()
    values = [[_value_in(cell) for cell in (row.stock, row.rival, row.ours)] for row in rows]
    for column, (name, colour) in enumerate(_COLOURS.items()):
        places = [place + _BAR * (column - 1) for place in range(len(rows))]
        lengths = [each[column] / max(each) for each in values]
        labels = [
            f"{each[column]:,g} {row.unit}" if each[column] else ""
            for each, row in zip(values, rows, strict=True)
        ]
        bars = axes.barh(places, lengths, _BAR, color=colour, label=name)
        axes.bar_label(bars, labels, padding=4, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.work.replace("`", "") for row in rows])
    axes.set(xticks=[], xlim=(0, 1.17), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_xlabel("Shorter is better, except for GB/s. Each group has its own scale.")
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    # The same rows give the same file, and its text stays text.
    with matplotlib.rc_context({"svg.hashsalt": "pinpool", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
