"""Posts alerts to a Slack incoming webhook."""

import logging
import re
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from slack_sdk.webhook import WebhookResponse
from slack_sdk.webhook.async_client import AsyncWebhookClient

from rankwatch.errors import SettingsError
from rankwatch.incidents import Change
from rankwatch.sinks import slack_message
from rankwatch.sinks.delivery import Outcome, Refused, RetryAfter, Sent

TIMEOUT_S = 10

_LONGEST_RETRY_AFTER_S = 3600
_ERROR_CODE = re.compile(r"[a-z_]{1,60}")
_PASSING = {
    "ratelimited",
    "rate_limited",
    "service_unavailable",
    "request_timeout",
    "internal_error",
    "fatal_error",
}
_BAD_BLOCKS = {
    "invalid_blocks",
    "invalid_blocks_format",
    "invalid_payload",
    "msg_blocks_too_long",
    "msg_too_long",
}


class SlackWebhook:
    """Implements `delivery.Sink`."""

    name = "slack"

    def __init__(self, url: str) -> None:
        url = url.strip()  # A secret made from a file often ends in a newline.
        if not _is_url(url):
            raise SettingsError(
                "RANKWATCH_SLACK_WEBHOOK is not a URL: copy it whole from the Slack app's "
                "Incoming Webhooks page"
            )
        # slack_sdk logs the URL, which is the credential, so it gets a logger that goes nowhere.
        silent = logging.Logger("slack_sdk", level=logging.CRITICAL + 1)
        self._client = AsyncWebhookClient(url, TIMEOUT_S, logger=silent, retry_handlers=[])

    async def send(self, change: Change) -> Outcome:
        payload = slack_message.render(change)
        try:
            response = await self._client.send_dict(payload)
            if _code(response) in _BAD_BLOCKS:
                response = await self._client.send_dict(_without_blocks(payload))
        except TimeoutError:
            return RetryAfter(f"no answer in {TIMEOUT_S} s")
        except (aiohttp.ClientError, OSError, UnicodeDecodeError) as error:
            # Only the class is named, since aiohttp's messages quote the URL.
            return RetryAfter(f"the request failed ({type(error).__name__})")
        return _outcome(response)


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _without_blocks(payload: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in payload.items() if key != "blocks"}


def _code(response: WebhookResponse) -> str:
    """Slack's error code. Any other body is left out: a proxy's error page may quote the URL."""
    body = (response.body or "").strip()
    return body if _ERROR_CODE.fullmatch(body) else ""


def _outcome(response: WebhookResponse) -> Outcome:
    status, code = response.status_code, _code(response)
    reason = f"HTTP {status} {code}".rstrip()
    if status in (408, 429) or status >= 500 or code in _PASSING:
        return RetryAfter(reason, _retry_after_s(response))
    # A wrong URL or a proxy's login can lead to a web page, whose 200 means nothing was posted.
    if 200 <= status < 300 and not (response.body or "").lstrip().startswith("<"):
        return Sent()
    return Refused(f"{reason}; check RANKWATCH_SLACK_WEBHOOK and the channel that it posts to")


def _retry_after_s(response: WebhookResponse) -> int:
    value = str(response.headers.get("Retry-After", "")).strip()
    return min(int(value), _LONGEST_RETRY_AFTER_S) if value.isdecimal() else 0
