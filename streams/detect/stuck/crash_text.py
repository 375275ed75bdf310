"""The words in which a crash explains itself."""

from rankwatch.ranks import name_ranks
from rankwatch.streams.detect.attempt.view import Scene, Sight
from rankwatch.streams.detect.base.finding import agree, who
from rankwatch.streams.detect.base.rank import Rank
from rankwatch.streams.detect.stuck.hang_text import stack
from rankwatch.streams.detect.stuck.wait_graph import WaitGraph
from rankwatch.units import counted, duration

ADVICE = {
    "never_entered": "Read the culprit's own log from before the timeout. The others only waited.",
    "failed": "Read the culprit's own log for its exception; the other ranks' errors only echo it.",
    "killed": (
        "Read the kernel log of the culprit's node: the out-of-memory killer and GPU errors both "
        "end a process like this. Drain the node only for the latter."
    ),
    "left": (
        "The culprit finished before its peers. Look for shards of unequal length, or an early "
        "return that depends on the rank."
    ),
    "stopped": (
        "Part of the job ended and the rest did not. See whether it was preempted or its container "
        "ran out of memory, then restart the whole job."
    ),
    "all_failed": "No rank stands out. Read any rank's log, and look at what the ranks share.",
}


def summary(
    cause: str,
    subjects: list[int],
    blamed: bool,
    victims: list[int],
    waiting: list[int],
    scene: Scene,
) -> str:
    """`subjects` are the culprits if `blamed`, and otherwise the ranks that failed."""
    what = _ending(scene.ranks[subjects[0]])
    if not blamed:
        return f"{counted(len(subjects), 'rank')} {what}, and none stands out as the first."
    what = {"stopped": "stopped", "never_entered": "held up the others"}.get(cause, what)
    effects = []
    if failed := len(set(victims).difference(subjects)):
        effects.append(f"{counted(failed, 'rank')} then failed")
    if waiting:
        effects.append(f"{counted(len(waiting), 'rank')} {agree(len(waiting), 'waits', 'wait')}")
    effect = " and ".join(effects) or "the job ended with it"
    return f"{who(subjects, scene.ranks)} {what}; {effect}."


def evidence(culprits: list[int], victims: list[int], graph: WaitGraph, scene: Scene) -> list[str]:
    ranks, lines = scene.ranks, []
    for number in culprits[:4]:
        window = ranks[number].window
        if call := graph.roots.get(number):
            lines.append(
                f"Rank {number} never entered {call.label}, which holds {name_ranks(call.waiters)}."
            )
        elif window.calls:
            lines.append(f"Rank {number} had {window.calls[0].begin.name} under way.")
        lines += stack(number, scene)
        lines += [f"Rank {number} raised {n.text}" for n in window.notes if n.kind == "error"]
        if scene.sight(number) is Sight.UNRESPONSIVE:
            mute = duration(window.now_ns - window.last_ns)
            lines.append(f"Rank {number} has written nothing for {mute}.")
    errors = (call.error for n in victims for call in ranks[n].window.calls if call.error)
    if error := next(errors, None):
        lines.append(f"A call failed with: {error}")
    if echoes := set(scene.seen[Sight.FAILED]).difference(culprits):
        lines.append(f"{name_ranks(echoes).capitalize()} {_ending(ranks[min(echoes)])}.")
    return lines or [f"{name_ranks(culprits).capitalize()} ended outside any call."]


def _ending(rank: Rank) -> str:
    end = rank.window.exit
    if end is None:
        return "died without an exit record"
    if rank.signal:
        return f"died of {rank.signal}"
    return f"exited with code {end.code}" if end.code else "exited early, with code 0"
