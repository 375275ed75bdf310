// Ranks over time, grouped by host.

const THINNEST_CULPRIT = 0.008;
// Among more ranks than this, one is nearly always 5% slower by chance.
const MAX_RANKS_FOR_SLIGHT_EXCESS = 32;

function heatMapView(status, entries, line, zoom) {
  const inZoom = zoom ? entries.slice(zoom.from, zoom.to) : [];
  const shown = inZoom.length ? inZoom : entries;
  const incidents = alarms(status).filter((incident) => incident.attempt === status.attempt);
  const { hosts, bands } = planRows(shown, incidents);
  const culprits = new Set(incidents.filter(isOpen).flatMap((incident) => incident.culprits));
  const earlier = new Set(incidents.flatMap((incident) => incident.culprits));
  const columns = line.columns.map((c) =>
    ({ ...c, levels: decodeLevels(c.levels, entries.length) }));
  const map = { job: status.job, columns, culprits, earlier, used: new Set() };
  const rows = [hosts.map((members) => hostRows(members, map)), bandRows(bands, map)];
  return section("heat", "Ranks over time",
    h("div", { class: "legend", "data-key": "legend" },
      [...map.used].sort((a, b) => b - a).map(legendEntry),
      inZoom.length > 0 &&
        h("a", { href: jobLink(status.job) }, `Show all ${counted(entries.length, "rank")}`)),
    rows,
    timeAxis(line));
}

const legendEntry = (level) =>
  h("span", {},
    svg("svg", { "aria-hidden": "true" }, cell(level, 0, 1)),
    LEVELS[level][1]);

const cell = (level, left, right) =>
  svg("rect", {
    class: `level-${LEVELS[level][0]}`,
    x: percent(left),
    width: percent(Math.max(0, right - left)),
    height: "100%",
  });

function strip(entries, map) {
  const runs = [];
  for (const { levels, left, right } of map.columns) {
    let level = 0;
    for (const entry of entries) level = Math.max(level, levels[entry.index] ?? 0);
    const chance = level === LEVEL_OF.get("a") && entries.length > MAX_RANKS_FOR_SLIGHT_EXCESS;
    if (chance) level = LEVEL_OF.get("r");
    const last = runs.at(-1);
    if (last?.level === level && last.right === left) last.right = right;
    else runs.push({ level, left, right });
    map.used.add(level);
  }
  const cells = runs.map(({ level, left, right }) => {
    const widened = level === LEVEL_OF.get("C") ? Math.min(left, right - THINNEST_CULPRIT) : left;
    return cell(level, widened, right);
  });
  const story = runs.slice(-4).map((run) => LEVELS[run.level][1]).join(", then ");
  return svg("svg", { class: "strip", role: "img", "aria-label": story }, cells);
}

function hostRows(members, map) {
  const { host } = members[0];
  return h("div", { class: "group", "data-key": `host ${host}` },
    h("h3", {}, host),
    members.map((entry) => rankRow(entry, map)));
}

function rankRow(entry, map) {
  const culprit = map.culprits.has(entry.rank);
  const marked = culprit || map.earlier.has(entry.rank);
  const name = entry.rank == null ? "process" : `rank ${entry.rank}`;
  const standing = culprit ? "culprit" : marked ? `was culprit; ${entry.state}` : entry.state;
  const excess = entry.excess >= 0.05 && `${Math.round(100 * entry.excess)}% slower`;
  const note = [standing, entry.doing || excess].filter(Boolean).join(": ");
  return h("div", { class: marked ? "row marked" : "row", title: rankFacts(entry, note) },
    h("span", { class: "name" }, marked && "▶ ", name),
    strip([entry], map),
    h("span", { class: "note" }, note));
}

const rankFacts = (entry, note) =>
  present([
    note,
    entry.pod && `pod ${entry.pod}`,
    entry.device && `device ${entry.device}`,
    entry.step != null && `step ${number(entry.step)}`,
    entry.own_ns != null && `own time ${duration(entry.own_ns)}`,
    entry.wait_ns != null && `waits ${duration(entry.wait_ns)}`,
  ]).join("\n");

function bandRows(bands, map) {
  if (!bands.length) return null;
  const entries = bands.flat();
  const hosts = new Set(entries.map((entry) => entry.host));
  return h("div", { class: "group", "data-key": "bands" },
    h("h3", {}, `${counted(entries.length, "rank")} on ${counted(hosts.size, "host")} `,
      h("small", {}, "Each row shows its worst rank. Open one to zoom in.")),
    bands.map((band) => bandRow(band, map)));
}

function bandRow(band, map) {
  const [first, last] = [band[0], band.at(-1)];
  const hosts = first.host === last.host ? first.host : `${first.host} … ${last.host}`;
  const ranks = band.map((entry) => entry.rank).filter((rank) => rank != null);
  const culprits = ranks.filter((rank) => map.culprits.has(rank));
  const name = ranks.length ? rankRanges(ranks, 1) : `${number(band.length)} unranked`;
  const href = jobLink(map.job, { from: first.place, to: last.place + 1 });
  return h("a", { class: culprits.length ? "row marked" : "row", href, title: hosts },
    h("span", { class: "name" }, culprits.length > 0 && "▶ ", name),
    strip(band, map),
    h("span", { class: "note" }, culprits.length ? `culprit: ${nameRanks(culprits)}` : hosts));
}
