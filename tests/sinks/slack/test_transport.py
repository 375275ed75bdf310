import asyncio

import pytest

from lab.slack import FakeSlack
from rankwatch.sinks.delivery.sink import RetryAfter, Sent
from rankwatch.sinks.slack.transport import WebApi, Webhook

MESSAGE = {"channel": "#training-alerts", "text": "hello"}


@pytest.fixture
def slack():
    with FakeSlack() as server:
        yield server


def post(slack):
    settings = slack.bot_settings
    api = WebApi(settings["slack_token"], settings["slack_api_url"])
    message = MESSAGE | {"channel": settings["slack_channel"]}
    return asyncio.run(api.call("chat.postMessage", message)).outcome


@pytest.mark.parametrize(
    "code",
    ["team_added_to_org", "org_login_required", "external_channel_migrating", "update_failed"],
)
def test_errors_that_pass_are_retried(slack, code):
    slack.refuse(code)
    assert post(slack) == RetryAfter(code)


def test_no_proxy_is_honoured(slack, monkeypatch):
    with FakeSlack() as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.webhook_url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert post(slack) == Sent()
        assert asyncio.run(Webhook(slack.webhook_url, "it").post(MESSAGE)).outcome == Sent()
    assert (len(slack.messages), proxy.requests) == (2, [])
