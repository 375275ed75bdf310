"""The sbatch example on a real Slurm with two nodes."""

import os
import sys
from pathlib import Path

import pytest

from lab.processes import wait_until
from lab.slack import FakeSlack
from lab.slurm import Slurm
from scripts.localservices.server import free_port
from tests.support import torch_jobs


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


class Job:
    def __init__(self, slurm, folder, slack, script, *flags):
        self.slurm, self.folder = slurm, folder
        programs = [Path(sys.executable).parent, Path(torch_jobs.python()).parent]
        env = {
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
            "MASTER_PORT": free_port(),
            "RANKWATCH_SLACK_WEBHOOK": slack.webhook_url,
            **torch_jobs.QUIET,
        }
        example = torch_jobs.ROOT / "examples/slurm/watch.sbatch"
        self.id = slurm.run("sbatch", "--parsable", example, script, *flags, env=env, cwd=folder)

    @property
    def log(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_for(self, text):
        try:
            wait_until(lambda: text in self.log, torch_jobs.TIMEOUT_S, repr(text))
        finally:
            print(self.log)

    def cancel(self):
        self.slurm.run("scancel", self.id)
        wait_until(lambda: self.slurm.is_over(self.id), 90, "the job's end")
        print(self.log)


def test_a_hang_is_in_the_jobs_log_once_with_its_rank_and_node(slurm, tmp_path):
    with FakeSlack() as slack:
        job = Job(slurm, tmp_path, slack, torch_jobs.EXAMPLE, "--stuck-rank=1", "--stuck-at=20")
        job.wait_for(f"hang in job llama-{job.id}")
        wait_until(lambda: slack.messages)
        job.cancel()
    (verdict,) = [line for line in job.log.splitlines() if "WARNING hang" in line]
    assert "Rank 1 on n2 " in verdict
    assert "Rank 1 on n2 " in slack.messages[0].text
    assert len(slack.messages) == 2, "the alert, and that the job was stopped"
    assert "stopped watching" not in slack.messages[1].text.lower()
    assert "watching stopped" not in slack.messages[1].text.lower()


def test_scancel_pages_nobody(slurm, tmp_path):
    with FakeSlack() as slack:
        job = Job(slurm, tmp_path, slack, torch_jobs.EXAMPLE, "--steps=100000")
        job.wait_for("step 40:")
        job.cancel()
        assert not slack.requests
    assert job.log.count(f"rankwatch: job llama-{job.id} was stopped") == 1
    assert " in job " not in job.log
    assert not list(tmp_path.glob("rankwatch-traces/.judge*"))
