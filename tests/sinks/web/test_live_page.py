"""The live page in Chromium, against the real server."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from msgspec.structs import replace

from lab.playback import DATA, Playback
from lab.processes import wait_until
from rankwatch.settings import Settings
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.redis.ledger import Ledger
from rankwatch.sinks.redis.silences import Silences
from rankwatch.sinks.redis.store import RedisStore
from rankwatch.units import SECOND
from tests.sinks.samples import marked
from tests.support.browser import MARKUP
from tests.support.browser import browser as browser
from tests.support.browser import new_tab as new_tab
from tests.support.timeline import running


def address_of(process):
    found = wait_until(lambda: re.search(r"serving on (\S+)", process.err), what="the server")
    return f"{found[1]}/"


class Site:
    """`rankwatch serve`, with the test in the place of the workers."""

    def __init__(self, spawn, settings):
        self._spawn, self._settings = spawn, settings

    def run(self, *arguments, **env):
        where = {"RANKWATCH_REDIS": self._settings.redis, "RANKWATCH_PREFIX": self._settings.prefix}
        return self._spawn(*arguments, env=where | env)

    def start(self, listen="127.0.0.1:0", **env):
        self.server = self.run("serve", "--listen", listen, **env)
        self.url = address_of(self.server)

    def publish(self, timeline, *names, age_s=0):
        (report,) = timeline.judge.reports(timeline.now, force=True)
        now_ns = time.time_ns() - age_s * SECOND
        statuses = [replace(report.status, job=name, updated_ns=now_ns) for name in names]

        async def write(client):
            lease = await RedisStore(client, self._settings).claim("detect", 0)
            await lease.publish([replace(report, status=status) for status in statuses])

        self._on_redis(write)

    def silence(self, pattern, reason):
        self._on_redis(lambda client: Silences(client, self._settings).add(pattern, 3600, reason))

    def mark(self, incident, node):
        self._on_redis(lambda client: marked(Ledger(client, self._settings), incident, node))

    def _on_redis(self, work):
        async def write():
            async with connect(self._settings) as client:
                await work(client)

        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, write()).result()


@pytest.fixture
def site(spawn, redis_server, prefix):
    return Site(spawn, Settings(redis=redis_server.url, prefix=prefix))


def hurried(tab):
    """The page polls five times as often. The first test keeps its real pace."""
    tab.page.add_init_script(
        "{ const set = setTimeout; setTimeout = (run, ms, ...rest) => set(run, ms / 5, ...rest); }"
    )
    return tab


def hung(rank=3):
    job = running(8)
    job.stall(rank)
    job.wait(10)
    return job


def test_a_hang_in_trace_files_appears_without_a_reload(spawn, new_tab, tmp_path):
    playback = Playback(DATA / "stuck-3d", tmp_path)
    url = address_of(spawn("watch", tmp_path, "--job", MARKUP, "--listen", "127.0.0.1:0"))
    tab = new_tab()
    tab.page.goto(url)
    tab.wait_for(".calm", "No jobs yet")

    playback.start(skip_s=playback.lead_s)
    try:
        tab.wait_for(".blamed", "rank 6")
        assert tab.text(".jobs strong") == MARKUP
        tab.page.locator(".jobs a").press("Enter")
        tab.wait_for(".marked .strip .level-C")
    finally:
        playback.stop()

    assert (tab.text("h1"), tab.text(".fact.rank dd")) == (MARKUP, "6")
    assert "rank 6" in tab.text(".waits .root")
    assert tab.page.locator("img").count() == 0
    assert tab.requests.count(url) == 1
    assert all(request.startswith(url) for request in tab.requests)
    assert tab.errors == []


def test_the_verdict_shows_its_actions_as_text(site, new_tab):
    job = hung()
    (report,) = job.judge.reports(job.now, force=True)
    site.publish(job, report.status.job)
    site.mark(report.status.incidents[-1], MARKUP)
    site.start()
    tab = new_tab()
    tab.page.goto(f"{site.url}#/jobs/{quote(report.status.job, safe='')}")
    tab.wait_for(".verdict .actions", "Done cordon")
    assert MARKUP in tab.text(".verdict .actions")
    assert (tab.page.locator("img").count(), tab.errors) == (0, [])


def test_updates_keep_the_readers_place(site, new_tab):
    job = running(8)
    site.publish(job, "llama")
    site.start()
    tab = hurried(new_tab(height=400))
    tab.page.goto(f"{site.url}#/jobs/llama")
    tab.wait_for(".calm", "No fault found")

    job.stall(3)
    job.wait(10)
    site.publish(job, "llama")
    tab.wait_for(".fact.host", "node-1")
    tab.wait_for(".marked", "culprit: no call")
    assert tab.page.title().startswith("hung · node-1 · rank 3")
    tab.page.locator(".incidents summary").press("Enter")
    tab.page.evaluate("getSelection().selectAllChildren(document.querySelector('.host dd'))")
    place = """() => [
        getSelection().toString(),
        document.activeElement.tagName,
        document.querySelector('.incidents details').open,
        Math.round(document.activeElement.getBoundingClientRect().top),
    ]"""
    before = tab.page.evaluate(place)
    assert before[:3] == ["node-1", "SUMMARY", True]

    job.wait(60)
    site.publish(job, "llama")
    tab.wait_for(".verdict h2", "critical")
    assert tab.page.evaluate(place) == before
    assert tab.page.evaluate("scrollY") > 0


def test_it_says_when_data_is_stale_or_the_server_is_lost_and_recovers(site, new_tab):
    job = hung()
    site.publish(job, "a/b", age_s=600)
    site.start()
    tab = hurried(new_tab())
    tab.page.goto(f"{site.url}#/jobs/{quote('a/b', safe='')}")
    tab.wait_for("#trouble", "Stale")

    site.server.stop()
    tab.wait_for("#trouble", "does not answer")
    assert (tab.text("#freshness"), tab.text(".fact.rank dd")) == ("Not live", "3")

    site.publish(job, "a/b")
    site.start(listen=site.url.split("/")[2])
    tab.wait_for("#freshness", re.compile("^Live"))
    assert tab.text("#trouble") == ""


def test_jobs_are_paged_and_filtered_behind_a_login(site, new_tab):
    site.publish(running(), *(f"job-{number:03}" for number in range(120)))
    site.publish(hung(), "zebra")
    site.start(RANKWATCH_API_TOKEN="sesame")
    tab = new_tab(http_credentials={"username": "any", "password": "sesame"})
    tab.page.goto(site.url)
    assert (tab.text(".jobs strong"), tab.text(".blamed")) == ("zebra", "node-1 · rank 3")

    tab.page.get_by_role("link", name="running 120").click()
    tab.wait_for("nav", "1-100 of 120")
    tab.page.get_by_role("link", name="Next").click()
    tab.wait_for("nav", "101-120 of 120")
    assert tab.text(".jobs strong") == "job-100"

    tab.page.goto(f"{site.url}#/jobs/100%")
    tab.wait_for(".calm", "No job is named 100%")


def test_a_job_shows_the_silences_that_cover_it(site, new_tab):
    site.publish(hung(), "sweep-3.a")
    for pattern in ("sweep-[0-4].*", "sweep-[!0-4]*"):
        site.silence(pattern, MARKUP)
    site.start()
    tab = new_tab()
    tab.page.goto(f"{site.url}#/jobs/sweep-3.a")
    assert tab.text(".silence").endswith(MARKUP)
    assert tab.page.locator(".silence strong").all_text_contents() == ["sweep-[0-4].*"]
