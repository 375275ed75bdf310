"""An HTTP address that takes JSON. Its URL may hold a secret, so no reason quotes it."""

from collections.abc import Mapping
from urllib.parse import quote

import aiohttp
from yarl import URL

from rankwatch import __version__
from rankwatch.errors import SettingsError
from rankwatch.settings import Settings
from rankwatch.sinks.delivery import Outcome, Refused, RetryAfter, Sent

_LONGEST_RETRY_AFTER_S = 3600


def parse_url(text: str, variable: str) -> URL:
    try:
        url = URL(text.strip())  # A secret made from a file often ends in a newline.
        if url.scheme in ("http", "https") and url.host and url.port and " " not in url.host:
            return url
    except ValueError:
        pass
    raise SettingsError(
        f"{variable} is not a URL: write it as http[s]://[USER:PASSWORD@]HOST[:PORT][/PATH], "
        "with the password percent-encoded"
    )


def page_url(settings: Settings, job: str) -> str | None:
    if not settings.public_url:
        return None
    return f"{settings.public_url.strip().rstrip('/')}/#/jobs/{quote(job, safe='')}"


class Endpoint:
    def __init__(self, url: URL, variable: str, timeout_s: float) -> None:
        self._url = url
        self._variable = variable
        self._timeout_s = timeout_s

    async def post(self, body: bytes, headers: Mapping[str, str] | None = None) -> Outcome:
        """Tries once. A redirect is not followed: it would turn the POST into a GET."""
        sent = {"Content-Type": "application/json", "User-Agent": f"rankwatch/{__version__}"}
        try:
            async with aiohttp.request(
                "POST",
                self._url,
                data=body,
                headers={**sent, **(headers or {})},
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=self._timeout_s),
            ) as response:
                return self._outcome(response)
        except TimeoutError:
            return RetryAfter(f"no answer in {self._timeout_s:g} s")
        except (aiohttp.ClientError, OSError) as error:
            return RetryAfter(f"the request failed ({type(error).__name__})")

    def _outcome(self, response: aiohttp.ClientResponse) -> Outcome:
        status = response.status
        if 200 <= status < 300:
            return Sent()
        if status in (408, 425, 429) or status >= 500:
            wait = response.headers.get("Retry-After", "").strip()[:10]
            seconds = min(int(wait), _LONGEST_RETRY_AFTER_S) if wait.isdecimal() else 0
            return RetryAfter(f"HTTP {status}", seconds)
        if status < 400:
            return Refused(f"HTTP {status}; set {self._variable} to where it redirects")
        what = "credentials for" if status in (401, 403) else "address in"
        return Refused(f"HTTP {status}; check the {what} {self._variable}")
