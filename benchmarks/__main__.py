"""Measures speed and memory, and prints each figure beside its target, as a Markdown table.

Run `python -m benchmarks` from the repository root, on an idle Linux machine. It takes about
twenty minutes, and starts its own Kafka and Redis. The exit code is 1 if a run gave a wrong
result, or none.
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import pytest

from benchmarks import analyze, dumps, memory, scale, tail, worker
from benchmarks.harness import QUICK, Bench, Figure, Sizes, WrongResult

PARTS = {
    "analyze": analyze.measure,
    "dumps": dumps.measure,
    "tail": tail.measure,
    "worker": worker.measure,
    "memory": memory.measure,
    "scale": scale.measure,
}
_LEGEND = """\
The floor is the CPU time of a bare `orjson.loads` on each line of the same files. "A over B" gives
the two sides of a ratio. Blocks are Python's allocations. docs/performance.md has the methods.
"""


def row(figure: Figure) -> str:
    value, target, outcome = "", "", ""
    if figure.value is not None:
        value = f"{figure.value:,.{0 if figure.value >= 20 else 2}f} {figure.unit}"
    if figure.value is not None and figure.at_most is not None:
        target = f"≤ {figure.at_most:,g}"
        outcome = "met" if figure.value <= figure.at_most else "**missed**"
    return f"| {figure.label} | {value} | {target} | {outcome} | {figure.detail} |"


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Smaller inputs, for which the targets are not meant.")
@click.option("--only", type=click.Choice(list(PARTS)), multiple=True, help="May be repeated.")
def main(quick: bool, only: tuple[str, ...]) -> None:
    print(_LEGEND)
    print("| Figure | Measured | Target | Outcome | Detail |\n|---|--:|--:|---|---|", flush=True)
    wrong = []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rankwatch-benchmark-"))
        bench = Bench(Path(folder), QUICK if quick else Sizes(), stack)
        for name in only or PARTS:
            try:
                for figure in PARTS[name](bench):
                    print(row(figure), flush=True)
            except (WrongResult, pytest.fail.Exception) as error:
                wrong.append(f"{name}: {error}")
    if wrong:
        raise click.ClickException("; ".join(wrong))


if __name__ == "__main__":
    main()
