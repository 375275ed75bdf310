"""Turns the Slack settings into routes, and refuses those that cannot work."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.errors import SettingsError
from rankwatch.incidents import Change
from rankwatch.settings import Settings, SlackRoute
from rankwatch.sinks.delivery.endpoint import checked_public_url, is_url
from rankwatch.sinks.redis.silences import matches

_MOST_MENTIONS = 20
_MENTIONS = [
    (re.compile(r"<!(here|channel|everyone)>|@?(here|channel|everyone)"), "<!{}>"),
    (re.compile(r"<@([UW][A-Z0-9]{2,30})>|@?([UW][A-Z0-9]{8,30})"), "<@{}>"),
    (re.compile(r"<!subteam\^(S[A-Z0-9]{2,30})>|@?(S[A-Z0-9]{8,30})"), "<!subteam^{}>"),
]


class Match(NamedTuple):
    """The incidents that a route asks for."""

    jobs: str = "*"
    domain: str | None = None

    def __str__(self) -> str:
        return f"{self.jobs}, {self.domain}" if self.domain else self.jobs

    def holds(self, job: str, domain: str) -> bool:
        return self.domain in (None, domain) and matches(self.jobs, job)

    def hides(self, later: "Match") -> bool:
        return self.jobs in ("*", later.jobs) and self.domain in (None, later.domain)


@dataclass(frozen=True, slots=True)
class Route:
    """Has a channel for the bot, or else a webhook."""

    name: str
    match: Match
    earlier: tuple[Match, ...]
    """Those of the routes that take their incidents first."""
    channel: str
    webhook: str = field(repr=False)
    webhook_setting: str
    mention: str

    def serves(self, change: Change) -> bool:
        job = change.incident.job
        return any(
            self.match.holds(job, domain) and not any(m.holds(job, domain) for m in self.earlier)
            for domain in (change.incident.domain, *change.earlier_domains)
        )


def routes(settings: Settings) -> list[Route]:
    """In order, with the default last. Raises SettingsError."""
    patterns = tuple(Match(route.jobs, route.domain) for route in settings.slack_routes)
    found = [
        _route(route, patterns[:place], settings)
        for place, route in enumerate(settings.slack_routes)
    ]
    if _clean(settings.slack_channel) or _clean(settings.slack_webhook):
        found.append(_default(settings, "slack", Match(), patterns, None))
    if bot_token(settings) and not found:
        raise SettingsError("RANKWATCH_SLACK_TOKEN has no channel: set RANKWATCH_SLACK_CHANNEL")
    if found:
        checked_public_url(settings)
    return found


def bot_token(settings: Settings) -> str:
    token = _clean(settings.slack_token)
    if not re.fullmatch(r"[!-~]*", token):
        raise SettingsError(
            "RANKWATCH_SLACK_TOKEN is not a token: copy the Bot User OAuth Token (xoxb-…) from "
            "the Slack app's OAuth & Permissions page"
        )
    if token and not is_url(settings.slack_api_url):
        raise SettingsError("RANKWATCH_SLACK_API_URL is not a URL: unset it to use Slack's own")
    return token


def _route(route: SlackRoute, earlier: tuple[Match, ...], settings: Settings) -> Route:
    match = Match(route.jobs, route.domain)
    name, where = f"slack[{match}]", f"the Slack route for {str(match)!r}"
    channel, webhook = _clean(route.channel), _clean(route.webhook)
    if any(other.hides(match) for other in earlier) or not route.jobs:
        raise SettingsError(f"no job can reach {where}: remove it, or move it up in slack_routes")
    if channel and webhook:
        raise SettingsError(f"{where} has a channel and a webhook: keep one")
    if not channel and not webhook:
        if not _clean(settings.slack_channel) and not _clean(settings.slack_webhook):
            raise SettingsError(f"{where} leads nowhere: give it a channel or a webhook")
        return _default(settings, name, match, earlier, route.mention)
    mention = _mention(settings, route.mention, name)
    found = Route(name, match, earlier, channel, webhook, f"the webhook of {where}", mention)
    return _checked(found, settings, f"the channel of {where}")


def _default(
    settings: Settings, name: str, match: Match, earlier: tuple[Match, ...], mention: str | None
) -> Route:
    channel, webhook = _clean(settings.slack_channel), _clean(settings.slack_webhook)
    if webhook and not bot_token(settings):
        channel = ""  # A webhook's channel is fixed.
    mention = _mention(settings, mention, name)
    found = Route(name, match, earlier, channel, webhook, "RANKWATCH_SLACK_WEBHOOK", mention)
    return _checked(found, settings, "RANKWATCH_SLACK_CHANNEL")


def _checked(route: Route, settings: Settings, channel_setting: str) -> Route:
    if route.channel and not bot_token(settings):
        raise SettingsError(f"{channel_setting} needs a bot token: set RANKWATCH_SLACK_TOKEN")
    if not route.channel and not is_url(route.webhook):
        raise SettingsError(
            f"{route.webhook_setting} is not a URL: copy it whole from the Slack app's "
            "Incoming Webhooks page"
        )
    return route


def _mention(settings: Settings, own: str | None, name: str) -> str:
    text = (settings.slack_mention or "") if own is None else own
    where = "RANKWATCH_SLACK_MENTION" if own is None else f"the mention of {name}"
    words = text.replace(",", " ").split()
    if len(words) > _MOST_MENTIONS:
        raise SettingsError(f"{where} names more than {_MOST_MENTIONS}: use a user group")
    return " ".join(_spell_mention(word, where) for word in words)


def _spell_mention(word: str, where: str) -> str:
    for pattern, form in _MENTIONS:
        if match := pattern.fullmatch(word):
            return form.format(match[1] or match[2])
    raise SettingsError(
        f"{where} holds {word!r}, which would notify nobody: use @here, @channel, or the ID of a "
        "member (U…) or a user group (S…)"
    )


def _clean(value: str | None) -> str:
    """A secret made from a file often ends in a newline."""
    return (value or "").strip()
