import asyncio
import logging
import os
import sys

import pytest

from lab.slack import WEBHOOK_PATH
from rankwatch.errors import SettingsError
from rankwatch.settings import Settings
from rankwatch.sinks import notifier
from rankwatch.sinks.redis import layout, outbox
from rankwatch.sinks.redis.connection import embedded
from rankwatch.sinks.slack import transport
from tests.sinks.samples import change, until
from tests.support.alerting import Recorder, alert, queue, real_only, workers
from tests.support.alerting import short_waits as short_waits
from tests.support.alerting import slack as slack


@pytest.fixture
def run(on_redis, slack):
    return lambda scenario: on_redis(scenario, slack_webhook=slack.webhook_url)


async def posted(slack, last):
    """The jobs that Slack has heard of, once `last` is among them."""

    def jobs():
        return [message.payload["text"].split()[3].rstrip(":") for message in slack.messages]

    await until(lambda: last in jobs())
    return jobs()


def test_several_workers_send_each_announced_change_once_and_in_order(run, slack):
    async def scenario(redis):
        await queue(redis, change(), change(id="quiet", announce=False))
        async with workers(redis, 3):
            await until(lambda: slack.messages)
            await queue(redis, change("update", 2), change("escalate", 3), change("resolve", 4))
            await until(lambda: len(slack.messages) >= 3)
        leads = [message.text.split()[1] for message in slack.messages]
        assert leads == ["Hang", "Escalated:", "Resolved:"]

    run(scenario)


@real_only
def test_passing_failures_are_retried_in_order(run, slack, monkeypatch, caplog):
    monkeypatch.setattr(transport, "TIMEOUT_S", 1)
    caplog.set_level(logging.DEBUG)
    slack.rate_limit(retry_after=1)
    slack.fail(500, f"<html>cannot reach {WEBHOOK_PATH}</html>", times=2)
    slack.hang()

    async def scenario(redis):
        await alert(redis, "a", "b")
        async with workers(redis, 2):
            assert await posted(slack, "b") == ["a", "b"]
        assert slack.requests[1] - slack.requests[0] >= 1
        assert await redis.queries.delivery_errors() == []

    run(scenario)
    assert "HTTP 429" in caplog.text
    assert WEBHOOK_PATH not in caplog.text


@real_only
def test_alerts_outlast_an_outage_and_a_restart(run, slack):
    slack.outage = True

    async def scenario(redis):
        await alert(redis, "a", "b")
        async with workers(redis):
            await until(lambda: len(slack.requests) >= 3)
        async with workers(redis):
            slack.outage = False
            assert await posted(slack, "b") == ["a", "b"]

    run(scenario)


@pytest.mark.parametrize(("status", "body"), [(410, "channel_is_archived"), (200, "<html>")])
def test_a_final_error_is_recorded_and_the_next_alert_goes_out(run, slack, status, body):
    slack.fail(status, body)

    async def scenario(redis):
        await alert(redis, "a", "b")
        async with workers(redis):
            assert await posted(slack, "b") == ["b"]
        (error,) = await redis.queries.delivery_errors()
        assert str(error).startswith(f"an alert for job a did not reach slack: HTTP {status}")

    run(scenario)


@real_only
def test_refused_blocks_fall_back_to_text(run, slack):
    slack.fail(400, "invalid_blocks")

    async def scenario(redis):
        await alert(redis, "a")
        async with workers(redis):
            assert await posted(slack, "a") == ["a"]
        assert "blocks" not in slack.messages[0].payload

    run(scenario)


@real_only
def test_another_worker_takes_over_from_one_killed_in_mid_send(run, slack):
    program = (
        "import asyncio; from rankwatch.cli.config import load;"
        "from rankwatch.sinks import notifier;"
        "from rankwatch.sinks.redis import connection, outbox; outbox.TURN_S = 2;"
        "asyncio.run(notifier.run_notifiers(connection.connect(load()), load()))"
    )

    async def scenario(redis):
        names = ("redis", "prefix", "slack_webhook")
        env = {f"RANKWATCH_{name.upper()}": getattr(redis.settings, name) for name in names}
        doomed = await asyncio.create_subprocess_exec(
            sys.executable, "-c", program, env=os.environ | env
        )
        try:
            await alert(redis, "a")
            await posted(slack, "a")
            slack.hang()
            await alert(redis, "b", "c")
            await until(lambda: len(slack.requests) == 2)
        finally:
            doomed.kill()
            await doomed.wait()
        async with workers(redis):
            assert await posted(slack, "c") == ["a", "b", "c"]

    run(scenario)


