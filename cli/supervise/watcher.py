"""The watcher: waits for a rank, then judges the job, or stands by while another watcher does."""

import contextlib
import importlib
import logging
import os
import resource
import shutil
import socket
import threading
import time
from pathlib import Path

from rankwatch.cli.supervise.channel import Channel
from rankwatch.cli.supervise.election import Election
from rankwatch.cli.supervise.no_ranks import await_rank
from rankwatch.cli.supervise.orders import Orders
from rankwatch.cli.supervise.processes import is_first_task, say
from rankwatch.cli.supervise.traces import Launch, OwnTraces, Run
from rankwatch.errors import RankwatchError
from rankwatch.settings import Settings

OFF = "watching is off, and the job runs without it"
_STANDBY_S = 1.0
_MARGIN_S = 8.0
_LONGEST_IMPORT_S = 300


def watch(run: Run, pid: int, channel: Channel, scratch: Path) -> int:
    """Watches the command `pid`. The result is 0 unless a failure is still to be reported."""
    traces = OwnTraces(run, pid)
    election = orders = None
    obeys = False
    try:
        settings = _settings(run)
        if settings and settings.on_hang == "stop":
            orders = Orders(run, traces.launches, channel)
            if obeys := not (settings.act_dry_run or settings.shadow):
                orders.follow()
        if settings and await_rank(run, traces, channel.has_ended):
            candidate = Election(run, traces.launches[0])
            with contextlib.ExitStack() as standing_by:
                if not (elected := candidate.stand()):
                    _relay_facts(run, traces.launches[0], settings, standing_by)
                    elected = _stand_by(candidate, channel, settings)
            if elected:
                election = candidate
                _prepare_to_judge()
                _load_pipeline(election, channel)
                from rankwatch.cli.supervise.judging import Judging

                Judging(run, settings, traces, election, channel, scratch, orders).run()
    except Exception as error:
        say(f"{OFF}: {error if isinstance(error, RankwatchError) else repr(error)}")
        if election:
            election.close()  # The others have the same settings, and would each fail in turn.
    finally:
        if orders and obeys:  # The command may have ended since its peers were stopped.
            orders.look()
        shutil.rmtree(scratch, ignore_errors=True)
    return 0


def _settings(run: Run) -> Settings | None:
    from rankwatch.cli import config

    try:
        settings = config.load(job=run.env.get("RANKWATCH_JOB") or None, on_hang=run.on_hang)
    except RankwatchError:
        if is_first_task():
            raise
        return None
    if settings.log_level.lower() == "info":  # The job's log is for verdicts and actions.
        logging.getLogger("rankwatch").setLevel(logging.WARNING)
        logging.getLogger("rankwatch.sinks.actions.notices").setLevel(logging.INFO)
    return settings


def _relay_facts(run: Run, launch: Launch, settings: Settings, stack: contextlib.ExitStack) -> None:
    if settings.kernel_log or settings.ports or settings.scrape_urls:
        from rankwatch.cli.supervise.relay import Sender

        stack.callback(Sender(run, launch, settings).close)


def _stand_by(election: Election, channel: Channel, settings: Settings) -> bool:
    """True once this watcher is the judge, and False if it will not be needed."""
    while not election.stand():
        if election.is_over or channel.succeeded:
            return False
        # A failed task stays for the verdict, since its exit may make Slurm kill the judge.
        ended_at = channel.ended_at
        if ended_at and time.monotonic() - ended_at > settings.crash_hold_s + _MARGIN_S:
            return False
        channel.has_ended(_STANDBY_S / 4 if ended_at else _STANDBY_S)
    return True


def _load_pipeline(election: Election, channel: Channel) -> None:
    """Only the judge imports it. That is slow on a busy node, so signs of life go on."""

    def load() -> None:
        with contextlib.suppress(Exception):  # The caller's own import will report it.
            importlib.import_module("rankwatch.cli.supervise.judging")

    loader = threading.Thread(target=load, daemon=True)
    loader.start()
    for _ in range(_LONGEST_IMPORT_S):
        loader.join(1)
        if not loader.is_alive():
            return
        election.renew()
        channel.has_ended()


def _prepare_to_judge() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Every trace is held open.
    # Traces name hosts. Where Slurm's nodes are not named as their hosts, several may share one
    # host name, and the judge's node must not be put on the ranks of the others.
    several = os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
    if several and os.environ.get("SLURMD_NODENAME") != socket.gethostname().partition(".")[0]:
        os.environ.pop("SLURMD_NODENAME", None)
