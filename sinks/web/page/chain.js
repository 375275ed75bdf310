// Who waits for whom, from the outermost ranks to the root.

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
  const layers = cycle ? chain.map((wait) => [wait]) : chainLayers(chain, culprits);
  return h("ol", { class: "chain" },
    layers.map((layer) => h("li", {}, h("div", { class: "layer" }, layer.map(waitBox)))),
    h("li", {}, h("div", { class: "box root" }, cycle ? cycleEnd() : chainRoot(incident))));
}

const waitBox = ({ ranks, call, waits_for: awaited }) =>
  h("div", { class: "box" },
    h("strong", {}, ranks.length > 4 ? counted(ranks.length, "rank") : nameRanks(ranks)),
    ranks.length > 4 && h("small", {}, ` (${rankRanges(ranks, 2)})`),
    h("div", {}, `in ${call}`),
    awaited.length > 0 && h("div", {}, `for ${nameRanks(awaited, 2)}`));

const cycleEnd = () => [h("strong", {}, "↺ A cycle"), h("div", {}, "No rank on it can go first.")];

const chainRoot = ({ culprits, hosts }) =>
  culprits.length
    ? [h("strong", {}, `▶ ${nameRanks(culprits)}`), h("div", {}, listed(hosts))]
    : [h("strong", {}, "No root"), h("div", {}, "The waits name no rank.")];
