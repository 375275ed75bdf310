"""Incidents, and the changes to them that sinks hear of."""

from typing import Literal

import msgspec

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
"""In rising order."""

BREAKER = "breaker"
"""The kind of the action that records a trip of the breaker. A reset undoes it."""


class Wait(msgspec.Struct):
    """One link in the chain of waits: `ranks` wait in `call` for `waits_for`."""

    ranks: list[int]
    call: str
    waits_for: list[int]


class Stack(msgspec.Struct):
    """Ranks that are at the same place in their code."""

    ranks: list[int]
    frames: list[str]
    """Innermost first, each as `path:line in function`."""


class HardwareEvidence(msgspec.Struct, kw_only=True):
    """A fault of a machine, on which an incident rests."""

    host: str
    device: str | None = None
    """A GPU's UUID or PCI address, or a port."""
    code: str
    text: str


class Action(msgspec.Struct, kw_only=True):
    """Something that rankwatch did about an incident, or would have done."""

    id: str
    kind: str
    """Such as `cordon` or `drain`."""
    target: str
    job: str
    incident: str
    state: str
    """`begun`, `done`, `dry_run`, `refused`, `failed` or `undone`."""
    at_ns: int
    detail: str = ""
    """Why it was refused, or has failed."""
    dry_run: bool = False
    ref: str = ""
    """What tells the target from a later one of its name, such as a pod's UID."""


class Incident(msgspec.Struct, kw_only=True):
    """One fault of one job. Its fields are the JSON keys; all text may come from traces."""

    id: str
    job: str
    attempt: int
    kind: str
    """A `lifecycle.Kind`, as `cause` is a `Cause` and `outcome` an `Outcome`."""
    cause: str | None = None
    severity: Severity
    culprits: list[int] = []
    hosts: list[str] = []
    waiting: list[int] = []
    started_ns: int
    detected_ns: int
    resolved_ns: int | None = None
    outcome: str | None = None
    gpu_seconds_lost: float = 0.0
    summary: str
    evidence: list[str] = []
    advice: str = ""
    chain: list[Wait] = []
    """From the outermost waiting ranks to the root."""
    stacks: list[Stack] = []
    """The culprits' first."""
    pods: list[str] = []
    devices: list[str] = []
    namespace: str | None = None
    domain: str = "unknown"
    """A `lifecycle.Domain`."""
    restart_helps: bool | None = None
    """None where that is not known."""
    hardware: list[HardwareEvidence] = []
    actions: list[Action] = []

    @property
    def is_open(self) -> bool:
        return self.resolved_ns is None


class Change(msgspec.Struct):
    """An incident opened, rose in severity, changed its kind or culprits, or resolved."""

    event: Literal["open", "escalate", "update", "resolve"]
    incident: Incident
    revision: int
    """Counts the incident's changes from 1. With the incident's id, it identifies the change."""
    announce: bool
    """Whether people should hear of it: not for `info`, and not for history.

    An incident's first announced change is always an `open`.
    """
    earlier_domains: list[str] = []
    """The other domains under which the incident was announced. Who heard of it, hears on."""
    action: Action | None = None
    """If given, only this is news, and the incident is abridged."""
