import re

import pytest

from rankwatch.errors import FormatError
from rankwatch.sinks.redis.queries import JobPage, Page
from rankwatch.status import JOB_STATES, RankStatus
from tests.sinks.samples import change, report, until


def test_jobs_come_most_urgent_first_in_pages(on_redis):
    async def scenario(redis):
        await redis.publish(*(report(f"job-{n:03}", JOB_STATES[n % 8]) for n in range(120)))
        await redis.publish(report("job-000", "finished"))
        pages = [await redis.queries.jobs(offset) for offset in (0, 50, 100, 150)]
        assert [(len(p.items), p.total) for p in pages] == [(n, 120) for n in (50, 50, 20, 0)]
        order = [(JOB_STATES.index(job.state), job.job) for page in pages for job in page.items]
        assert order == sorted(set(order))
        assert order[0] == (0, "job-008")
        states = dict.fromkeys(JOB_STATES, 15) | {"hung": 14, "finished": 16}
        assert await redis.queries.jobs(limit=0) == JobPage([], 120, states)
        for state in JOB_STATES:
            wanted = [job for page in pages for job in page.items if job.state == state]
            for offset, limit in [(0, 50), (3, 4), (13, 9), (40, 5), (0, 0)]:
                page = await redis.queries.jobs(offset, limit, state)
                assert page == JobPage(wanted[offset : offset + limit], len(wanted), states)

    on_redis(scenario)


def test_any_job_name_is_safe_in_a_key(on_redis):
    names = ["a", "a:ranks", "a%3Aranks", "*", "{x} y\r\n", "名" * 256, "名" * 255 + "x", ""]

    async def scenario(redis):
        reports = [report(name, spans=2**70) for name in names]
        reports[0].status.incidents = [change().incident]
        await redis.publish(*reports)
        assert [await redis.queries.job(name) for name in names] == [r.status for r in reports]
        assert {job.job for job in (await redis.queries.jobs()).items} == set(names)
        for key in await redis.all_keys():
            assert re.fullmatch(rb"[\w:%+.~-]{1,250}", key)

    on_redis(scenario)


def test_an_unknown_job_is_empty(on_redis):
    async def scenario(redis):
        assert await redis.queries.job("\udcff") is None
        assert await redis.queries.ranks("nope") == Page([], 0)
        assert await redis.queries.notable_ranks("nope", 5) == []
        assert await redis.queries.jobs() == JobPage([], 0, dict.fromkeys(JOB_STATES, 0))
        assert await redis.queries.delivery_errors() == []

    on_redis(scenario)


def test_a_large_job_is_paged_by_rank_and_shows_its_culprit_first(on_redis):
    async def scenario(redis):
        large = report(world=16_384)
        large.ranks[16_000].state = "culprit"
        large.ranks[700].state = "waiting"
        large.ranks[9000].excess = 0.2
        large.ranks.append(RankStatus(rank=None, host="node-x", state="running"))
        table = list(large.ranks)
        large.ranks.reverse()
        await redis.publish(large)
        for offset, limit in [(0, 1), (250, 600), (256, 256), (16_380, 50), (10**9, 5), (3, 0)]:
            page = await redis.queries.ranks("llama-70b", offset, limit)
            assert page == Page(table[offset : offset + limit], 16_385)
        notable = await redis.queries.notable_ranks("llama-70b", 4)
        assert [row.rank for row in notable] == [16_000, 700, 9000, 0]

        await redis.publish(report(world=2))
        assert await redis.queries.ranks("llama-70b") == Page(table[:2], 2)
        assert not await redis.client.hexists(redis.keys.job("llama-70b"), "ranks:1")

    on_redis(scenario)


def test_an_expired_job_leaves_the_list_without_a_worker(on_redis):
    async def scenario(redis):
        await redis.publish(report("old", "hung"), report("new"))
        await redis.client.pexpire(redis.keys.job("old"), 1)
        await redis.client.zadd(redis.keys.job_expiry, {"old": 1})

        async def gone():
            return await redis.queries.job("old") is None

        await until(gone)
        page = await redis.queries.jobs(limit=1)
        assert (page.items, page.total, page.states["hung"]) == ([report("new").status], 1, 0)

    on_redis(scenario)


@pytest.mark.parametrize(
    ("field", "value", "says"), [("v", 2, "upgrade"), ("status", "{", "damaged")]
)
def test_unreadable_state_is_a_clear_error(on_redis, field, value, says):
    async def scenario(redis):
        await redis.publish(report())
        await redis.client.hset(redis.keys.job("llama-70b"), field, value)
        with pytest.raises(FormatError, match=says):
            await redis.queries.jobs()

    on_redis(scenario)


def test_a_history_has_the_version_of_its_job(on_redis):
    async def scenario(redis):
        await redis.publish(report())
        await redis.client.hset(redis.keys.job("llama-70b"), "v", 2)
        with pytest.raises(FormatError, match="upgrade"):
            await redis.queries.history("llama-70b")

    on_redis(scenario)
