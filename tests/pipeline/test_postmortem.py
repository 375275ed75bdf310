"""Why a job died, from its log alone. `python -m lab.record_failures` records the real logs."""

import random
import re
from pathlib import Path

import orjson
import pytest
from click.testing import CliRunner

from rankwatch.batches import Batch, Chunk
from rankwatch.cli.commands import analyze
from rankwatch.known_errors import KNOWN_ERRORS
from tests.support.logs import Read, header, status, timed_out, timeout
from tests.support.timeline import Timeline

RECORDED = Path(__file__).parents[1] / "data" / "failed-jobs"
LOST = "RuntimeError: [pair.cc:598] Connection closed by peer [192.0.2.7]:12717"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB."


def judge(log, *flags):
    result = CliRunner().invoke(analyze.command, ["-", "--json", *flags], input=log)
    assert result.exit_code == 0, (result.output, result.exception)
    (job,) = orjson.loads(result.stdout_bytes)["jobs"]
    assert not job["judge_errors"]
    return job


def verdicts(log, *flags):
    return [(i["cause"], i["culprits"]) for i in judge(log, *flags)["incidents"]]


def traceback(rank, error):
    lines = ["Traceback (most recent call last):", '  File "/app/a.py", line 8, in f', error]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{line}\n" for line in lines)


def steps(count):
    return "step 1, loss 2.5\n" * count


def recorded(name):
    return (RECORDED / f"{name}.log").read_text()


@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "slurm"])
@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("one", "failed", "ValueError: the batch holds no labels (at /app/train.py:28 in fail)"),
        ("sigkill", "killed", "SIGKILL"),
        ("sigsegv", "killed", "SIGSEGV"),
        ("loader", "failed", "data loader worker that was killed"),
    ],
)
def test_the_rank_that_really_failed_is_named(launcher, fault, cause, words):
    (incident,) = judge(recorded(f"{launcher}-{fault}"))["incidents"]
    culprits = [] if (launcher, cause) == ("spawn", "failed") else [1]

    assert (incident["kind"], incident["cause"], incident["culprits"]) == ("crash", cause, culprits)
    assert words in incident["summary"]


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_an_exception_on_all_ranks_is_the_programs(launcher):
    (incident,) = judge(recorded(f"{launcher}-all"))["incidents"]

    assert (incident["cause"], incident["culprits"]) == ("all_failed", [])
    assert (incident["domain"], incident["restart_helps"]) == ("workload", False)
    assert incident["evidence"][0].startswith("Ranks 0-2 (stdin:")


@pytest.mark.parametrize(("launcher", "late"), [("torchrun", [1]), ("slurm", [1]), ("spawn", [])])
def test_a_gloo_timeout_never_names_a_rank_that_waited(launcher, late):
    (incident,) = judge(recorded(f"{launcher}-timeout"))["incidents"]

    assert (incident["kind"], incident["culprits"]) == ("hang", late)


def test_a_time_limit_is_no_fault():
    job = judge(recorded("slurm-time-limit"))

    assert (job["state"], job["incidents"]) == ("stopped", [])
    assert "time limit" in job["summary"]


@pytest.mark.parametrize("launcher", ["torchrun", "slurm", "spawn"])
def test_each_run_in_a_log_is_an_attempt(launcher):
    log = "".join(recorded(f"{launcher}-{fault}") for fault in ("one", "sigsegv", "loader"))
    incidents = judge(log)["incidents"]
    raised = [] if launcher == "spawn" else [1]

    assert [(i["attempt"], i["cause"], i["culprits"]) for i in incidents] == [
        (0, "failed", raised),
        (1, "killed", [1]),
        (2, "failed", raised),
    ]


@pytest.mark.parametrize(
    ("ending", "culprits", "hosts", "domain"),
    [
        ("srun: error: Node failure on n7", [], ["n7"], "infrastructure"),
        ("srun: error: n2: task 3: Out Of Memory", [3], ["n2"], "workload"),
        (
            "mpirun noticed that process rank 3 with PID 0 on node n2 exited on signal 9 (Killed).",
            [3],
            ["n2"],
            "unknown",
        ),
        ("srun: error: n2: task 3: Exited with exit code 2", [3], ["n2"], "unknown"),
    ],
)
def test_a_lost_peer_is_only_a_symptom(ending, culprits, hosts, domain):
    (incident,) = judge(f"{traceback(0, LOST)}{ending}\n")["incidents"]

    assert (incident["culprits"], incident["hosts"], incident["domain"]) == (
        culprits,
        hosts,
        domain,
    )


def test_a_preemption_is_no_fault_though_ranks_lose_their_peers():
    stop = (
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-05T10:00:00 DUE TO PREEMPTION ***"
    )

    assert verdicts(f"{traceback(0, LOST)}{stop}\n{traceback(1, LOST)}") == []
    assert verdicts(f"{traceback(2, OOM)}{stop}\n") == [("failed", [2])]


