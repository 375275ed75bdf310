"""Random faults against a real pipeline: `python -m benchmarks.soak [--faults N] [--seed N]`.

It has three brokers, a Redis with a replica and a Sentinel, and default thresholds. Faults that
break different parts overlap. Through each round one job streams and another hangs, and one more
streams through all rounds. The baseline is `analyze` on the same files.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from lab.chaos.cluster_faults import CLUSTER_FAULTS
from lab.chaos.faults import SURVIVABLE, kafka_down
from lab.chaos.rig import Audit, Rig
from lab.chaos.services import Replicated

DEADLINE_S = 60
LONG_OUTAGE_S = 60
_LONG_OUTAGE = f"Kafka down for {LONG_OUTAGE_S} s"
_DRAWN = SURVIVABLE | CLUSTER_FAULTS
_FAULTS = _DRAWN | {_LONG_OUTAGE: (partial(kafka_down, seconds=LONG_OUTAGE_S), {"kafka"})}
_AT_ONCE = (4, 9)
_SPREAD_S = 4


def plan(count: int, chance: random.Random) -> list[list[str]]:
    """Rounds of faults. One round has the long outage, and every fault leads a round in turn."""
    rounds: list[list[str]] = []
    leaders = [_LONG_OUTAGE]
    while count > 0:
        leaders = leaders or chance.sample(list(_DRAWN), len(_DRAWN))
        names: list[str] = []
        taken: set[str] = set()
        size = min(count, chance.randint(*_AT_ONCE))
        for name in [leaders.pop(), *chance.sample(list(_DRAWN), len(_DRAWN))]:
            parts = _FAULTS[name][1]
            if not parts & taken and len(names) < size:
                names.append(name)
                taken |= parts
        rounds.append(names)
        count -= len(names)
    chance.shuffle(rounds)
    return rounds


def soak(folder: Path, rounds: list[list[str]], chance: random.Random) -> tuple[Audit, Rig]:
    """The final audit, and the stopped rig with its totals."""
    with Rig(folder, Replicated) as rig:
        rig.start_services()
        audit = Audit()
        for number, names in enumerate(rounds, 1):
            print(f"{time.strftime('%X')} {number}/{len(rounds)}: {', '.join(names)}", flush=True)
            delays_s = [chance.uniform(0, _SPREAD_S) for _ in names]
            trial = rig.run(*(_FAULTS[name][0] for name in names), delays_s=delays_s)
            rig.finish([trial.doomed])
            if (delay_s := rig.delay_s(trial)) is not None:
                print(f"  {trial.doomed.name} was announced after {delay_s:.0f} s", flush=True)
            if audit != (audit := rig.audit()):
                print(f"  {audit}", flush=True)
        rig.finish([rig.steady])
        return rig.audit(), rig


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for logs and traces")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    rounds = plan(options.faults, chance)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="rankwatch-soak-") as folder:
        audit, rig = soak(options.keep or Path(folder), rounds, chance)

    print(f"\n{options.faults} faults, seed {options.seed}, {time.monotonic() - began:.0f} s")
    for name, count in sorted(Counter(name for names in rounds for name in names).items()):
        print(f"{count:5}  {name}")
    print(f"spans lost: {audit.spans_lost} of {rig.spans_compared:,}")
    print(f"spans counted twice: {audit.spans_repeated}")
    print(f"false alarms: {len(audit.false_alarms)}")
    print(f"no_signal warnings, which are no false alarms: {len(rig.no_signal_warnings)}")
    print(f"hangs missed: {len(audit.hangs_missed)} of {len(rounds)}")
    print(f"hangs first put down to the culprit's whole host: {len(rig.whole_hosts)}")
    print(f"hangs announced twice: {len(audit.hangs_repeated)}")
    print(f"unplanned exits: {len(audit.unplanned_exits)}")
    delays_s = [delay_s for trial in rig.trials if (delay_s := rig.delay_s(trial)) is not None]
    late = sum(delay_s > DEADLINE_S for delay_s in delays_s)
    if delays_s:
        median_s, worst_s = statistics.median(delays_s), max(delays_s)
        print(f"from repair to Slack: {median_s:.0f} s at the median, {worst_s:.0f} s at worst")
    print(f"hangs announced after more than {DEADLINE_S} s: {late}")
    return int(audit != Audit() or late > 0)


if __name__ == "__main__":
    sys.exit(main())
