import asyncio

import pytest

from rankwatch.sinks.redis import handover
from rankwatch.sinks.redis.silences import Silences
from tests.sinks.samples import change, until
from tests.sinks.watching import notes, watching
from tests.support.alerting import real_only
from tests.support.alerting import short_waits as short_waits
from tests.support.alerting import slack as slack

pytestmark = real_only


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(handover, "BEAT_S", 0.02)


def test_the_next_watch_closes_what_a_killed_one_left_in_its_own_thread(on_redis, slack):
    async def scenario(redis):
        await Silences(redis.client, redis.settings).add("quiet", 3600)
        async with watching(redis, change(), change(id="i-2", job="quiet")):
            await until(lambda: notes(redis))

        async def all_closed():
            return not await notes(redis)

        async with watching(redis):
            await until(all_closed)
        assert [i.outcome for i in (await redis.queries.incidents()).items] == ["unwatched"] * 2
        assert (await redis.queries.job("llama-70b")).state == "no_signal"
        assert {r.state for r in (await redis.queries.ranks("quiet")).items} == {"unobserved"}

    on_redis(scenario, **slack.bot_settings)
    parent, reply = slack.messages
    assert parent.text.startswith("⚪ No longer watched: hang in llama-70b")
    assert reply.thread_ts == parent.ts and "may still be in trouble" in reply.text


def test_a_living_watch_and_one_of_other_paths_are_left_alone(on_redis, slack):
    async def scenario(redis):
        async with watching(redis, change(id="far", job="far"), path="/other"):
            await until(lambda: notes(redis))
        async with watching(redis, change()):
            await until(lambda: len(slack.messages) == 2)
            async with watching(redis) as second:
                await asyncio.sleep(4 * handover.DEAD_AFTER_BEATS * handover.BEAT_S)
                await second.close()
        assert [i.is_open for i in (await redis.queries.incidents()).items] == [True, True]

    on_redis(scenario, **slack.bot_settings)
    assert [message.earlier for message in slack.messages] == [[], []]


def test_what_cannot_be_sent_at_exit_is_left_for_the_next_watch(on_redis, slack, monkeypatch):
    async def scenario(redis):
        async with watching(redis, change()) as run:
            await until(lambda: notes(redis))
            slack.outage = True
            with monkeypatch.context() as patch:
                patch.setattr(handover, "DELIVER_S", 0.05)
                await run.close()
        slack.outage = False
        async with watching(redis):
            await until(lambda: "No longer watched" in slack.messages[0].text)

    on_redis(scenario, **slack.bot_settings)
