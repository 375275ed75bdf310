"""Records the logs in tests/data/failed-jobs: `python -m lab.record_failures`. It needs root."""

import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path

from lab.processes import wait_until
from lab.slurm import Slurm
from scripts import fetch
from scripts.localservices.server import free_port

ROOT = Path(__file__).parents[1]
TARGET = ROOT / "tests" / "data" / "failed-jobs"
JOB = ROOT / "lab" / "failing_job.py"
FAULTS = ("one", "all", "sigkill", "sigsegv", "loader", "timeout")


def environment():
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": "", **rendezvous}


def save(name, text):
    """Without the paths and the name of this machine."""
    text = re.sub(r"/[^\s\"']*/(lib|bin)/python", r"/opt/venv/\1/python", text)
    text = text.replace(str(JOB), "/app/train.py").replace(socket.gethostname(), "node-a")
    (TARGET / f"{name}.log").write_text(text)


def run(name, *command):
    env = os.environ | environment()
    done = subprocess.run(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    save(name, done.stdout)


def submit(slurm, folder, name, script, *flags):
    out = Path(folder) / f"{name}.out"
    flags = ("--parsable", "-N2", "-n3", "-o", out, *flags, "--wrap", script)
    return slurm.run("sbatch", *flags, env=environment(), cwd=folder), out


def main():
    python = str(fetch.torch_python())
    torchrun = (python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    with tempfile.TemporaryDirectory() as folder, Slurm(folder) as slurm:
        jobs = {"time-limit": submit(slurm, folder, "time-limit", "srun -l sleep 600", "--time=1")}
        for fault in FAULTS:
            run(f"torchrun-{fault}", *torchrun, "--nproc-per-node=3", JOB, fault)
        for fault in FAULTS:
            script = f"srun -l --kill-on-bad-exit {python} {JOB} {fault}"
            jobs[fault] = submit(slurm, folder, fault, script)
            run(f"spawn-{fault}", python, JOB, fault, "3")
        for name, (job, out) in jobs.items():
            wait_until(lambda job=job: slurm.is_over(job), timeout=300, what=name)
            save(f"slurm-{name}", out.read_text())


if __name__ == "__main__":
    main()
