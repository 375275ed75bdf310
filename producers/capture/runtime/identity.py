"""Which job and rank this process is, and where its trace goes."""

from __future__ import annotations

import hashlib
import os
import re
import socket
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlparse

from .cuda import Runtime
from .trace import clean

_DEFAULT_MAX_MB = 64.0
_LEAST_MAX_MB = 0.01
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def job_name(env: Mapping[str, str]) -> str | None:
    slurm = "-".join(filter(None, (env.get("SLURM_JOB_NAME"), env.get("SLURM_JOB_ID"))))
    script, run_id = env.get("RANKWATCH_DEFAULT_JOB"), env.get("TORCHELASTIC_RUN_ID", "none")
    if script and _UUID.fullmatch(run_id):
        run_id = f"{script}-{run_id[:8]}"  # torchrun made it up, and it would tell nobody anything.
    name = (
        env.get("RANKWATCH_JOB")
        or (env.get("SLURM_JOB_ID") and slurm)
        or (run_id != "none" and run_id)
        or script
    )
    return clean(name) if name else None


def place(arguments: Mapping[str, Any], env: Mapping[str, str]) -> tuple[int, int] | None:
    """Rank and world size as `init_process_group` is about to find them, where they are given."""
    query = dict(parse_qsl(urlparse(arguments.get("init_method") or "").query))
    rank, world = (
        _count(arguments.get(key), query.get(key), env.get(key.upper()))
        for key in ("rank", "world_size")
    )
    return None if rank is None or world is None or rank >= world else (rank, world)


def likely_index(torch: Any, device_id: Any, env: Mapping[str, str]) -> int | None:
    """The GPU that this rank is going to use. Most programs select it only after initialising."""
    selected = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    only = 0 if torch.cuda.device_count() == 1 else None
    given = getattr(device_id, "index", device_id)
    return _count(given, selected or only, env.get("LOCAL_RANK"), env.get("SLURM_LOCALID"))


def gpu(index: int | None, env: Mapping[str, str]) -> int | str | None:
    """The GPU with this index in the process, as its container knows it."""
    visible = env.get("CUDA_VISIBLE_DEVICES") or env.get("HIP_VISIBLE_DEVICES")
    if not visible:
        return index
    names = visible.split(",")
    index = 0 if len(names) == 1 else index
    return clean(names[index].strip()) if index is not None and index < len(names) else None


def gpu_fields(runtime: Runtime, index: int, env: Mapping[str, str]) -> dict[str, Any]:
    """What `meta` says of a GPU."""
    device = gpu(index, env)
    names = runtime.identify(index, is_mig=str(device).startswith("MIG-"))
    return {"device": device, "gpu_uuid": None, "pci": None, **names}


def launch(env: Mapping[str, str], world: int, host: str, init_method: str | None) -> str | None:
    """A digest of what is equal on all ranks that were started together, and tends to differ else.

    The master's address is left out, since its own node may know it as `localhost`.
    """
    address, port, file = env.get("MASTER_ADDR"), env.get("MASTER_PORT"), None
    url = urlparse(init_method or "")
    if url.scheme == "tcp":
        address, port = url.hostname, url.netloc.rpartition(":")[2]
    elif url.scheme == "file":
        address, port, file = None, None, url.path
    local = _count(env.get("LOCAL_WORLD_SIZE"), env.get("OMPI_COMM_WORLD_LOCAL_SIZE"))
    # Ranks that number themselves and meet on loopback, as with `mp.spawn`, are on one host.
    spawned_here = local is None and "RANK" not in env and _LOOPBACK.fullmatch(address or "")
    one_host = world in (1, local) or spawned_here
    # Some scripts start each node with an `srun` of its own, and so in a step of its own.
    nodes = _count(env.get("SLURM_STEP_NUM_NODES"))
    one_step = (
        one_host
        or _count(env.get("SLURM_STEP_NUM_TASKS")) == world
        or (nodes is not None and nodes == _count(env.get("GROUP_WORLD_SIZE")))
    )
    parts = [port, file, env.get("TORCHELASTIC_RUN_ID"), host if one_host else None]
    if one_step:
        parts += [env.get("SLURM_JOB_ID"), env.get("SLURM_STEP_ID")]
    return hashlib.sha256(ascii([world, *parts]).encode()).hexdigest()[:12] if any(parts) else None


def meta(
    rank: int, world: int, device: int | str | None, on_gpu: bool, init_method: str | None = None
) -> dict[str, Any]:
    host = clean(socket.gethostname())
    return {
        "rank": rank,
        "world": world,
        "proc": os.urandom(8).hex(),
        "job": job_name(os.environ),
        "attempt": _count(os.environ.get("TORCHELASTIC_RESTART_COUNT")),
        "launch": launch(os.environ, world, host, init_method),
        "host": host,
        "node": clean(os.environ.get("SLURMD_NODENAME", "")) or None,
        "pid": os.getpid(),
        "device": device if on_gpu else "cpu",
        "enqueues": on_gpu or None,
    }


def trace_path(env: Mapping[str, str], rank: int) -> str:
    folder = re.sub(r"[^A-Za-z0-9_.-]|^\.", "_", job_name(env) or "default")[:200]
    return os.path.join(env["RANKWATCH_TRACE_DIR"], folder, f"rank{rank}.jsonl")


def max_bytes(env: Mapping[str, str]) -> int:
    text = env.get("RANKWATCH_TRACE_MAX_MB")
    try:
        megabytes = float(text or _DEFAULT_MAX_MB)
        if megabytes >= _LEAST_MAX_MB:
            return int(megabytes * 2**20)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"RANKWATCH_TRACE_MAX_MB is {text!r}: give a number from {_LEAST_MAX_MB} up")


def _count(*candidates: object) -> int | None:
    """The first that is a whole number from 0 up."""
    return next((int(str(value)) for value in candidates if str(value).isdecimal()), None)
