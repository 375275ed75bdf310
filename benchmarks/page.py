"""Figures as Markdown, and the places in docs/performance.md that hold them."""

import math
import re
from pathlib import Path

from benchmarks.harness import Figure

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
HEADER = "| Figure | Measured | Target | Outcome | Detail |\n|---|--:|--:|---|---|"
PER_1024_RANKS = "cores for 1,024 ranks"
_PLANNED_LOAD = 0.7


def row(figure: Figure) -> str:
    value, target, outcome = "", "", ""
    if figure.value is not None:
        value = f"{figure.value:,.{0 if figure.value >= 20 else 2}f} {figure.unit}"
    if figure.value is not None and figure.at_most is not None:
        target = f"≤ {figure.at_most:,g}"
        outcome = "met" if figure.value <= figure.at_most else "**missed**"
    return f"| {figure.label} | {value} | {target} | {outcome} | {figure.detail} |"


def write(part: str, figures: list[Figure], page: Path = PAGE) -> None:
    """Replaces that part's table, and the table of sizes if the figures give one."""
    text = _replaced(page.read_text(), part, [HEADER, *map(row, figures)])
    if rates := [figure.value or 0 for figure in figures if figure.unit == PER_1024_RANKS]:
        text = _replaced(text, "sizing", _sizing(*rates))
    page.write_text(text)


def _sizing(dense: float, light: float) -> list[str]:
    lines = [
        "| Ranks | Cores at 35 calls a second | Workers | Cores at 1,000 | Workers |",
        "|---|--:|--:|--:|--:|",
    ]
    for ranks in (1024, 16_384, 131_072):
        cores = (rate * ranks / 1024 for rate in (light, dense))
        cells = (f"{n:.{int(n < 10)}f} | {math.ceil(n / _PLANNED_LOAD) + 1}" for n in cores)
        lines.append(f"| {ranks:,} | {' | '.join(cells)} |")
    return lines


def _replaced(text: str, name: str, lines: list[str]) -> str:
    place = re.compile(rf"(?<=<!-- benchmark: {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    if not place.search(text):
        raise LookupError(f"the page has no place for the table of {name}")
    return place.sub(lambda _: "\n".join(["", *lines, "", ""]), text, count=1)
