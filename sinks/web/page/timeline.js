// The time axis that the heat map and the step chart share, and the levels along it.

/** Worst last: a row of many ranks shows its worst, so no culprit is averaged away. */
const LEVELS = [
  ["n", "not seen"], ["x", "exited"], ["r", "running"], ["s", "starting"],
  ["a", "5% slower"], ["w", "waiting"], ["u", "unobserved"],
  ["b", "15% slower"], ["c", "40% slower"], ["F", "failed"], ["C", "culprit"],
];
const LEVEL_OF = new Map(LEVELS.map(([letter], level) => [letter, level]));
// A live job is sampled every few seconds, so a longer gap is time that nobody watched.
const LIVE_GAP_NS = 60 * SECOND;
const NEWEST_SHARE = 0.015;
const TICKS = [0, 0.25, 0.5, 0.75, 1];

function decodeLevels(text, count) {
  const levels = new Uint8Array(count);
  let index = 0;
  for (const [, letter, repeats] of text.matchAll(/(\D)(\d*)/g)) {
    const end = index + Number(repeats || 1);
    levels.fill(LEVEL_OF.get(letter) ?? 0, index, end);
    index = end;
  }
  return levels;
}

/** Gives each column its `left` and `right` as shares of the width. */
function timeline(columns, live) {
  const startNs = columns[0].time_ns;
  const lastNs = columns.at(-1).time_ns;
  const tailNs = (lastNs - startNs) * Math.max(1 / columns.length, NEWEST_SHARE) || SECOND;
  const spanNs = lastNs + tailNs - startNs;
  const placed = columns.map((column, index) => {
    const nextNs = columns[index + 1]?.time_ns;
    const untilNs = Math.min(nextNs, live ? column.time_ns + LIVE_GAP_NS : Infinity);
    const right = nextNs == null ? 1 : (untilNs - startNs) / spanNs;
    return { ...column, left: (column.time_ns - startNs) / spanNs, right };
  });
  return { columns: placed, startNs, spanNs };
}

const timeAxis = ({ startNs, spanNs }) =>
  h("div", { class: "row axis", "data-key": "axis" },
    h("span", {}),
    h("span", { class: "ticks" }, TICKS.map((at) => h("span", {}, clock(startNs + at * spanNs)))));
