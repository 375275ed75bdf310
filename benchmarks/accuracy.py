"""How often the detectors name exactly the right ranks, on simulated faults.

Run from the repository root: `python -m benchmarks.accuracy`. The faults take turns, each in a
random job of 8 to 512 ranks, judged by the default rules. The simulator derives each wait from the
job's dependencies, and its labels come from what it injected. A straggler counts only if it makes
the job's steps at least 6% longer. To save time, the detectors are asked once a second or twice a
step, whichever is rarer, and ever more rarely once the job stands still; delays are that coarse.
"""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

import click

from lab.sim import FAULTS, Grade, describe, draw_case, grade, judge
from lab.sim.run import EPOCH_NS
from rankwatch.ranks import format_ranks

NO_FAULT = "no fault"
_COUNTED_IN_STEPS = ("straggler", "slowdown", "imbalance")


@dataclass(frozen=True)
class Result:
    fault: str
    kind: str
    world: int
    grade: Grade
    problem: str | None


def fault_of(index: int) -> str:
    return list(FAULTS)[index % len(FAULTS)]


def run_case(seed: int, index: int, verbose: bool = False) -> Result:
    fault = fault_of(index)
    run = draw_case(fault, f"{seed}/{index}")
    verdict = judge(run)
    marks = grade(run, verdict)
    kind = run.truth.kinds[0] if run.truth.kinds else NO_FAULT
    problem = None
    if not marks.found or marks.innocent or marks.extra:
        got = " ".join(describe(i.kind, i.culprits) for i in verdict.status.incidents)
        problem = (
            f"--seed {seed} --case {index}: {fault}, want {describe(kind, run.truth.culprits)}, "
            f"got {got or 'nothing'}"
        )
        if marks.innocent:
            problem += f", wrongly named {format_ranks(marks.innocent, most=4)}"
        problem += f"; {run.spec}"
    if verbose:
        explain(run, verdict, marks)
    return Result(fault, kind, run.spec.world, marks, problem)


def explain(run, verdict, marks: Grade) -> None:
    print(run.spec, run.truth, marks, sep="\n")
    print(f"onset at {(run.truth.onset_ns - EPOCH_NS) / 1e9:.1f} s, end at {run.end:.1f} s")
    for now_ns, kind, culprits, severity in verdict.history:
        print(f"{(now_ns - EPOCH_NS) / 1e9:9.1f} s  {severity} {describe(kind, culprits)}")
    print(f"{verdict.status.state}: {verdict.status.summary}")
    for incident in verdict.status.incidents:
        print(f"{incident.kind} ({incident.cause}, {incident.outcome}): {incident.summary}")
        for line in incident.evidence:
            print(f"    {line}")


def delays(results: list[Result]) -> str:
    in_steps = results[0].kind in _COUNTED_IN_STEPS
    values = [r.grade.delay_steps if in_steps else r.grade.delay_s for r in results]
    values = sorted(value for value in values if value is not None)
    if not values:
        return ""
    p90 = values[min(len(values) * 9 // 10, len(values) - 1)]
    return f"{statistics.median(values):9.1f}{p90:9.1f} {'steps' if in_steps else 's'}"


def print_table(results: list[Result], by: str) -> None:
    rows = defaultdict(list)
    for result in results:
        rows[getattr(result, by)].append(result)
    print(f"\n{by:<24}cases  recall  wrong names  extra   median      p90")
    for name, row in rows.items():
        recall = sum(r.grade.found for r in row) / len(row)
        wrong = sum(len(r.grade.innocent) for r in row)
        extra = sum(r.grade.extra for r in row)
        print(f"{name:<24}{len(row):5}{recall:8.1%}{wrong:13}{extra:7}{delays(row)}")


def print_targets(results: list[Result]) -> None:
    def show(label: str, value: str, target: str, met: bool) -> None:
        print(f"{label:<46}{value:>8} (target: {target}, {'met' if met else 'missed'})")

    print()
    if faults := [r for r in results if r.kind != NO_FAULT]:
        recall = sum(r.grade.found for r in faults) / len(faults)
        label = f"exactly the right culprits, of {len(faults)} faults"
        show(label, f"{recall:.1%}", "at least 98%", recall >= 0.98)
    if hangs := [r for r in results if r.kind == "hang"]:
        innocent = sum(len(r.grade.innocent) for r in hangs)
        show(f"innocent ranks named in {len(hangs)} hangs", str(innocent), "0", not innocent)
    if slow := [r.grade for r in results if r.fault == "straggler"]:
        steps = statistics.median(g.delay_steps if g.found else float("inf") for g in slow)
        show("median steps to name a 30% straggler", f"{steps:g}", "at most 15", steps <= 15)


@click.command(help=__doc__)
@click.option("--faults", type=click.IntRange(min=1), default=540, show_default=True)
@click.option("--only", type=click.Choice(list(FAULTS)), multiple=True, help="Skip other faults.")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--case", type=click.IntRange(min=0), help="Show this one case in full.")
def main(faults: int, only: tuple[str, ...], seed: int, case: int | None) -> None:
    if case is not None:
        run_case(seed, case, verbose=True)
        return
    began = time.process_time()
    results = [run_case(seed, i) for i in range(faults) if not only or fault_of(i) in only]
    if not results:
        raise click.UsageError("no case has that fault: raise --faults")
    worlds = [result.world for result in results]
    print(
        f"{len(results)} cases on {min(worlds)} to {max(worlds)} ranks, "
        f"in {time.process_time() - began:.0f} CPU s"
    )
    print_table(results, "fault")
    print_table(results, "kind")
    print_targets(results)
    for result in results:
        if result.problem:
            print(result.problem)


if __name__ == "__main__":
    main()
