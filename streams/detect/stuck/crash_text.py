"""The words in which a crash explains itself."""

from rankwatch.events import UNKNOWN_SIGNAL
from rankwatch.known_errors import KnownError, Role, recognise
from rankwatch.lifecycle import Cause, Domain
from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import Condition, View
from rankwatch.streams.detect.base.finding import agree, name_hosts, who
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.stuck.deaths import Deaths
from rankwatch.streams.detect.stuck.hang_text import stack
from rankwatch.units import counted, duration

_RANKS_DESCRIBED = 4

ADVICE = {
    Cause.NEVER_ENTERED: (
        "Read the culprit's own log from before the timeout. The others only waited."
    ),
    Cause.FAILED: (
        "Read the culprit's own log for its exception; the other ranks' errors only echo it."
    ),
    Cause.KILLED: (
        "Read the kernel log of the culprit's node: the out-of-memory killer and GPU errors both "
        "end a process like this. Drain the node only for the latter."
    ),
    Cause.LEFT: (
        "The culprit finished before its peers. Look for shards of unequal length, or an early "
        "return that depends on the rank."
    ),
    Cause.STOPPED: (
        "Part of the job ended and the rest did not. See whether it was preempted or its container "
        "ran out of memory, then restart the whole job."
    ),
    Cause.ALL_FAILED: "No rank stands out. Read any rank's log, and look at what the ranks share.",
    Cause.UNEXPLAINED: (
        "Read the launcher's log and the kernel logs of the job's nodes. Drain no node on this "
        "alone."
    ),
}
_ALL_KILLED = (
    "Ask the scheduler why it ended: a container that ran out of memory, a lost node, and a "
    "deletion whose SIGTERM never reached the ranks all look like this."
)


def summary(
    cause: Cause, subjects: list[int], blamed: bool, waiting: list[int], deaths: Deaths
) -> str:
    """`subjects` are the culprits if `blamed`, and otherwise the ranks that died."""
    ranks = deaths.ranks
    what = how_it_ended(ranks[subjects[0]])
    if not blamed:
        hosts = name_hosts(ranks[number].node for number in subjects)
        where = f" on {hosts}" if hosts else ""
        return f"{counted(len(subjects), 'rank')}{where} {what}, and none stands out as the first."
    what = {Cause.STOPPED: "stopped", Cause.NEVER_ENTERED: "held up the others"}.get(cause, what)
    return f"{who(subjects, ranks)} {what}; {_effect(subjects, waiting, deaths)}."


def unexplained(view: View) -> str:
    by_ending: dict[str, list[int]] = {}
    for number in (*view.seen[Condition.FAILED], *view.without_exit_record()):
        by_ending.setdefault(how_it_ended(view.ranks[number]), []).append(number)
    facts = [f"{name_ranks(numbers)} {what}" for what, numbers in by_ending.items()]
    said = "; ".join(facts[:_RANKS_DESCRIBED]) or "a process of unknown rank failed"
    return f"The job ended badly, and its traces do not show why: {said}."


def known_error(subjects: list[int], view: View) -> KnownError | None:
    """The known cause that the first of these ranks recorded."""
    rank = view.ranks[subjects[0]]
    known = recognise("oom-kill event" if rank.note("oom") else rank.note("error"))
    return known.error if known and known.error.role is Role.CAUSE else None


def unknown_exception(cause: Cause, subjects: list[int], view: View) -> KnownError | None:
    """An exception that no row of the table knows is the program's own."""
    text = view.ranks[subjects[0]].note("error")
    if not text or recognise(text) or cause not in (Cause.FAILED, Cause.ALL_FAILED):
        return None
    restart_helps = False if cause is Cause.ALL_FAILED else None
    return KnownError("", "", Role.CAUSE, Domain.WORKLOAD, restart_helps, ADVICE[cause])


def advice(cause: Cause, blamed: bool) -> str:
    return _ALL_KILLED if cause is Cause.KILLED and not blamed else ADVICE[cause]


