// Chooses the heat map's rows. However large the job, they fit a screen and show its culprit.

const MAX_SINGLE_ROWS = 32;
const MAX_OPENED_HOSTS = 3;
const HOST_ROWS = 8;
const BANDS = 16;
const NO_HOST = "no trace";

/** Every rank, seen or not, grouped by host. `index` is its place in a column's levels. */
function rankEntries(status, ranks) {
  const numbered = new Map(ranks.filter((r) => r.rank != null).map((r) => [r.rank, r]));
  const seen = [...numbered.keys()].reduce((most, rank) => Math.max(most, rank + 1), 0);
  const world = seen && Math.min(Math.max(seen, status.world), MAX_RANKS);
  const entries = [
    ...Array.from({ length: world }, (_, rank) => ({
      ...(numbered.get(rank) ?? { rank, host: NO_HOST, state: "not seen" }),
      index: rank,
    })),
    ...ranks.filter((r) => r.rank == null).map((r, place) => ({ ...r, index: seen + place })),
  ];
  const grouped = [...Map.groupBy(entries, (entry) => entry.host).values()].flat();
  grouped.forEach((entry, place) => (entry.place = place));
  return grouped;
}

/** `{hosts, bands}`: hosts with a row for each rank, the blamed first, and the rest folded. */
function planRows(entries, incidents) {
  const byHost = Map.groupBy(entries, (entry) => entry.host);
  const hostOf = new Map(entries.map((entry) => [entry.rank, entry.host]));
  const suspects = new Set(incidents.flatMap((incident) => incident.culprits));
  const named = incidents.flatMap((i) => [...i.culprits.map((r) => hostOf.get(r)), ...i.hosts]);
  const blamed = [...new Set(named)].filter((host) => byHost.has(host));
  if (entries.length <= MAX_SINGLE_ROWS) {
    const order = new Set([...blamed, ...byHost.keys()]);
    return { hosts: [...order].map((host) => byHost.get(host)), bands: [] };
  }
  const hosts = blamed.slice(0, MAX_OPENED_HOSTS).map((host) => {
    const members = byHost.get(host);
    const others = (entry) => Number(!suspects.has(entry.rank));
    const chosen = members.toSorted((a, b) => others(a) - others(b)).slice(0, HOST_ROWS);
    return chosen.sort((a, b) => a.place - b.place);
  });
  const opened = new Set(hosts.flat());
  return { hosts, bands: foldBands(entries.filter((entry) => !opened.has(entry))) };
}

/** Runs of neighbours, cut between hosts unless a host alone is too large for one. */
function foldBands(entries) {
  const size = Math.ceil(entries.length / BANDS);
  const bands = [];
  for (const entry of entries) {
    const band = bands.at(-1);
    const last = band?.at(-1);
    const room = last?.host === entry.host ? size + HOST_ROWS : size;
    if (last?.place === entry.place - 1 && band.length < room) band.push(entry);
    else bands.push([entry]);
  }
  return bands;
}
