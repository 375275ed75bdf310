// Who waits for whom, from the outermost ranks to the root.

const BOXES_PER_LAYER = 3;

/** Links by their distance from the roots, farthest first. */
function chainLayers(links, roots) {
  const layers = [];
  let awaited = new Set(roots);
  let rest = links;
  while (rest.length) {
    const near = rest.filter((wait) => wait.waits_for.some((rank) => awaited.has(rank)));
    const layer = near.length ? near : rest;
    layers.unshift(layer);
    awaited = new Set(layer.flatMap((wait) => wait.ranks));
    rest = rest.filter((wait) => !layer.includes(wait));
  }
  return layers;
}

function chainView(incident) {
  if (!incident?.chain.length) return null;
  const { chain, culprits } = incident;
  const cycle = incident.kind === "deadlock";
  const roots = culprits.length ? culprits : looseEnds(chain);
  const layers = cycle ? chain.map((wait) => [wait]) : chainLayers(chain, roots);
  return h("ol", { class: "chain" },
    layers.map((layer) => h("li", {}, layerBoxes(layer))),
    h("li", {}, h("div", { class: "box root" }, cycle ? cycleEnd() : chainRoot(incident, roots))));
}

function layerBoxes(layer) {
  const boxes = layer.map(waitBox);
  const more = boxes.length > BOXES_PER_LAYER + 1 ? boxes.splice(BOXES_PER_LAYER) : [];
  return h("div", { class: "layer" },
    boxes,
    more.length > 0 &&
      h("details", {},
        h("summary", {}, counted(more.length, "more call")),
        h("div", { class: "layer" }, more)));
}

const waitBox = ({ ranks, call, waits_for: awaited }) =>
  h("div", { class: "box" },
    h("strong", {}, ranks.length > 4 ? counted(ranks.length, "rank") : nameRanks(ranks)),
    ranks.length > 4 && h("small", {}, ` (${rankRanges(ranks, 2)})`),
    h("div", {}, `in ${call}`),
    awaited.length > 0 && h("div", {}, `for ${nameRanks(awaited, 2)}`));

const cycleEnd = () =>
  [h("strong", {}, "↺ A cycle"), h("div", {}, "No rank on it can go first.")];

/** The ranks that are waited for, and wait in no link themselves. */
function looseEnds(chain) {
  const waiting = new Set(chain.flatMap((wait) => wait.ranks));
  return [...new Set(chain.flatMap((wait) => wait.waits_for))].filter((r) => !waiting.has(r));
}

const chainRoot = ({ culprits, hosts }, roots) =>
  culprits.length
    ? [h("strong", {}, `▶ ${nameRanks(culprits)}`), h("div", {}, listed(hosts))]
    : [h("strong", {}, roots.length > 0 && nameRanks(roots)), h("div", {}, "No rank is blamed.")];
