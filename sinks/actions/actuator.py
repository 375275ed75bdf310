"""What each kind of action implements. The rules that all of them obey are applied around it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from rankwatch.incidents import Action, Incident

Scope = Literal["note", "node", "restart"]
"""A `note` changes nothing. A `node` action needs `domain: infrastructure`, and counts towards the
limit on nodes. A `restart` counts towards its job's limit."""


class Target(NamedTuple):
    name: str
    """The node, pod or job, as the cluster spells it."""
    refusal: str | None = None
    """Why it must be left alone, as when the cluster does not confirm what the traces say."""
    ref: str = ""
    """Comes back as `Action.ref`."""


class Actuator(Protocol):
    """Methods raise ServiceError when the cluster does not answer, or refuses.

    The call is then repeated for a minute, unless the error is a `security.RefusedError`.
    """

    kind: str
    """Its word in the setting `act`."""
    scope: Scope

    async def targets(self, incident: Incident) -> Sequence[Target]:
        """Asks the cluster what to act on, and changes nothing. A dry run ends here."""

    async def act(self, action: Action, incident: Incident) -> str | None:
        """Called again if its worker dies meanwhile, and must then do nothing twice.

        Returns why it left the target alone after all, if it did.
        """

    async def undo(self, action: Action) -> str | None:
        """Removes only a mark that this action made. Returns why not, if it does not."""


@runtime_checkable
class Checkable(Protocol):
    """An actuator whose rights `doctor` can test."""

    async def check(self) -> str | None:
        """What is wrong, as `cause: remedy`, if anything. It changes nothing."""
