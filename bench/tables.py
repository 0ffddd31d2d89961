"""The manual's tables of figures. A row names its work and its unit, and a log gives the rest."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from judging import OURS, STOCK

_FIGURE = re.compile(r"^figure: (.+) \[(.+)\]: (.+?)\s*$", re.MULTILINE)
_TABLE = re.compile(r"(\| Unit \| Stock \| Best rival \| pinpool \|\n[-|]+\n)((?:\|.*\n)+)")

# Each contender's value, by work and unit.
Figures = dict[tuple[str, str], dict[str, float]]


class Row(NamedTuple):
    work: str
    unit: str
    stock: str
    rival: str
    ours: str


def read_figures(log: str) -> Figures:
    """Of a contender that ran twice, the last run counts."""
    figures: Figures = {}
    for work, unit, entries in _FIGURE.findall(log):
        for entry in entries.split("; "):
            contender, _, value = entry.rpartition(" ")
            figures.setdefault((work, unit), {})[contender] = float(value)
    return figures


def _split(body: str) -> Iterator[Row]:
    for line in body.splitlines():
        yield Row(*(cell.strip() for cell in line.split("|")[1:-1]))


def rows_of(page: str) -> list[Row]:
    return [row for _, body in _TABLE.findall(page) for row in _split(body)]


def _key(row: Row) -> tuple[str, str]:
    return row.work.replace("`", ""), row.unit


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def _line(row: Row, values: dict[str, float]) -> str:
    """Where pinpool loses, the winner's figure is bold."""
    sign = -1 if row.unit.endswith("/s") else 1
    rivals = sorted(values.keys() - {STOCK, OURS}, key=lambda name: sign * values[name])
    cells = {name: _rounded(values[name]) for name in values}
    winner = min(values, key=lambda name: sign * values[name])
    if cells[winner] != cells[OURS]:
        cells[winner] = f"**{cells[winner]}**"
    rival = f"{cells[rivals[0]]}, {rivals[0]}" if rivals else ""
    new = Row(row.work, row.unit, cells.get(STOCK, ""), rival, cells[OURS])
    return f"| {' | '.join(new)} |\n".replace("|  ", "| ")


def filled(page: str, figures: Figures) -> str:
    """Raises ValueError if a row would lose pinpool's figure, or what it is compared with."""
    missing = []
    for row in rows_of(page):
        ran = figures.get(_key(row), {}).keys()
        if OURS not in ran or (row.stock and STOCK not in ran):
            missing.append(row.work)
        elif row.rival and not ran - {STOCK, OURS}:
            missing.append(f"{row.work}: its rival")
    if missing:
        raise ValueError("the log lacks these figures:\n  " + "\n  ".join(missing))
    return _TABLE.sub(
        lambda table: table[1] + "".join(_line(r, figures[_key(r)]) for r in _split(table[2])), page
    )