def test_an_exception_that_was_caught_is_not_the_cause():
    caught = traceback(None, OOM) + "step\n" * 400

    assert "nothing to judge" in Read(caught).decoder.rejected
    assert "KeyError" in judge(caught + traceback(1, "KeyError: 'x'"))["summary"]


WARNED = "".join(
    f"[rank0]:W0105 10:00:00.974000 23 torch/_dynamo/convert_frame.py:10] {line}\n"
    for line in traceback(None, "RuntimeError: no compiler").splitlines()
)


@pytest.mark.parametrize(
    "caught",
    [
        WARNED,
        "[rank3]:[W105 10:00:00.1 socket.cpp:464] RuntimeError: Socket Timeout, retrying\n",
        "[rank3]: retrying after OSError: [Errno 5] Input/output error\n",
        f"halving the batch after {OOM}\n",
    ],
)
def test_an_error_that_is_only_logged_is_no_failure(caught):
    assert "nothing to judge" in Read(caught + steps(20)).decoder.rejected


def test_a_warning_with_a_traceback_does_not_hide_a_kill():
    assert verdicts(WARNED + recorded("torchrun-sigkill")) == [("killed", [1])]


def test_an_exception_of_the_main_script_is_shown_whatever_its_name():
    assert "Diverged: loss is nan" in judge(traceback(1, "Diverged: loss is nan"))["summary"]


CANCELLED = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-05T10:00:00 {} ***\n"
PREEMPTED = CANCELLED.format("DUE TO PREEMPTION")
TERMINATED = "E0105 10:00:00.1 5 api.py:869] failed (exitcode: -15) local_rank: 2 (pid: 9)\n"


@pytest.mark.parametrize(
    "name", ["torchrun-one", "torchrun-sigkill", "torchrun-timeout", "slurm-one", "slurm-sigsegv"]
)
def test_a_failure_after_a_requeue_is_found(name):
    (incident,) = judge(PREEMPTED + steps(400) + recorded(name))["incidents"]

    assert (incident["attempt"], incident["culprits"]) == (1, [1])


def test_a_job_that_is_slow_to_stop_has_not_failed():
    killed = "srun: error: n1: task 1: Killed\n"
    exited = "srun: error: n1: task 0: Exited with exit code 1\n"

    assert verdicts(PREEMPTED + steps(400) + killed) == []
    assert verdicts(PREEMPTED + steps(400) + traceback(0, LOST) + exited) == []
    assert verdicts(PREEMPTED + steps(400) + traceback(0, LOST) + TERMINATED) == []


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (TERMINATED, "exitcode: -15"),
        (
            CANCELLED.format("DUE TO TASK FAILURE") + "srun: error: n2: task 5: Bus error\n",
            "Task 5 on n2 died of SIGBUS",
        ),
        (
            "slurmstepd: error: StepId=7.0 exceeded memory limit (9 > 8), being killed\n"
            + CANCELLED.format(""),
            "host out of memory",
        ),
        (
            "[rank: 3] Child process with PID 12 terminated with code -9.\n",
            "Local rank 3 died of SIGKILL",
        ),
        ("job.sh: line 3:  4242 Segmentation fault      python a.py\n", "died of SIGSEGV"),
    ],
)
def test_a_death_without_a_traceback_is_found(log, words):
    (incident,) = judge(steps(50) + log)["incidents"]

    assert words in incident["summary"]


def test_a_helper_that_a_script_kills_is_no_failure():
    assert Read("job.sh: line 3:  4242 Killed      nvidia-smi -l\n").decoder.rejected


def test_a_rank_whose_loader_was_told_to_stop_is_a_victim():
    stopped = "RuntimeError: DataLoader worker (pid 5) is killed by signal: Terminated."

    assert verdicts(traceback(0, stopped) + recorded("torchrun-sigkill")) == [("killed", [1])]


@pytest.mark.parametrize(("fault", "first"), [("one", 1), ("all", 0)])
def test_spawn_cannot_tell_one_rank_from_all_and_says_so(fault, first):
    (incident,) = judge(recorded(f"spawn-{fault}"))["incidents"]

    assert incident["culprits"] == []
    assert incident["summary"].startswith(f"Process {first}, and perhaps others, failed with Value")
    assert "cannot tell one rank from all" in incident["evidence"][-1]


def test_a_launch_after_a_failure_is_another_attempt_though_it_prints_no_error():
    launch = "W1229 19:50:00.1 5 run.py:793] Setting OMP_NUM_THREADS environment variable\n"
    job = judge(recorded("torchrun-one") + launch + steps(50))

    assert (job["state"], job["attempt"]) == ("no_signal", 1)
    assert [(i["attempt"], i["culprits"]) for i in job["incidents"]] == [(0, [1])]


@pytest.mark.parametrize(
    "fault",
    [
        traceback(1, "RuntimeError: CUDA error: uncorrectable ECC error encountered"),
        "mpirun noticed that process rank 1 with PID 0 on node n2 exited on signal 9 (Killed).\n",
    ],
)
def test_an_nvlink_error_yields_to_the_fault_of_a_peer(fault):
    nvlink = traceback(0, "RuntimeError: Invalid access of peer GPU memory over nvlink")

    assert verdicts(nvlink) == [("failed", [0])]
    assert verdicts(nvlink + fault)[0][1] == [1]
    assert verdicts(traceback(2, OOM) + nvlink) == [("failed", [2])]