def evidence(culprits: list[int], deaths: Deaths) -> list[str]:
    view, ranks, lines = deaths.view, deaths.ranks, []
    for number in culprits[:_RANKS_DESCRIBED]:
        lines += _last_moments(number, deaths)
    if not culprits:
        lines += [line for number in deaths.failed[:1] for line in _notes(number, ranks[number])]
        for number, call in list(deaths.graph.roots.items())[:_RANKS_DESCRIBED]:
            lines.append(f"{call.label} lacks rank {number}, and held {name_ranks(call.waiters)}.")
    errors = (call.error for n in deaths.victims for call in ranks[n].window.calls if call.error)
    if error := next(errors, None):
        lines.append(f"A call failed with: {error}")
    others: dict[str, list[int]] = {}
    for number in {*deaths.failed, *deaths.terminated}.difference(culprits):
        others.setdefault(how_it_ended(ranks[number]), []).append(number)
    for what, numbers in sorted(others.items())[:_RANKS_DESCRIBED]:
        lines.append(f"{name_ranks(numbers).capitalize()} {what}.")
    if not culprits and (mute := view.without_exit_record()):
        lines.append(f"The heartbeats of {name_ranks(mute)} stopped, and no exit was recorded.")
    return lines or [f"{name_ranks(culprits or ranks).capitalize()} ended outside any call."]


def how_it_ended(rank: Rank) -> str:
    end = rank.window.exit
    if end is None:
        return "died without an exit record"
    if rank.note("oom"):
        return "died in an OOM kill, out of memory"
    if rank.signal:
        return f"died of {'an unknown signal' if rank.signal == UNKNOWN_SIGNAL else rank.signal}"
    return f"exited with code {end.code}" if end.code else "exited early, with code 0"


def _effect(culprits: list[int], waiting: list[int], deaths: Deaths) -> str:
    effects = []
    if failed := len(set(deaths.victims).difference(culprits, waiting)):
        effects.append(f"{counted(failed, 'rank')} then failed")
    if waiting:
        effects.append(f"{counted(len(waiting), 'rank')} {agree(len(waiting), 'waits', 'wait')}")
    if effects:
        return " and ".join(effects)
    seen = deaths.view.seen
    if set(seen[Condition.ALIVE]).difference(culprits) and not deaths.view.final:
        return "other ranks still run"
    if 0 < len(seen[Condition.EXITED]) == len(deaths.ranks) - len(culprits):
        return "the other ranks finished"
    return "the job ended with it"


def _last_moments(number: int, deaths: Deaths) -> list[str]:
    rank, lines = deaths.ranks[number], []
    if call := deaths.graph.roots.get(number):
        lines.append(
            f"Rank {number} never entered {call.label}, which holds {name_ranks(call.waiters)}."
        )
    elif rank.window.calls:
        lines.append(f"Rank {number} had {rank.window.calls[0].begin.name} under way.")
    lines += [*stack(number, deaths.view), *_notes(number, rank)]
    condition = deaths.view.condition(number)
    if condition is Condition.UNRESPONSIVE:
        lines.append(f"Rank {number} has written nothing for {duration(rank.mute_ns)}.")
    elif condition is Condition.SILENT:
        lines.append(f"Nothing more has come from {rank.node}, not even its producer's goodbye.")
    elif rank.window.exit is None and rank.goodbye_ns is not None:
        lines.append(f"Rank {number} recorded no exit, and then its producer was stopped too.")
    if number in deaths.vanished_before_the_stop:
        lines.append(f"Rank {number} fell silent before any rank was asked to stop, as in SIGKILL.")
    return lines


def _notes(number: int, rank: Rank) -> list[str]:
    lines = []
    if error := rank.note("error"):
        lines.append(f"Rank {number} raised {error}")
    if figures := rank.note("oom"):
        lines.append(f"The kernel's OOM killer sent rank {number} SIGKILL: {figures}.")
    return lines
