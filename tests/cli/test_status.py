import asyncio
import socket
import subprocess
import sys
import time

import msgspec
import orjson
import pytest
import redis

from rankwatch.settings import Settings
from rankwatch.sinks import layout
from rankwatch.sinks.connection import connect
from rankwatch.sinks.store import RedisStore
from rankwatch.units import SECOND
from tests.support.hung_job import HANG, report


def run(*args):
    command = [sys.executable, "-m", "rankwatch", "status", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def settings(redis_server, prefix):
    return Settings(redis=redis_server.url, prefix=prefix)


@pytest.fixture
def status(settings):
    return lambda *args: run("--redis", settings.redis, "--prefix", settings.prefix, *args)


def publish(settings, *reports):
    async def write():
        async with connect(settings) as client:
            lease = await RedisStore(client, settings).claim("detect", 0)
            await lease.publish(reports)

    asyncio.run(write())


def test_no_jobs_is_no_error(status):
    assert orjson.loads(status("--json").stdout) == {"v": 1, "jobs": []}
    result = status()
    assert (result.returncode, result.stdout[:7]) == (0, "No jobs")


def test_json_lists_every_job_and_people_get_the_most_urgent(settings, status):
    quiet = [report(job=f"a{n}", state="running", incidents=[], summary="") for n in range(249)]
    publish(settings, *quiet, report())
    jobs = orjson.loads(status("--json").stdout)["jobs"]
    assert len({job["job"] for job in jobs}) == 250
    assert len(orjson.loads(status("--json", "--limit", "201").stdout)["jobs"]) == 201
    text = status().stdout
    assert text.splitlines()[1].split()[:2] == ["llama", "hung"]
    assert "230 more jobs" in text


def test_one_job_is_shown_in_full(settings, status):
    job = report(world=1000)
    publish(settings, job, report(job="other"))
    jobs = orjson.loads(status("llama", "--json").stdout)["jobs"]
    assert jobs == [msgspec.to_builtins(job.status)]
    text = " ".join(status("llama").stdout.split())
    assert HANG.summary in text
    assert "Doing 999 node-1 culprit" in text
    assert "984 more ranks" in text


def test_an_unknown_job_is_exit_2_with_close_names(settings, status):
    publish(settings, report())
    result = status("lama", "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "rankwatch: no job is named lama: did you mean llama?\n"


def test_stale_state_and_lost_alerts_are_told_on_stderr(settings, status):
    publish(settings, report(updated_ns=time.time_ns() - 600 * SECOND))
    error = layout.DeliveryError(sink="slack", reason="channel_is_archived", at_ns=time.time_ns())
    with redis.Redis.from_url(settings.redis) as client:
        client.lpush(layout.Keys(settings).delivery_errors, layout.encode(error))
    result = status("--json")
    assert len(orjson.loads(result.stdout)["jobs"]) == 1
    stale, lost = result.stderr.splitlines()
    assert "check that a worker is running" in stale
    assert "1 alert to slack not delivered" in lost and "channel_is_archived" in lost


def test_an_absent_redis_is_one_line_and_exit_3():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        result = run("--redis", f"redis://:hunter2@127.0.0.1:{unheard.getsockname()[1]}")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (3, "")
    assert "cannot use Redis" in line and "hunter2" not in line


def test_an_unconfigured_redis_is_exit_2():
    result = run()
    assert result.returncode == 2
    assert "RANKWATCH_REDIS" in result.stderr
