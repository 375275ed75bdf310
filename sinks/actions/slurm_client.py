"""Slurm's commands. Nothing here uses a shell, and every name is checked before it is passed."""

import asyncio
import contextlib
import os
import re
from typing import NamedTuple

from rankwatch.errors import ServiceError
from rankwatch.security import RefusedError
from rankwatch.text import printable

_TIMEOUT_S = 20
_NODE = re.compile(r"(?!(?i:all)\Z)[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
"""One node: no list, no range, no option, and not Slurm's word for all of them."""
_JOB = re.compile(r"[0-9]{1,10}([_+][0-9]{1,10})?")
_FINAL = re.compile(r"Invalid|denied|disabled|Only batch jobs")
_FILTERS = ("SQUEUE_", "SINFO_", "SCONTROL_")
"""Variables by which a user changes what the commands show."""


class Job(NamedTuple):
    id: str
    """With its index if it is part of an array, whose plain id would mean all of its tasks."""
    name: str
    state: str
    started_s: int | None
    nodes: list[str]


class Node(NamedTuple):
    name: str
    host: str
    state: str
    reason: str
    """Empty unless it is out of service."""


def is_node_name(name: str) -> bool:
    return bool(_NODE.fullmatch(name))


async def job(number: str) -> Job | None:
    """None if Slurm knows no such job. `number` is its `SLURM_JOB_ID`, or its `Job.id`."""
    query = ["squeue", "--noheader", "--all", "--states=all"]
    try:
        rows = await _run(*query, f"--jobs={_checked(number, _JOB)}", "--format=%A|%i|%T|%S|%N")
    except ServiceError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    for row in (line.split("|") for line in rows.splitlines()):
        if len(row) == 5 and number in row[:2] and _JOB.fullmatch(row[1]):
            _, spelled, state, started, nodes = row
            # Its owner chose the name, so it is kept out of the rows above.
            name = await _run(*query, f"--jobs={spelled}", "--format=%j")
            names = await _run("scontrol", "show", "hostnames", nodes) if nodes else ""
            started_s = int(started) if started.isdecimal() else None
            return Job(spelled, name, state, started_s, names.split())
    return None


async def nodes() -> dict[str, Node]:
    rows = await _run("sinfo", "--noheader", "--all", "--Node", "--format=%N|%n|%T|%E")
    found = (Node(*row) for line in rows.splitlines() if len(row := line.split("|", 3)) == 4)
    return {n.name: n._replace(reason="") if n.reason == "none" else n for n in found}


async def drain(node: str, reason: str) -> None:
    reason = re.sub(r"[^A-Za-z0-9 .,:_-]", "_", reason)[:200]
    await _update(node, "State=DRAIN", f"Reason={reason}")


async def resume(node: Node) -> None:
    # RESUME would also bring up a node that Slurm has since found to be down.
    await _update(node.name, "State=UNDRAIN" if "*" in node.state else "State=RESUME")


async def requeue(job_id: str) -> None:
    await _run("scontrol", "requeue", _checked(job_id, _JOB))


async def _update(node: str, *changes: str) -> None:
    await _run("scontrol", "update", f"NodeName={_checked(node, _NODE)}", *changes)


def _checked(name: str, form: re.Pattern[str]) -> str:
    if not form.fullmatch(name):
        raise RefusedError(f"{printable(name[:80])!r} is not the name of one Slurm node or job")
    return name


async def _run(*words: str) -> str:
    env = {key: value for key, value in os.environ.items() if not key.startswith(_FILTERS)}
    try:
        process = await asyncio.create_subprocess_exec(
            *words,
            env={**env, "SLURM_TIME_FORMAT": "%s"},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
    except OSError as error:
        raise RefusedError(f"cannot run Slurm's {words[0]}: {error.strerror}") from None
    try:
        out, err = await asyncio.wait_for(process.communicate(), _TIMEOUT_S)
    except asyncio.TimeoutError:
        raise ServiceError(f"Slurm's {words[0]} has not answered in {_TIMEOUT_S} s") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
    if process.returncode:
        why = " ".join((err or out).decode(errors="replace").split())[:200]
        failure = RefusedError if _FINAL.search(why) else ServiceError
        raise failure(f"Slurm's {words[0]} failed: {printable(why)}")
    return out.decode(errors="replace").removesuffix("\n")
