"""Fills the manual's tables from bench/run's saved output, and draws the chart of the README's.

Usage: python3 bench/publish.py LOG...  It needs matplotlib.
"""

import sys
from pathlib import Path

import chart
import tables

ROOT = Path(__file__).resolve().parent.parent
README, PERFORMANCE = ROOT / "README.md", ROOT / "docs/performance.md"


def main(logs: list[str]) -> None:
    figures = tables.read_figures("\n".join(Path(log).read_text("utf-8") for log in logs))
    # Both are filled before either is written, so that a missing figure changes nothing.
    pages = {
        page: tables.filled(page.read_text("utf-8"), figures) for page in (PERFORMANCE, README)
    }
    for page, text in pages.items():
        page.write_text(text, "utf-8")
    chart.draw(tables.rows_of(pages[README]), ROOT / "docs/figures.svg")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        main(sys.argv[1:])
    except (OSError, ValueError) as error:
        sys.exit(f"publish.py: {error}")
