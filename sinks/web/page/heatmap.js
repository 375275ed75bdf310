// Ranks over time, grouped by host.

const THINNEST_CULPRIT = 0.008;
// Among more ranks than this, one is nearly always 5% slower by chance.
const MAX_RANKS_FOR_SLIGHT_EXCESS = 32;

function heatMapView(status, slots, line, zoom) {
  const inZoom = zoom ? slots.slice(zoom.from, zoom.to) : [];
  const shown = inZoom.length ? inZoom : slots;
  const incidents = alarms(status).filter((incident) => incident.attempt === status.attempt);
  const { hosts, bands } = planRows(shown, incidents);
  const culprits = new Set(incidents.filter(isOpen).flatMap((incident) => incident.culprits));
  const earlier = new Set(incidents.flatMap((incident) => incident.culprits));
  const columns = line.columns.map((c) => ({ ...c, levels: decodeLevels(c.levels, slots.length) }));
  const map = { job: status.job, columns, culprits, earlier, used: new Set() };
  const rows = [hosts.map((members) => hostRows(members, map)), bandRows(bands, map)];
  return section("heat", "Ranks over time",
    h("div", { class: "legend", "data-key": "legend" },
      [...map.used].sort((a, b) => b - a).map(legendEntry),
      inZoom.length > 0 &&
        h("a", { href: jobLink(status.job) }, `Show all ${counted(slots.length, "rank")}`)),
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

function strip(slots, map) {
  const runs = [];
  for (const { levels, left, right } of map.columns) {
    let level = 0;
    for (const slot of slots) level = Math.max(level, levels[slot.index] ?? 0);
    const chance = level === LEVEL_OF.get("a") && slots.length > MAX_RANKS_FOR_SLIGHT_EXCESS;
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
    members.map((slot) => rankRow(slot, map)));
}

function rankRow(slot, map) {
  const culprit = map.culprits.has(slot.rank);
  const marked = culprit || map.earlier.has(slot.rank);
  const name = slot.rank == null ? "process" : `rank ${slot.rank}`;
  const standing = culprit ? "culprit" : marked ? `was culprit; ${slot.state}` : slot.state;
  const excess = slot.excess >= 0.05 && `${Math.round(100 * slot.excess)}% slower`;
  const note = [standing, slot.doing || excess].filter(Boolean).join(": ");
  return h("div", { class: marked ? "row marked" : "row", title: rankFacts(slot, note) },
    h("span", { class: "name" }, marked && "▶ ", name),
    strip([slot], map),
    h("span", { class: "note" }, note));
}

const rankFacts = (slot, note) =>
  present([
    note,
    slot.pod && `pod ${slot.pod}`,
    slot.device && `device ${slot.device}`,
    slot.step != null && `step ${number(slot.step)}`,
    slot.own_ns != null && `own time ${duration(slot.own_ns)}`,
    slot.wait_ns != null && `waits ${duration(slot.wait_ns)}`,
  ]).join("\n");

function bandRows(bands, map) {
  if (!bands.length) return null;
  const slots = bands.flat();
  const hosts = new Set(slots.map((slot) => slot.host));
  return h("div", { class: "group", "data-key": "bands" },
    h("h3", {}, `${counted(slots.length, "rank")} on ${counted(hosts.size, "host")} `,
      h("small", {}, "Each row shows its worst rank. Open one to zoom in.")),
    bands.map((band) => bandRow(band, map)));
}

function bandRow(band, map) {
  const [first, last] = [band[0], band.at(-1)];
  const hosts = first.host === last.host ? first.host : `${first.host} … ${last.host}`;
  const ranks = band.map((slot) => slot.rank).filter((rank) => rank != null);
  const culprits = ranks.filter((rank) => map.culprits.has(rank));
  const name = ranks.length ? rankRanges(ranks, 1) : `${number(band.length)} unranked`;
  const href = jobLink(map.job, { from: first.place, to: last.place + 1 });
  return h("a", { class: culprits.length ? "row marked" : "row", href, title: hosts },
    h("span", { class: "name" }, culprits.length > 0 && "▶ ", name),
    strip(band, map),
    h("span", { class: "note" }, culprits.length ? `culprit: ${nameRanks(culprits)}` : hosts));
}
