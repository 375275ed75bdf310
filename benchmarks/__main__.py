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

from benchmarks import analyze, dumps, memory, page, scale, tail, worker
from benchmarks.harness import QUICK, Bench, Sizes, WrongResult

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


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="Smaller inputs, for which the targets are not meant.")
@click.option("--only", type=click.Choice(list(PARTS)), multiple=True, help="May be repeated.")
@click.option("--write", is_flag=True, help="Put the figures into docs/performance.md.")
@click.option("--baseline", metavar="PYTHON", help="Of another release, to compare `tail` with.")
def main(quick: bool, only: tuple[str, ...], write: bool, baseline: str | None) -> None:
    if quick and write:
        raise click.UsageError("the docs hold the figures of a full run: leave out --quick")
    print(_LEGEND, page.HEADER, sep="\n", flush=True)
    wrong = []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rankwatch-benchmark-"))
        bench = Bench(Path(folder), QUICK if quick else Sizes(), stack, baseline)
        for name in only or PARTS:
            figures = []
            try:
                for figure in PARTS[name](bench):
                    figures.append(figure)
                    print(page.row(figure), flush=True)
            except (WrongResult, pytest.fail.Exception) as error:
                wrong.append(f"{name}: {error}")
                continue
            if write:
                page.write(name, figures)
    if wrong:
        raise click.ClickException("; ".join(wrong))


if __name__ == "__main__":
    main()