def test_alerts_go_on_after_a_wipe_and_after_redis_errors(run, slack, caplog):
    async def scenario(redis):
        async with workers(redis, 2):
            await alert(redis, "a")
            await posted(slack, "a")
            await redis.wipe()
            await redis.client.set(redis.keys.sink("slack"), "not a hash")
            await until(lambda: "held up" in caplog.text)
            await redis.client.delete(redis.keys.sink("slack"))
            await alert(redis, "b")
            assert await posted(slack, "b") == ["a", "b"]

    run(scenario)


def test_a_stuck_sink_holds_up_no_other_and_its_losses_are_counted(on_redis, monkeypatch):
    monkeypatch.setattr(layout, "MAX_OUTBOX_CHANGES", 2)

    async def scenario(redis):
        stuck, quick = Recorder("stuck"), Recorder("quick")
        stuck.ready.clear()
        async with workers(redis, sinks=[stuck, quick]):
            for job in "abcde":
                await alert(redis, job)
                await until(lambda job=job: job in quick.jobs and stuck.jobs)
            stuck.ready.set()
            await until(lambda: "e" in stuck.jobs)
        assert (quick.jobs, stuck.jobs) == (list("abcde"), list("ade"))
        errors = [str(error) for error in await redis.queries.delivery_errors()]
        assert errors == ["alerts did not reach stuck: the outbox dropped 2 changes unread"]

    on_redis(scenario)


def test_a_send_longer_than_the_turn_is_not_repeated(on_redis, monkeypatch):
    monkeypatch.setattr(outbox, "RENEW_S", 0.02)

    async def scenario(redis):
        slow, turn = Recorder("slow"), f"{redis.keys.sink('slow')}:turn"
        slow.ready.clear()
        await alert(redis, "a", "b")
        async with workers(redis, 2, [slow]):
            await until(lambda: slow.jobs)
            await redis.client.pexpire(turn, 10**6)

            async def renewed():
                return 0 < await redis.client.ttl(turn) <= outbox.TURN_S

            await until(renewed)
            slow.ready.set()
            await until(lambda: "b" in slow.jobs)
        assert slow.jobs == ["a", "b"]

    on_redis(scenario)


def test_what_cannot_be_sent_is_recorded_and_blocks_nothing(on_redis, monkeypatch):
    monkeypatch.setattr(outbox, "LOOK_BACK_S", 86_400)

    async def scenario(redis):
        now_s, _ = await redis.client.time()
        for hours, job in [(25, "history"), (7, "stale")]:
            entry = {"v": 1, "change": layout.encode(change(job=job))}
            await redis.client.xadd(redis.keys.outbox, entry, f"{(now_s - hours * 3600) * 1000}-0")
        await redis.client.xadd(redis.keys.outbox, {"v": 2, "change": "{}"})
        await redis.client.xadd(redis.keys.outbox, {"v": 1, "change": "{"})
        await alert(redis, "a", "b")
        sink = Recorder("sink", fails_on="a")
        async with workers(redis, sinks=[sink]):
            await until(lambda: "b" in sink.jobs)
        assert sink.jobs == ["a", "b"]
        expected = ["internal error (KeyError)", "damaged", "upgrade", "unsent for 6.0 h"]
        for error, says in zip(await redis.queries.delivery_errors(), expected, strict=True):
            assert says in error.reason

    on_redis(scenario)


@pytest.mark.parametrize("url", ["hooks.example/secret", "https:///secret", "http://h:secret/"])
def test_a_malformed_webhook_is_refused_without_quoting_it(url):
    with pytest.raises(SettingsError, match="RANKWATCH_SLACK_WEBHOOK") as caught:
        notifier.configured_sinks(embedded(), Settings(slack_webhook=url))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("sink", ["slack_webhook", "alertmanager", "webhook"])
def test_no_sink_starts_with_a_link_that_is_no_url(sink):
    settings = Settings(public_url="rankwatch.example", **{sink: "http://127.0.0.1:1"})
    with pytest.raises(SettingsError, match="RANKWATCH_PUBLIC_URL"):
        notifier.configured_sinks(embedded(), settings)