def test_an_error_that_may_have_been_caught_is_still_quoted():
    log = traceback(None, "KeyError: 'x'") + "wandb: uploading\n" * 25

    assert "(line 3): KeyError: 'x'" in Read(log).decoder.rejected


def test_a_launcher_that_kills_itself_does_not_hide_the_exception():
    child = "[rank: 1] Child process with PID 12 terminated with code 1.\n"
    shell = "job.sh: line 3:  4242 Killed      python a.py\n"

    assert "KeyError" in judge(traceback(None, "KeyError: 'x'") + child + shell)["summary"]


def test_a_live_run_keeps_a_rank_that_arrives_after_the_next_run():
    live = Timeline()
    live.launch(without=range(4))
    log = Read(recorded("torchrun-sigsegv") + recorded("torchrun-one"), read_ns=live.now)
    metas = sorted(log.metas, key=lambda meta: (meta.attempt, meta.rank) == (None, 1))
    chunks = [Chunk(meta, meta.process, 0, log.events[meta.process]) for meta in metas]
    live.deliver(Batch("job", "n1", chunks=chunks))
    live.wait(20)

    assert [verdict[1:3] for verdict in live.verdicts] == [("failed", [1]), ("killed", [1])]


def test_each_of_many_runs_that_are_read_at_once_gets_its_incident():
    live = Timeline()
    live.launch(without=range(4))
    log = Read(2 * (recorded("torchrun-sigsegv") + recorded("torchrun-one")), read_ns=live.now)
    chunks = [Chunk(meta, meta.process, 0, log.events[meta.process]) for meta in log.metas]
    live.deliver(Batch("job", "n1", chunks=chunks))
    live.wait(20)

    crashes = sorted(verdict[1:3] for verdict in live.verdicts if verdict[1] != "loop")
    assert crashes == [("failed", [1])] * 2 + [("killed", [1])] * 2


def test_an_error_far_into_a_log_is_found_however_the_file_is_cut():
    log = "[W ProcessGroupNCCL.cpp:1] hello\n" + "step\n" * 6000 + recorded("torchrun-loader")
    whole = Read(log).events

    assert whole
    assert all(Read(log, piece).events == whole for piece in (61, 4096))


def test_a_wrapped_timeout_is_read():
    lines = "".join(timed_out(rank) for rank in range(3)).splitlines()
    log = "".join(f"{line[at : at + 80]}\n" for line in lines for at in range(0, len(line), 80))

    assert verdicts(log, "--world-size", "4") == [("never_entered", [3])]


def test_sizes_that_differ_outweigh_a_silent_rank_and_one_that_is_ahead():
    ahead = header(0) + timeout(0, seq=90) + header(0) + status(0, seq=90, enqueued=90)
    log = ahead + timed_out(1) + timed_out(2, elements=(8, 8)) + timed_out(3)

    assert verdicts(log, "--world-size", "5") == [("size", [2])]


def in_group(rank, group):
    return header(rank) + timeout(rank) + header(rank) + status(rank, group=group)


@pytest.mark.parametrize("group", ["1", "ID 1 PG GUID 1"])
def test_deepspeeds_copy_of_the_default_group_has_culprits(group):
    assert verdicts("".join(in_group(rank, group) for rank in (0, 1, 3))) == [
        ("never_entered", [2])
    ]


def test_all_members_have_entered_only_if_their_number_is_known():
    log = timed_out(0) + timed_out(1)

    assert "does not say how many members" in judge(log)["summary"]
    assert verdicts(log, "--world-size", "2") == [("all_entered", [])]
    assert verdicts(f"{log}[rank2]: saving\n") == [("never_entered", [2])]


def test_mangled_logs_never_break_the_reader_or_the_judge():
    chance = random.Random(1)
    lines = [line for path in sorted(RECORDED.iterdir()) for line in path.read_text().splitlines()]
    lines += timed_out(1).splitlines()
    for _ in range(40):
        mangled = [
            re.sub(r"\d+", lambda m: chance.choice([m[0], m[0], "0", "77", "9" * 30]), line)
            + chance.choice(["\n", "\n", "\n", ""])
            for line in chance.sample(lines, 60)
        ]
        assert judge("".join(mangled) + traceback(1, OOM))["summary"]


def test_no_known_error_repeats_without_a_bound():
    for error in KNOWN_ERRORS:
        assert not re.search(r"(?<!\\)[*+]|,\}", error.pattern), error.meaning


def test_every_public_log_of_a_failed_job_gets_its_error(shared):
    paths = sorted((shared / "samples" / "failed-jobs").glob("*.gz"))
    assert paths
    for path in paths:
        incident = judge(path.read_bytes())["incidents"][-1]

        assert incident["severity"] == "critical", path.name
        assert re.search(r"failed (alike, )?with|died of SIG|with code", incident["summary"])
