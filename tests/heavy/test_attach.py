"""`attach` with the real py-spy, on a torchrun job on gloo that runs without the capture."""

import os
import signal
from pathlib import Path

import orjson

from lab.processes import wait_until
from rankwatch.cli.attach.processes import find_jobs, list_processes
from tests.support.torch_jobs import QUIET, TIMEOUT_S, torchrun

PROGRAM = Path(__file__).parent / "programs" / "gets_stuck.py"
LINE = 1 + next(n for n, line in enumerate(PROGRAM.read_text().split("\n")) if "culprit" in line)


def test_names_nobody_while_the_job_moves_and_then_the_stuck_rank(spawn, tmp_path):
    launcher = spawn(program=torchrun(PROGRAM, tmp_path, ranks=3), env=QUIET)

    def start(*options):
        options = "--pid", launcher.pid, "--wait", 2, *options
        return spawn("attach", *options, env={"RANKWATCH_STALL_MIN_S": 2})

    def attach():
        process = start("--json")
        assert process.wait(TIMEOUT_S) == 0
        found = orjson.loads(process.out)
        [status] = found["jobs"]
        assert found["unseen"] == {
            status["job"]: ["No RAS, so other hosts are not seen: the job does not use NCCL."]
        }
        return status

    try:
        wait_until((tmp_path / "running").exists, TIMEOUT_S, "the first step")
        status = attach()
        assert (status["state"], status["ranks_seen"], status["incidents"]) == ("running", 3, [])

        (tmp_path / "hang").touch()
        wait_until((tmp_path / "hung").exists, what="the hang")
        status = attach()
        [hang] = status["incidents"]
        assert (status["state"], hang["culprits"], hang["waiting"]) == ("hung", [1], [0, 2])
        assert "never entered all_reduce" in hang["summary"]
        assert f"gets_stuck.py:{LINE} in read_batch" in hang["summary"]
        assert [stack["ranks"] for stack in hang["stacks"]] == [[1], [0, 2]]

        [job] = find_jobs(list_processes([launcher.pid]))
        killed = start()
        wait_until(lambda: "watching" in killed.err, what="attach to start")
        killed.reap()
        assert not any(process.is_stopped for process in job.processes)

        frozen = next(pid for pid, rank in job.numbers.items() if rank == 2)
        os.kill(frozen, signal.SIGSTOP)
        try:
            report = start("--fail-on", "warning")
            assert report.wait(TIMEOUT_S) == 1
        finally:
            os.kill(frozen, signal.SIGCONT)
        assert f"Rank 2 (process {frozen})" in report.out
    finally:
        launcher.stop()  # torchrun's workers are in sessions of their own, which only it ends.
