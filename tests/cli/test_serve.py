import re
import socket
from urllib.request import urlopen

import orjson
import pytest

from lab.playback import DATA, Playback
from lab.processes import wait_until


@pytest.fixture
def hung(tmp_path):
    """The folder of a job that has just hung."""
    playback = Playback(DATA / "stuck-3d", tmp_path / "traces")
    playback.start(skip_s=playback.lead_s + 5)
    yield tmp_path / "traces"
    playback.stop()


def url_of(process):
    return wait_until(lambda: re.search(r"serving on (\S+)", process.err), what="the server")[1]


def get(url):
    with urlopen(url, timeout=60) as response:
        return response.read()


def test_serve_shows_what_a_watch_publishes_and_stops_on_a_signal(
    spawn, redis_server, prefix, hung
):
    env = {"RANKWATCH_REDIS": redis_server.url, "RANKWATCH_PREFIX": prefix}
    spawn("watch", hung, "--job", "team/llama", env=env)
    server = spawn("serve", "--listen", ":0", env=env)
    url = url_of(server)
    assert url.startswith("http://127.0.0.1:")
    wait_until(lambda: orjson.loads(get(f"{url}/api/v1/jobs?state=hung"))["total"], what="the hang")
    job = orjson.loads(get(f"{url}/api/v1/jobs/team%2Fllama"))
    assert [i["culprits"] for i in job["incidents"] if i["kind"] == "hang"] == [[6]]
    assert server.stop() == 0


def test_watch_serves_without_any_service_and_reports_its_own_health(spawn, hung):
    watch = spawn("watch", hung, "--listen", "127.0.0.1:0")
    url = url_of(watch)
    for line in (b'rankwatch_jobs{state="hung"} 1.0', b"rankwatch_workers 1.0"):
        wait_until(lambda line=line: line in get(f"{url}/metrics"), what=line)
    assert watch.stop() == 0


def test_a_port_in_use_is_one_line_and_exit_2(spawn, redis_server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = spawn("serve", "--listen", f"127.0.0.1:{port}", "--redis", redis_server.url)
        assert server.wait(60) == 2
    (line,) = server.err.splitlines()
    assert "already in use" in line and "--listen" in line


@pytest.mark.parametrize("command", [["serve"], ["watch", "traces"]])
def test_beyond_loopback_a_server_needs_a_token_or_the_word_that_it_has_none(
    spawn, redis_server, command
):
    server = spawn(*command, "--listen", "0.0.0.0:0", env={"RANKWATCH_REDIS": redis_server.url})
    assert server.wait(60) == 2
    assert "RANKWATCH_API_TOKEN, or RANKWATCH_API_IS_OPEN" in server.err
