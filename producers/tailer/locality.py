"""Which traced processes run where the tailer does. A shared folder holds other hosts' too."""

from rankwatch.batches import UNKNOWN_HOST, Origin
from rankwatch.events import Meta
from rankwatch.hardware import NODE_SOURCES
from rankwatch.producers.formats.base.bounded import keep
from rankwatch.producers.identity import Identity


class Locality:
    """Formats may spell one host differently, so host names are compared within a format."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._sources_here: set[str] = set()
        """The formats in which a trace has named the tailer's own host."""
        self._first_hosts: dict[tuple[str | None, str], tuple[str, set[int]]] = {}
        """By job and format, the first host that was seen, and its ranks."""
        self._spread_jobs: dict[str | None, None] = {}
        """The jobs whose traces name different hosts for different ranks."""

    def notice(self, meta: Meta) -> None:
        if meta.host is None or meta.source in NODE_SOURCES:
            return
        if self._identity.is_here(meta.host):
            self._sources_here.add(meta.source)
        key = meta.job, meta.source
        first, ranks = self._first_hosts.get(key) or keep(
            self._first_hosts, key, (meta.host, set[int]())
        )
        if meta.host == first:
            if meta.rank is not None:
                ranks.add(meta.rank)
        elif meta.rank not in ranks:  # The same rank under a new name is a restarted container.
            keep(self._spread_jobs, meta.job, None)

    def host(self, meta: Meta) -> str:
        """The process's host. The tailer's own stands in only if the process may run there."""
        if meta.host:
            return meta.host
        identity = self._identity
        if identity.all_files_are_local:
            return identity.host
        shared = identity.one_for_many_nodes or self._is_spread(meta)
        return UNKNOWN_HOST if shared else identity.host

    def origin(self, meta: Meta, host: str) -> Origin:
        """The tailer's node and pod, if the process on `host` runs there."""
        identity = self._identity
        if meta.source in NODE_SOURCES:  # A kernel knows its machine's true name.
            return identity.origin if identity.is_here(host) else identity.elsewhere
        if identity.all_files_are_local or identity.is_here(host):
            return identity.origin
        # A container has a host name of its own, so a name that the user gave covers a strange
        # host. That holds until the traces show that they come from several machines.
        several = meta.source in self._sources_here or self._is_spread(meta)
        if identity.node_from_slurm or host == UNKNOWN_HOST or several:
            return identity.elsewhere
        return identity.origin

    def _is_spread(self, meta: Meta) -> bool:
        if meta.job is None:  # It joins the job of the traces around it.
            return bool(self._spread_jobs)
        return meta.job in self._spread_jobs
