"""`rankwatch tail` into real Kafka, and rsyslog's imfile and omkafka on the same lines.

Each program starts on an empty folder. Once it is idle the files are linked into that folder, so
start-up is not counted. Bytes on the wire are those of the record batches, as the broker stores
them.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from kafka import KafkaConsumer, TopicPartition

from benchmarks.floor import floor_beside
from benchmarks.harness import Backlog, Bench, Figure, Lap, cpu_s, growth, peak_mb, proc_number
from lab.cluster import Cluster
from lab.processes import ChildProcess, wait_until
from rankwatch.producers.kafka.client import ensure_topics
from scripts.localservices import free_port

_RESIDENT_MB = 60
_PATIENCE_S = 600
_SETTLE_S = 0.5
_RSYSLOG = """\
global(workDirectory="{work}")
module(load="imfile")
module(load="omkafka")
template(name="line" type="string" string="%msg%")
input(type="imfile" file="{traces}/*.jsonl" tag="trace")
action(type="omkafka" broker="{kafka}" topic="{topic}" template="line" partitions.auto="on"
       confParam=["compression.codec={codec}", "queue.buffering.max.messages=10000000"]
       action.resumeRetryCount="-1")
"""


def ship(
    cluster: Cluster, backlog: Backlog, python: str = sys.executable
) -> tuple[ChildProcess, Lap]:
    """Start a tailer, and return once it has sent the backlog. It goes on running."""
    traces = cluster.cwd / "traces"
    traces.mkdir()
    ensure_topics(cluster.settings)
    state = "--state-dir", cluster.cwd / "state"
    tail = cluster.start("tail", traces, *state, program=(python, "-m", "rankwatch"))
    wait_until(lambda: "following" in tail.err, _PATIENCE_S, "the tailer to start")
    before_s = _once_idle(tail)
    enough = proc_number(tail.pid, "io", "rchar:") + backlog.size
    with floor_beside(tail.pid, backlog.folder) as floor:
        _link(backlog, traces)
        wait_until(
            lambda: proc_number(tail.pid, "io", "rchar:") >= enough, _PATIENCE_S, "the tailer"
        )
    took_s = _once_idle(tail) - before_s
    return tail, Lap(took_s, floor.line_s * backlog.lines, peak_mb(tail.pid))


def measure(bench: Bench) -> Iterator[Figure]:
    wire: dict[Backlog, Figure] = {}

    def run(backlog: Backlog) -> Lap:
        with bench.cluster() as cluster:
            _, lap = ship(cluster, backlog)
            wire[backlog] = _wire("`tail`, dense", bench, cluster, backlog)._replace(at_most=4)
        return lap

    long = bench.laps(run, bench.backlog)
    yield bench.backlog.ratio("`tail`, dense", long, 2)
    yield from _against_the_baseline(bench, long)
    yield wire[bench.backlog]
    yield Figure("`tail`: resident", max(lap.peak_mb for lap in long), "MB", _RESIDENT_MB)
    yield growth("`tail`", bench.laps(run, bench.tenth), long)
    yield from _idle_and_without_kafka(bench)
    yield from _rsyslog(bench)


def _against_the_baseline(bench: Bench, laps: list[Lap]) -> Iterator[Figure]:
    label = "`tail`, dense: against the baseline"
    if bench.baseline is None:
        yield Figure(label, None, "", None, "not run: give `--baseline`")
        return

    def run(backlog: Backlog) -> Lap:
        with bench.cluster() as cluster:
            return ship(cluster, backlog, bench.baseline)[1]

    ours, theirs = (
        median(lap.ratio for lap in each) for each in (laps, bench.laps(run, bench.backlog))
    )
    yield Figure(label, ours / theirs, "x", 1.33, f"{ours:.2f} over {theirs:.2f} x floor")


def _idle_and_without_kafka(bench: Bench) -> Iterator[Figure]:
    """Two tailers at once, since both mostly sleep."""
    seconds = bench.sizes.watch_s
    with bench.cluster() as up, bench.cluster(kafka=f"127.0.0.1:{free_port()}") as down:
        ensure_topics(up.settings)
        (stranded,) = down.start_tails([bench.backlog.folder])
        (idle,) = up.start_tails([_unfinished(bench.tenth, bench.folder / "unfinished")])
        wait_until(lambda: "following" in idle.err, _PATIENCE_S, "the tailer to start")
        _once_idle(stranded)
        _once_idle(idle)
        before_s = cpu_s(idle.pid)
        time.sleep(seconds)
        share = 100 * (cpu_s(idle.pid) - before_s) / seconds
        yield Figure("`tail`: 8 idle files", share, "% of a core", 1, f"over {seconds} s")
        label = "`tail`: resident while Kafka is down"
        yield Figure(label, peak_mb(stranded.pid), "MB", _RESIDENT_MB, "with the backlog unsent")


def _unfinished(backlog: Backlog, folder: Path) -> Path:
    """The start of each file: a tailer goes on speaking for a process that has not exited."""
    folder.mkdir()
    for path in backlog.folder.iterdir():
        (folder / path.name).write_bytes(b"".join(path.read_bytes().splitlines(True)[:1000]))
    return folder


def _rsyslog(bench: Bench) -> Iterator[Figure]:
    program = shutil.which("rsyslogd", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program or not any(Path("/usr/lib").glob("*/rsyslog/omkafka.so")):
        yield Figure("rsyslog", None, "", None, "not run: install Debian's rsyslog-kafka")
        return
    backlog = bench.tenth
    for codec, name in (("none", "rsyslog"), ("zstd", "rsyslog with zstd")):
        with bench.cluster() as cluster:
            lap = _ship_with_rsyslog(program, codec, cluster, backlog)
            yield backlog.ratio(name, [lap], None)
            yield _wire(name, bench, cluster, backlog)
            yield Figure(f"{name}: resident", lap.peak_mb, "MB")


def _ship_with_rsyslog(program: str, codec: str, cluster: Cluster, backlog: Backlog) -> Lap:
    settings, work = cluster.settings, cluster.cwd
    topic, traces, config = settings.events_topic, work / "traces", work / "rsyslog.conf"
    traces.mkdir()
    ensure_topics(settings)
    config.write_text(
        _RSYSLOG.format(work=work, traces=traces, kafka=settings.kafka, topic=topic, codec=codec)
    )
    partitions = [TopicPartition(topic, number) for number in range(settings.partitions)]
    consumer = KafkaConsumer(bootstrap_servers=settings.kafka)
    rsyslog = ChildProcess([program, "-n", "-f", config, "-i", work / "pid"], work / "rsyslog")
    try:
        before_s = _once_idle(rsyslog)
        with floor_beside(rsyslog.pid, backlog.folder) as floor:
            _link(backlog, traces)
            wait_until(
                lambda: sum(consumer.end_offsets(partitions).values()) >= backlog.lines,
                _PATIENCE_S,
                "rsyslog to send every line",
            )
        took_s = cpu_s(rsyslog.pid) - before_s
        return Lap(took_s, floor.line_s * backlog.lines, peak_mb(rsyslog.pid))
    finally:
        rsyslog.reap()
        consumer.close()


def _wire(name: str, bench: Bench, cluster: Cluster, backlog: Backlog) -> Figure:
    logs = bench.kafka.folder.glob(f"data/{cluster.settings.events_topic}-*/*.log")
    sent = sum(log.stat().st_size for log in logs)
    detail = f"a line has {backlog.size / backlog.lines:.0f} bytes in the file"
    return Figure(f"{name}: on the wire", sent / backlog.lines, "bytes a line", None, detail)


def _link(backlog: Backlog, folder: Path) -> None:
    for path in backlog.folder.iterdir():
        os.link(path, folder / path.name)


def _once_idle(process: ChildProcess) -> float:
    """Waits until it has all but stopped working, and returns its CPU time."""
    readings = [cpu_s(process.pid)]

    def is_idle() -> bool:
        time.sleep(_SETTLE_S)
        readings.append(cpu_s(process.pid))
        return readings[-1] - readings[-2] < 0.05 * _SETTLE_S

    wait_until(is_idle, _PATIENCE_S, f"{process.args!r} to become idle")
    return readings[-1]
