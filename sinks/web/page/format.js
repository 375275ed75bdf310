// Quantities, names and states as people read them.

const SECOND = 1e9;
// Smaller times come from a boot clock, or from a format that has none.
const OLDEST_DATE_NS = 1e18;

/** Each state has a shape of its own. Most urgent first. */
const STATE_MARKS = {
  hung: "■", failed: "✕", no_signal: "?", degraded: "▲",
  starting: "◌", running: "●", stopped: "□", finished: "✓",
};
const SEVERITIES = ["info", "warning", "critical"];

const number = (value) => value.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const plural = (noun, items) => (items.length === 1 ? noun : `${noun}s`);
const words = (name) => name.replaceAll("_", " ");
const percent = (share) => `${(100 * share).toFixed(2)}%`;

function duration(ns) {
  const seconds = ns / SECOND;
  if (seconds >= 7200) return `${(seconds / 3600).toFixed(1)} h`;
  if (seconds >= 120) return `${(seconds / 60).toFixed(1)} min`;
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  if (seconds >= 0.001) return `${(seconds * 1e3).toFixed(0)} ms`;
  return `${(seconds * 1e6).toFixed(0)} µs`;
}

function gpuTime(seconds) {
  if (seconds >= 3600) return `${number(Math.round(seconds / 360) / 10)} GPU-hours`;
  if (seconds >= 120) return `${Math.round(seconds / 60)} GPU-min`;
  return `${Math.round(seconds)} GPU-s`;
}

function clock(ns, options = {}) {
  if (ns < OLDEST_DATE_NS) return `${number(Math.round(ns / SECOND))} s`;
  const time = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  return new Date(ns / 1e6).toLocaleString(undefined, { ...time, ...options });
}

const stamp = (ns) => clock(ns, { month: "short", day: "numeric", timeZoneName: "short" });

/** `0-2, 4, 6-7`, cut after `most` ranges. */
function rankRanges(ranks, most = 4) {
  const runs = [];
  for (const rank of [...ranks].sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === rank - 1) runs.at(-1)[1] = rank;
    else runs.push([rank, rank]);
  }
  const shown = runs.slice(0, most).map(([low, high]) => (low === high ? low : `${low}-${high}`));
  const hidden = runs.slice(most).reduce((sum, [low, high]) => sum + high - low + 1, 0);
  return shown.join(", ") + (hidden ? ` and ${number(hidden)} more` : "");
}

const nameRanks = (ranks, most) => `${plural("rank", ranks)} ${rankRanges(ranks, most)}`;

function listed(names, most = 3) {
  const more = names.length > most ? ` and ${number(names.length - most)} more` : "";
  return names.slice(0, most).join(", ") + more;
}

const stateMark = (state) => h("span", { "aria-hidden": "true" }, STATE_MARKS[state] ?? "•");
const stateBadge = (state) =>
  h("span", { class: "badge", "data-state": state }, stateMark(state), words(state));

const isOpen = (incident) => incident.resolved_ns == null;

/** The incidents that blame something: open before resolved, then severe, then recent. */
const alarms = (status) =>
  status.incidents
    .filter((incident) => incident.severity !== "info")
    .sort((a, b) =>
      isOpen(b) - isOpen(a) ||
      SEVERITIES.indexOf(b.severity) - SEVERITIES.indexOf(a.severity) ||
      b.detected_ns - a.detected_ns);
