"""Checks a trace folder: that it holds recent files of known formats, and has room."""

import asyncio
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rankwatch.cli.checks.finding import PATIENCE_S, Finding, failure, in_thread
from rankwatch.errors import InputError
from rankwatch.producers.formats.decoder import Decoder
from rankwatch.producers.replay.files import find_files
from rankwatch.settings import Settings
from rankwatch.units import SECOND, counted, duration

SAMPLED_FILES = 64
LOW_SPACE_BYTES = 1 << 30

_PIECE_BYTES = 64 << 10
_SAMPLED_BYTES = 4 << 20
_WRITERS = "run the job under `rankwatch run --dir`, or see docs/sources.md"


async def look(path: Path, settings: Settings) -> list[Finding]:
    try:
        return await in_thread(lambda: list(_inspect(path, settings)))
    except asyncio.TimeoutError:
        remedy = "check its mount, or give a narrower path"
        return [failure("traces", InputError(f"{path} was not read in {PATIENCE_S} s: {remedy}"))]
    except OSError as error:
        remedy = "check the path, its mount, and this user's rights"
        return [failure("traces", InputError(f"cannot read {path} ({error.strerror}): {remedy}"))]


def _inspect(path: Path, settings: Settings) -> Iterator[Finding]:
    if stat.S_ISDIR(path.stat().st_mode):
        os.scandir(path).close()
    unreadable: dict[Path, str] = {}
    changed: dict[Path, float] = {}
    for file, size in find_files([path], unreadable.__setitem__).items():
        with suppress(FileNotFoundError):  # Rotated away meanwhile.
            if size:
                changed[file] = file.stat().st_mtime
    newest = sorted(changed, key=changed.__getitem__, reverse=True)[:SAMPLED_FILES]
    traces: dict[Path, Decoder] = {}
    others: list[str] = []
    for file in newest:
        try:
            decoder = _sample(file)
        except OSError as error:
            unreadable[file] = error.strerror or "unreadable"
            continue
        if decoder.format and not decoder.rejected:
            traces[file] = decoder
        else:
            others.append(f"{file} is {decoder.rejected or 'not in a known trace format'}")
    yield _contents(path, len(changed), traces, others, bool(unreadable))
    if unreadable:
        file, reason = next(iter(unreadable.items()))
        detail = f"{counted(len(unreadable), 'path')} cannot be read, such as {file} ({reason})"
        yield Finding("traces.access", "warning", detail, "let this user read the job's files")
    if problems := [problem for decoder in traces.values() for problem in decoder.problems]:
        fix = "check that no two processes write one file; `rankwatch analyze` counts them all"
        yield Finding("traces.lines", "warning", f"lines are skipped, such as {problems[0]}", fix)
    if traces:
        yield _freshness(path, max(changed[file] for file in traces), settings)
    yield _space(path)


def _sample(file: Path) -> Decoder:
    """Reads until the format is known. The last line of a growing file is no damage."""
    decoder = Decoder(file)
    with file.open("rb") as stream:
        while not (decoder.format or decoder.rejected) and stream.tell() < _SAMPLED_BYTES:
            if not (piece := stream.read(_PIECE_BYTES)):
                decoder.finish()
                break
            decoder.feed(piece, time.time_ns())
    return decoder


def _contents(
    path: Path, files: int, traces: dict[Path, Decoder], others: list[str], denied: bool
) -> Finding:
    if not files and not denied:
        return Finding("traces", "warning", f"{path} holds no trace yet", _WRITERS)
    if not traces:
        example = f"; {others[0]}" if others else ""
        detail = f"found no readable trace in {path}{example}"
        return Finding("traces", "failed", detail, _WRITERS, InputError.exit_code)
    formats = Counter(decoder.format for decoder in traces.values())
    kinds = [f"{count} {name}" for name, count in formats.most_common()]
    if others:
        kinds.append(f"{len(others)} of no known format")
    among = f", of the newest {SAMPLED_FILES}" if files > SAMPLED_FILES else ""
    detail = f"{path} holds {counted(files, 'file')}{among}: {', '.join(kinds)}"
    return Finding("traces", "ok", detail)


def _freshness(path: Path, changed_s: float, settings: Settings) -> Finding:
    age_s = max(0.0, time.time() - changed_s)
    detail = f"the newest trace in {path} was written {duration(age_s * SECOND)} ago"
    if age_s > settings.history_s:
        fix = "if a job is running, check that it traces, and to this folder"
        return Finding("traces.freshness", "warning", detail, fix)
    return Finding("traces.freshness", "ok", detail)


def _space(path: Path) -> Finding:
    free = shutil.disk_usage(path).free
    detail = f"{free / (1 << 30):,.1f} GiB is free at {path}"
    if free < LOW_SPACE_BYTES:
        return Finding("traces.space", "warning", detail, "make room: tracing stops on a full disk")
    return Finding("traces.space", "ok", detail)
