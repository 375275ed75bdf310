"""An incident as a Slack message, for someone who has just been woken.

All text is `plain_text`, so nothing in a trace can format, link or mention. The budgets below keep
each block within its own limit, and their sum well under the 13,000 characters that Slack refuses.
"""

import html
from typing import Any

from rankwatch.incidents import Change, Incident
from rankwatch.ranks import format_ranks, name_ranks
from rankwatch.text import printable
from rankwatch.units import counted, duration

Block = dict[str, Any]

_HEADER_CHARS = 150
_NAME_CHARS = 64
_PARAGRAPH_CHARS = 700
_FIELD_CHARS = 240
_EVIDENCE_CHARS = 300
_EVIDENCE_LINES = 6
_LISTED_NAMES = 3

_MARKS = {"critical": "🔴", "warning": "🟠"}
_LEADS = {"escalate": "Escalated", "update": "Updated", "resolve": "Resolved"}
_OUTCOMES = {
    "recovered": "The job recovered",
    "restarted": "The job was restarted",
    "stopped": "The job stopped",
}


def render(change: Change) -> dict[str, Any]:
    incident = change.incident
    title = _title(change)
    if change.event == "resolve":
        lead = _ending(incident)
        details = [_paragraph(f"It was: {incident.summary}"), _facts(incident)]
    else:
        lead = incident.summary or title
        details = [_facts(incident), *_evidence(incident), *_next_step(incident)]
    header = {"type": "header", "text": _plain(_fit(title, _HEADER_CHARS))}
    return {
        # What a phone's notification shows, and all that is left if Slack refuses the blocks.
        "text": f"{_fit(title, _PARAGRAPH_CHARS)}. {_fit(lead, _PARAGRAPH_CHARS)}",
        "blocks": [header, _paragraph(lead), *details, _footer(incident)],
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _title(change: Change) -> str:
    """Such as `🟠 Hang in llama-70b: rank 3 on node-1`."""
    incident = change.incident
    kind = incident.kind.replace("_", " ")
    lead = _LEADS.get(change.event)
    verdict = f"{lead}: {kind}" if lead else kind.capitalize()
    mark = "✅" if change.event == "resolve" else _MARKS.get(incident.severity, "🔵")
    ranks = name_ranks(incident.culprits) if incident.culprits else ""
    blamed = " on ".join(filter(None, [ranks, _names(incident.hosts)]))
    title = f"{mark} {verdict} in {_short(incident.job)}"
    return f"{title}: {blamed}" if blamed else title


def _ending(incident: Incident) -> str:
    ending = _OUTCOMES.get(incident.outcome or "", "The incident ended")
    if incident.resolved_ns is None or incident.resolved_ns <= incident.started_ns:
        return f"{ending}."
    return f"{ending} after {duration(incident.resolved_ns - incident.started_ns)}."


def _facts(incident: Incident) -> Block:
    waiting = incident.waiting if incident.is_open else []
    facts = {
        "Job": incident.job,
        "Rank": format_ranks(incident.culprits) or "none singled out",
        "Host": _names(incident.hosts),
        "Pod": _names(incident.pods),
        "Namespace": incident.namespace,
        "Device": _names(incident.devices),
        "Waiting": counted(len(waiting), "rank") if waiting else "",
        "Cost so far" if incident.is_open else "Cost": _cost(incident.gpu_seconds_lost),
    }
    fields = [_fit(f"{label}: {fact}", _FIELD_CHARS) for label, fact in facts.items() if fact]
    return {"type": "section", "fields": [_plain(field) for field in fields]}


def _cost(gpu_seconds: float) -> str:
    if gpu_seconds >= 3600:
        return f"{gpu_seconds / 3600:,.1f} GPU-hours"
    if gpu_seconds >= 120:
        return f"{gpu_seconds / 60:.1f} GPU-minutes"
    return f"{gpu_seconds:.1f} GPU-seconds" if gpu_seconds > 0 else ""


def _evidence(incident: Incident) -> list[Block]:
    lines = [f"• {_fit(line, _EVIDENCE_CHARS)}" for line in incident.evidence[:_EVIDENCE_LINES]]
    if hidden := len(incident.evidence) - len(lines):
        lines.append(f"• and {hidden:,} more in rankwatch status")
    return [{"type": "section", "text": _plain("\n".join(lines))}] if lines else []


def _next_step(incident: Incident) -> list[Block]:
    return [_paragraph(f"Next step: {incident.advice}")] if incident.advice else []


def _footer(incident: Incident) -> Block:
    text = f"{incident.severity} · attempt {incident.attempt} · incident {incident.id}"
    return {"type": "context", "elements": [_plain(_fit(text, _HEADER_CHARS))]}


def _names(names: list[str]) -> str:
    listed = ", ".join(_short(name) for name in names[:_LISTED_NAMES])
    hidden = len(names) - _LISTED_NAMES
    return f"{listed} and {hidden:,} more" if hidden > 0 else listed


def _short(name: str) -> str:
    """Cut in the middle, since generated names differ at their ends."""
    if len(name) <= _NAME_CHARS:
        return name
    return f"{name[: _NAME_CHARS // 2]}…{name[1 - _NAME_CHARS // 2 :]}"


def _paragraph(text: str) -> Block:
    return {"type": "section", "text": _plain(_fit(text, _PARAGRAPH_CHARS))}


def _plain(escaped: str) -> Block:
    return {"type": "plain_text", "text": escaped, "emoji": False}


def _fit(text: str, most: int) -> str:
    """`text` on one line and escaped, in `most` characters, never cut inside an escape."""
    escaped = html.escape(printable(text[: most + 1]), quote=False)
    if len(escaped) <= most:
        return escaped
    cut = escaped[: most - 1]
    if cut.rfind("&") > cut.rfind(";"):
        cut = cut[: cut.rfind("&")]
    return f"{cut}…"
