"""`rankwatch run`: runs a PyTorch job with the capture switched on."""

import contextlib
import logging
import os
import signal
import uuid
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import click

from rankwatch.cli.supervise import no_ranks, processes
from rankwatch.cli.supervise.supervisor import supervise
from rankwatch.cli.supervise.traces import Run, folder_time
from rankwatch.errors import RankwatchError
from rankwatch.producers.capture import install

log = logging.getLogger(__name__)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--dir",
    "folder",
    metavar="DIR",
    envvar="RANKWATCH_TRACE_DIR",
    default="rankwatch-traces",
    help="Where the traces go [RANKWATCH_TRACE_DIR, else rankwatch-traces].",
)
@click.option("--watch", is_flag=True, help="Also judge the job, print verdicts and send alerts.")
@click.option(
    "--on-hang",
    type=click.Choice(["alert", "stop"]),
    help="With --watch, `stop` saves the evidence, ends a hung job and exits with 75 "
    "[RANKWATCH_ON_HANG, else alert].",
)
@click.option("--job", metavar="NAME", help="The job's name [RANKWATCH_JOB].")
@click.option(
    "--install",
    "target",
    metavar="DIR",
    help="Only copy the capture into DIR, and print the entry for PYTHONPATH.",
)
def command(
    words: tuple[str, ...],
    folder: str,
    watch: bool,
    on_hang: str | None,
    job: str | None,
    target: str | None,
) -> None:
    """Run an unmodified PyTorch job so that each rank writes a trace.

    For example: rankwatch run --watch -- torchrun --nproc-per-node 8 train.py
    """
    if bool(words) == (target is not None):
        raise RankwatchError(
            "give either a command, as in `run -- torchrun train.py`, or --install"
        )
    if on_hang and not watch:
        raise RankwatchError("--on-hang needs a watcher to find the hang: add --watch")
    if target is not None:
        try:
            click.echo(_install(Path(target)))
        except OSError as error:
            raise RankwatchError(f"{_why(error, target)}: choose another folder") from None
        return
    env = dict(os.environ)
    try:
        entry = _install(Path(folder, ".capture"))
        started = folder_time(Path(folder))
    except OSError as error:
        log.warning("tracing is off, and the job runs without it: %s", _why(error, folder))
        _become(words, env)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (entry, env.get("PYTHONPATH"))))
    env["RANKWATCH_TRACE_DIR"] = os.path.abspath(folder)
    env["RANKWATCH_DEFAULT_JOB"] = default_job(words)
    env[processes.TOKEN] = uuid.uuid4().hex
    if job:
        env["RANKWATCH_JOB"] = job
    run = Run(Path(env["RANKWATCH_TRACE_DIR"]), env, started, on_hang)
    if watch:
        supervise(run, lambda: _become(words, env))
    call_off = no_ranks.explain_aside(run)
    try:
        _become(words, env)
    finally:
        with contextlib.suppress(OSError):
            os.write(call_off, b".")


def default_job(words: Sequence[str]) -> str:
    """The script's or module's name, which unlike the launcher's flags is equal on all nodes."""
    scripts = [Path(word).stem for word in words if word.endswith(".py")]
    modules = [
        name
        for flag, name in pairwise(words)
        if flag in ("-m", "--module") and not name.startswith(("torch.", "-"))
    ]
    return next(iter(scripts + modules), Path(words[0]).stem)


def _install(folder: Path) -> str:
    entry = os.path.abspath(folder)
    if os.pathsep in entry:
        raise OSError(f"PYTHONPATH cannot hold a path with {os.pathsep!r}")
    install(folder)
    return entry


def _why(error: OSError, folder: str) -> str:
    return f"cannot put the capture into {folder}: {error.strerror or error}"


def _become(words: Sequence[str], env: dict[str, str]) -> NoReturn:
    """The command replaces this process, so its signals and exit code need no passing on."""
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], list(words), env)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise RankwatchError(f"cannot run {words[0]!r}: {reason}; check the command") from None
