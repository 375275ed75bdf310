"""Bounds the memory that a job's lists of group members take in the join stage."""

from rankwatch.limits import MAX_JOB_GROUP_ITEMS
from rankwatch.ranks import RankItem
from rankwatch.streams.join.lanes import FEW_ITEMS
from rankwatch.streams.join.state import ProcessState


class GroupBudget:
    """Real groups are a few ranges each, and are free. Scattered ranks are an item each."""

    def __init__(self) -> None:
        self._lists: dict[str, dict[str, list[RankItem]]] = {}
        """By job and digest."""

    def charge(self, job: str, process: ProcessState) -> None:
        """Makes the process share its long lists with its job, and drops those past the limit."""
        for name, group in list(process.groups.items()):
            if len(group.members) <= FEW_ITEMS:
                continue
            lists = self._lists.setdefault(job, {})
            if group.digest in lists:
                group.members = lists[group.digest]
            elif sum(map(len, lists.values())) + len(group.members) <= MAX_JOB_GROUP_ITEMS:
                lists[group.digest] = group.members
            else:
                del process.groups[name]
                process.dropped += 1
