"""Starts a scenario's ranks, with or without the capture. It needs only the standard library."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]


class Machine(NamedTuple):
    """By default the real GPUs, with the torch of this Python."""

    python: str = sys.executable
    packages: Sequence[Path] = ()
    simulation: Path | None = None
    """The folder of the simulated NVIDIA libraries."""


class JobError(Exception):
    """A job did not get as far as it should."""


def install_capture(folder: Path, checkout: Path = ROOT) -> Path:
    source = checkout / "producers/capture/__init__.py"
    spec = importlib.util.spec_from_file_location("capture", source)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.install(folder)
    return folder


def environment(machine: Machine, folder: Path, capture: Path | None) -> dict[str, str]:
    env = {key: value for key, value in os.environ.items() if not key.startswith("RANKWATCH_")}
    path = [*machine.packages, ROOT]
    if machine.simulation:
        env.pop("CUDA_VISIBLE_DEVICES", None)
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every job would compile torch again.
        env.update(LD_LIBRARY_PATH=str(machine.simulation), SIM_DIR=str(folder))
    elif env.get("PYTHONPATH"):
        path.append(env["PYTHONPATH"])
    if capture:
        path.insert(0, capture)
        env.update(RANKWATCH_TRACE_DIR=str(folder / "traces"), RANKWATCH_JOB="job")
    return env | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_FR_DUMP_TEMP_FILE": str(folder / "dump"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
    }


class Job:
    """One run in a new `folder`, which gets its log, its reports and its traces."""

    def __init__(self, machine: Machine, name: str, ranks: int, folder: Path, traced: bool = True):
        self.ranks, self.folder = ranks, folder.resolve()
        self.traces = self.folder / "traces"
        self.folder.mkdir(parents=True)
        capture = install_capture(self.folder / "capture") if traced else None
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [machine.python, "-m", "lab.gpu.launcher", name, str(ranks)],
                env=environment(machine, self.folder, capture),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def run(self, timeout_s: float) -> bool:
        """Waits until the job has reached its fault, which gives True, or has ended well."""
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            code, failed = self._process.poll(), self.report("failed")
            if self.report("fault"):
                return True
            if code == 0:
                return False
            if code is not None or failed:
                log = (self.folder / "log").read_text(errors="replace")
                raise JobError(f"the job failed:\n{log[-3000:]}")
            time.sleep(0.1)
        raise JobError(f"the job got nowhere in {timeout_s:.0f} s")

    def report(self, name: str) -> Any:
        path = self.folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def records(self, rank: int) -> list[dict[str, Any]]:
        lines = (self.traces / f"job/rank{rank}.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]
