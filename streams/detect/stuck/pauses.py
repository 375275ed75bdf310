"""Undeclared pauses that a job has come back from, by their place in the program."""

import msgspec

from rankwatch.rules import Rules
from rankwatch.units import to_ns

_MAX_PLACES = 64


class Pauses(msgspec.Struct):
    places: dict[str, tuple[int, int]] = {}
    """The longest pause at each place, and when one was last seen there."""

    def learn(self, place: str, pause_ns: int, now_ns: int) -> None:
        longest_ns, _ = self.places.pop(place, (0, 0))
        self.places[place] = (max(pause_ns, longest_ns), now_ns)
        if len(self.places) > _MAX_PLACES:
            del self.places[next(iter(self.places))]

    def excuses(self, place: str, wait_ns: int, now_ns: int, rules: Rules) -> bool:
        """Whether a wait at `place` is as expected. A pause that recurs stays learned."""
        if place not in self.places:
            return False
        longest_ns, seen_ns = self.places[place]
        if now_ns - seen_ns > to_ns(rules.learned_pause_ttl_s):
            del self.places[place]
            return False
        self.places[place] = (longest_ns, now_ns)
        return wait_ns < min(rules.stall_factor * longest_ns, to_ns(rules.stall_max_s))
