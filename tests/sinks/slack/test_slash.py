import asyncio
import time
from urllib.parse import urlencode

import pytest

from lab.slack import Message, refusal_of, signed
from rankwatch.settings import Settings
from rankwatch.sinks.redis.connection import embedded
from rankwatch.sinks.redis.queries import Queries
from rankwatch.sinks.slack.slash import answer_command
from tests.sinks.samples import change, report

SECRET = "not-a-real-secret"
BODY = b"command=%2Frankwatch&text="


def answer(headers, body=BODY, secret=SECRET, connected=True):
    client, settings = embedded(), Settings(slack_signing_secret=secret)
    client.connection_pool.connection_kwargs["server"].connected = connected
    return asyncio.run(answer_command(Queries(client, settings), settings, headers, body))


def test_it_lists_jobs_or_shows_one_and_pings_nobody(on_redis):
    async def scenario(redis):
        async def ask(text):
            body = urlencode({"command": "/rankwatch", "text": text}).encode()
            headers = {name.lower(): value for name, value in signed(SECRET, body).items()}
            status, payload = await answer_command(redis.queries, redis.settings, headers, body)
            assert (status, refusal_of(payload), Message(payload, 0).pings) == (200, None, [])
            return Message(payload, 0).text

        hung = report("<!channel>", "hung")
        hung.status.incidents = [change(job="<!channel>", advice="Drain node-1.").incident]
        lease = await redis.store.claim("detect", 0)
        await lease.publish([hung, *(report(f"job-{n}") for n in range(20))])
        listing = (await ask("")).splitlines()
        assert (listing[2], listing[-1]) == ("• &lt;!channel&gt;: hung.", "and 6 more")
        assert "Next step: Drain node-1." in await ask("&lt;!channel&gt;")
        assert "job-3: running, 4 of 4 ranks seen." in await ask(" job-3 ")
        assert "No job is named @here" in await ask("@here")

    on_redis(scenario, slack_signing_secret=SECRET)


@pytest.mark.parametrize(
    "request_",
    [
        lambda: (signed("another secret", BODY), BODY),
        lambda: (signed(SECRET, BODY), BODY + b"x"),
        lambda: (signed(SECRET, BODY, int(time.time()) - 400), BODY),
        lambda: (signed(SECRET, BODY, int(time.time()) + 400), BODY),
        lambda: (signed(SECRET, BODY, "soon"), BODY),
        lambda: (signed(SECRET, BODY, "9" * 400), BODY),
        lambda: (signed(SECRET, BODY) | {"X-Slack-Signature": "v0=é"}, BODY),
        lambda: (signed(SECRET, b"\xff"), b"\xff"),
        lambda: ({}, BODY),
    ],
)
def test_a_wrong_stale_or_malformed_signature_is_refused(request_):
    status, body = answer(*request_())
    assert (status, list(body)) == (401, ["v", "error"])


def test_without_a_secret_it_is_off():
    assert answer(signed("", BODY), secret=None)[0] == 404


def test_without_redis_the_user_is_told():
    status, body = answer(signed(SECRET, BODY), connected=False)
    assert status == 200 and "rankwatch doctor" in body["text"]
