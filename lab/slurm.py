"""A real Slurm with two nodes on loopback. It needs root, and installs what is missing.

Slurm runs without authentication here, so while it is up any local user can run commands as root.
"""

import os
import shutil
import subprocess
from pathlib import Path

from lab.processes import ChildProcess, wait_until
from scripts.localservices.server import free_port

NODES = ("n1", "n2")

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# A requeued job waits for `cred_expire`, which is two minutes by default.
_CONFIG = """\
ClusterName=lab
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
ReturnToService=2
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/slurmd-%n.pid
{nodes}
PartitionName=all Nodes=ALL Default=YES
{more}
"""
# Each node gets its own host name and folder, and an /etc/hosts in which all names mean loopback.
_AS_NODE = (
    'hostname "$1" && mount --bind "$2/hosts" /etc/hosts && mount --bind "$2/node-$1" "$2/node" '
    '&& exec slurmd -D -N "$1"'
)


class Slurm:
    def __init__(self, folder, more=""):
        """`more` is added to slurm.conf."""
        self._folder, self._more = Path(folder), more
        self.env = {"SLURM_CONF": str(self._folder / "slurm.conf"), "PATH": _PATH}
        self._daemons = []

    def __enter__(self):
        assert os.geteuid() == 0, "the local Slurm needs root"
        _install()
        (self._folder / "state").mkdir(parents=True)
        hosts = self._folder / "hosts"
        hosts.write_text("".join(f"127.0.0.1 {name}\n" for name in ("localhost", *NODES)))
        nodes = "\n".join(
            f"NodeName={name} NodeAddr=127.0.0.1 Port={free_port()} CPUs=4" for name in NODES
        )
        config = _CONFIG.format(port=free_port(), folder=self._folder, nodes=nodes, more=self._more)
        Path(self.env["SLURM_CONF"]).write_text(config)
        (self._folder / "node").mkdir()
        for name in NODES:
            self.kernel_log(name).parent.mkdir()
            self.kernel_log(name).touch()
        try:
            self._start("slurmctld", "slurmctld", "-D")
            for name in NODES:
                self._start(name, "unshare", "-um", "sh", "-c", _AS_NODE, "sh", name, self._folder)
            wait_until(self._is_up, what="Slurm's nodes")
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.run("scancel", "--user=root")
            wait_until(lambda: not self.run("squeue", "--noheader"), what="Slurm's jobs to end")
        finally:
            self._stop()

    def run(self, *command, env=None, cwd=None):
        """Runs one of Slurm's commands, and returns its output."""
        env = {**os.environ, **self.env, **{key: str(v) for key, v in (env or {}).items()}}
        words = [str(word) for word in command]
        return subprocess.check_output(words, env=env, cwd=cwd, text=True, timeout=60).strip()

    def kernel_log(self, node=None):
        """The file of one node, or else the path at which each node sees its own."""
        return self._folder / (f"node-{node}" if node else "node") / "kernel.log"

    def is_over(self, job):
        return job not in self.run("squeue", "--noheader", "--format=%i").split()

    def _start(self, name, *command):
        self._daemons.append(ChildProcess(command, self._folder / name, self.env))

    def _is_up(self):
        for daemon in self._daemons:
            assert daemon.poll() is None, daemon.err
        return self.run("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * 2

    def _stop(self):
        for daemon in self._daemons:
            daemon.reap()


def _install():
    if not all(shutil.which(name, path=_PATH) for name in ("slurmctld", "slurmd", "sbatch")):
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive", "PATH": _PATH}
        packages = ["--no-install-recommends", "slurmctld", "slurmd", "slurm-client"]
        subprocess.run(["apt-get", "update", "-qq"], env=env, check=True)
        subprocess.run(["apt-get", "install", "-qq", "-y", *packages], env=env, check=True)
