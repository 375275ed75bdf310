"""Stopping, requeueing and draining on a real Slurm with two nodes."""

import asyncio
import os
import re
import sys
import time
from pathlib import Path

import orjson
import pytest
from msgspec.structs import replace

from lab.processes import wait_until
from lab.slack import FakeSlack
from lab.slurm import Slurm
from rankwatch.incidents import Action, Incident
from rankwatch.sinks.actions.actuator import Target
from rankwatch.sinks.actions.slurm import Drain, Requeue
from scripts.localservices.server import free_port
from tests.support import torch_jobs

EXAMPLE = torch_jobs.ROOT / "examples/slurm/requeue.sbatch"
RESUMES = Path(__file__).parent / "programs" / "resumes.py"
FAST = {"RANKWATCH_STALL_MIN_S": 3, "RANKWATCH_CRITICAL_AFTER_S": 7, "RANKWATCH_CRASH_HOLD_S": 2}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


class Job:
    def __init__(self, slurm, folder, **env):
        self.slurm = slurm
        programs = [Path(sys.executable).parent, Path(torch_jobs.python()).parent]
        env["PATH"] = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
        env.update(FAST, MASTER_PORT=free_port(), **torch_jobs.QUIET)
        self.id = slurm.run("sbatch", "--parsable", EXAMPLE, RESUMES, env=env, cwd=folder)
        self._log = folder / f"slurm-{self.id}.out"

    @property
    def log(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def wait_for(self, state, restarts):
        try:
            ends = (state, restarts), ("FAILED", 1)
            wait_until(lambda: shown(self.slurm, self.id) in ends, 150, state)
            assert shown(self.slurm, self.id) == (state, restarts)
        finally:
            print(self.log)

    def finishes_from_its_checkpoint(self):
        self.wait_for("COMPLETED", restarts=1)
        assert "rank 1 starts at step 20 on n2" in self.log
        assert self.log.count("trained to step 39") == 1
        assert self.log.count("rankwatch: stopping the job") == 1
        assert re.findall(r"(n\d): task \d: Exited with exit code 75", self.log) in (
            ["n1", "n2"],
            ["n2", "n1"],
        )
        assert " crash in job " not in self.log


def shown(slurm, job):
    found = re.search(
        r"JobState=(\w+).*Restarts=(\d+)", slurm.run("scontrol", "-o", "show", "job", job)
    )
    return found[1], int(found[2])


def reasons(slurm):
    rows = slurm.run("sinfo", "--noheader", "--Node", "--format=%N|%E").splitlines()
    return {node: why for node, why in (row.split("|") for row in rows) if why != "none"}


def test_a_hung_job_is_named_stopped_and_requeued_by_its_exit_code(tmp_path):
    with Slurm(tmp_path / "slurm", "RequeueExit=75") as slurm, FakeSlack() as slack:
        job = Job(slurm, tmp_path, RANKWATCH_SLACK_WEBHOOK=slack.webhook_url)
        job.finishes_from_its_checkpoint()
        assert not reasons(slurm)
    assert f"hang in job llama-{job.id}: Rank 1 on n2 " in job.log
    assert sum(f"stop llama-{job.id}" in message.text for message in slack.messages) == 1
    (evidence,) = tmp_path.glob("rankwatch-traces/.evidence/llama-*")
    assert sorted(os.listdir(evidence / "flight-recorder-gloo")) == ["rank_0", "rank_1"]
    assert not list(tmp_path.glob("rankwatch-traces/.restarts-*"))


def test_a_node_with_an_xid_is_drained_before_the_requeue_until_the_undo(
    slurm, tmp_path, spawn, redis_server, prefix
):
    ledger = {"RANKWATCH_REDIS": redis_server.url, "RANKWATCH_PREFIX": prefix}
    log = slurm.kernel_log()
    job = Job(
        slurm, tmp_path, RANKWATCH_ACT="drain", RANKWATCH_KERNEL_LOG=log, XID_TO=log, **ledger
    )
    job.wait_for("PENDING", restarts=1)
    assert "Xid" in slurm.kernel_log("n2").read_text()
    assert not slurm.kernel_log("n1").read_text()
    ((node, reason),) = reasons(slurm).items()
    assert node == "n2"
    assert job.log.index("Done: drain n2") < job.log.index("stopping the job")
    assert re.fullmatch(rf"rankwatch \w+: hang in job llama-{job.id}, .*79", reason)

    listing = spawn("actions", "--json", env=ledger)
    assert listing.wait(60) == 0
    stop, drain = orjson.loads(listing.out)["actions"]
    assert (stop["kind"], drain["kind"], drain["state"]) == ("stop", "drain", "done")
    assert shown(slurm, job.id) == ("PENDING", 1)
    assert spawn("actions", "undo", drain["id"], env={**ledger, **slurm.env}).wait(60) == 0
    assert not reasons(slurm)
    job.finishes_from_its_checkpoint()


def test_slurm_must_confirm_each_target_and_nothing_happens_twice(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    words = ["--parsable", "--job-name=a|b", "--nodelist=n1", "--wrap=sleep 600"]
    job = slurm.run("sbatch", *words, cwd=tmp_path)
    wait_until(lambda: shown(slurm, job) == ("RUNNING", 0))
    strangers = ["n2", "n[1-2]", "n1,n2", "ALL", "-x", "n1 State=DOWN"]
    incident = Incident(
        id="i",
        job=f"a|b-{job}",
        attempt=0,
        kind="hang",
        severity="critical",
        summary="",
        hosts=["n1.example.com", *strangers],
        started_ns=0,
        detected_ns=time.time_ns(),
    )
    drain, requeue = Drain(), Requeue()
    assert [t for t in asyncio.run(drain.targets(incident)) if not t.refusal] == [Target("n1")]
    for name in (f"other-{job}", "a|b-999999", "llama"):
        forged = replace(incident, job=name)
        for actuator in (drain, requeue):
            assert {bool(t.refusal) for t in asyncio.run(actuator.targets(forged))} == {True}

    action = Action(id="a", kind="drain", target="n1", job="", incident="i", state="begun", at_ns=0)
    for _ in range(2):
        asyncio.run(drain.act(action, incident))
    assert list(reasons(slurm)) == ["n1"]
    slurm.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=new fans")
    assert "new fans" in asyncio.run(drain.undo(action))
    assert reasons(slurm) == {"n1": "new fans"}
    slurm.run("scontrol", "update", "NodeName=n1", "State=RESUME")

    assert asyncio.run(requeue.targets(incident)) == [Target(job)]
    action = replace(action, kind="requeue", target=job)
    asyncio.run(requeue.act(action, incident))
    asyncio.run(requeue.act(action, incident))
    wait_until(lambda: shown(slurm, job) == ("RUNNING", 1))
    asyncio.run(requeue.act(action, incident))
    assert shown(slurm, job) == ("RUNNING", 1)
    assert (asyncio.run(requeue.targets(incident)))[0].refusal
    slurm.run("scancel", job)
