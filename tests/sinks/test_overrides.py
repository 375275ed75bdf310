import asyncio

import pytest

from rankwatch.errors import SettingsError
from rankwatch.settings import Settings
from rankwatch.sinks.redis import overrides as module
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.overrides import Overrides
from rankwatch.streams.runner.memory import LocalAgents
from rankwatch.streams.runner.stages import Observers
from scripts.localservices import Redis
from tests.sinks.samples import until
from tests.support.live_job import later, stuck_job


def test_running_agents_follow_a_change(on_redis, monkeypatch):
    async def scenario(it):
        person, overrides = Overrides(it.client, it.settings), Overrides(it.client, it.settings)
        await person.set("stu*", {"stall_min_s": 400})
        await overrides.refresh()
        changes, reports = [], []
        observers = Observers(changes.append, reports.extend)
        agents = LocalAgents(it.settings, it.store, observers, overrides.rules_for)
        batch = stuck_job(idle_s=30)

        async def feed():
            await agents.feed([batch])
            while True:
                await agents.feed([later(batch, 30)])
                await asyncio.sleep(0.1)

        work = (agents.run(), overrides.refresh_forever(), feed())
        tasks = [asyncio.create_task(each) for each in work]
        await until(lambda: len(reports) >= 3)
        assert changes == []
        await person.unset("stu*")
        await until(lambda: changes)
        assert (changes[0].incident.kind, changes[0].incident.culprits) == ("hang", [1])
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    monkeypatch.setattr(module, "REFRESH_S", 0.05)
    on_redis(scenario)


def test_redis_outranks_the_settings_and_edits_at_once_all_count(on_redis):
    async def scenario(it):
        overrides = Overrides(it.client, it.settings)
        assert overrides.rules_for("a").silence_s == 20
        edits = {"silence_s": 30, "history_s": 40, "crash_hold_s": 50}
        await asyncio.gather(*(overrides.set("*", {key: edits[key]}) for key in edits))
        await overrides.load()
        rules = overrides.rules_for("a")
        assert {key: getattr(rules, key) for key in edits} == edits
        assert rules.stall_min_s == 9

    on_redis(scenario, job_rules=({"jobs": "a", "silence_s": 20, "stall_min_s": 9},))


@pytest.mark.parametrize(
    "data", [b"\xff", b'{"v":2,"rules":{}}', b'{"v":1,"rules":{"silence_s":-1}}', b'{"v":1}']
)
def test_an_unusable_pattern_is_reported_and_spares_the_others(on_redis, data, caplog):
    async def scenario(it):
        overrides = Overrides(it.client, it.settings)
        await overrides.set("*", {"history_s": 1})
        await it.client.hset(f"{it.settings.prefix}:rules", "a*", data)
        await overrides.refresh()
        assert overrides.rules_for("a").history_s == 1
        await overrides.unset("a*")
        await overrides.refresh()
        assert overrides.problems == []

    on_redis(scenario)
    assert "the thresholds for a*" in caplog.text


def test_the_patterns_are_bounded(on_redis, monkeypatch):
    async def scenario(it):
        overrides = Overrides(it.client, it.settings)
        await overrides.set("a", {"history_s": 1})
        await overrides.set("a", {"history_s": 2})
        with pytest.raises(SettingsError, match="unset one first"):
            await overrides.set("b", {"history_s": 1})

    monkeypatch.setattr(module, "MAX_PATTERNS", 1)
    on_redis(scenario)


def test_an_outage_keeps_the_last_thresholds():
    async def scenario(server):
        settings = Settings(redis=server.url)
        async with connect(settings) as client:
            overrides = Overrides(client, settings)
            await overrides.set("*", {"history_s": 1})
            await overrides.refresh()
            server.kill()
            await overrides.refresh()
            assert overrides.rules_for("new").history_s == 1

    with Redis() as server:
        asyncio.run(scenario(server))
