// The answer, before anything else: who, where, what to do, and what it costs.

const MAX_VERDICTS = 3;
// These are bugs in the program, so a host in large letters would get a healthy node drained.
const PROGRAM_FAULTS = ["deadlock", "mismatch"];
const ENDED_STATES = ["failed", "stopped", "finished"];

function verdictView(status, live) {
  const all = alarms(status);
  const open = all.filter(isOpen);
  // Once a job is over, its worst fault is what the reader came for.
  const over = !live || ENDED_STATES.includes(status.state);
  const shown = open.length ? open.slice(0, MAX_VERDICTS) : all.slice(0, over ? 1 : 0);
  const more = open.length - MAX_VERDICTS;
  return h("section", { class: "verdicts", "data-key": "verdicts", "aria-label": "Verdict" },
    shown.map(verdictCard),
    more > 0 && h("p", {}, `${counted(more, "more open incident")} under Incidents, below.`),
    !shown.length && h("p", { class: "panel calm" }, status.summary));
}

function incidentTitle(incident) {
  const cause = incident.cause ? `: ${words(incident.cause)}` : "";
  return `${words(incident.kind)}${cause}`;
}

const incidentTone = (incident) => (isOpen(incident) ? incident.severity : "resolved");
const incidentStanding = (incident) =>
  isOpen(incident) ? incident.severity : `over (${incident.outcome ?? "resolved"})`;

function verdictCard(incident) {
  const { hosts, culprits, pods, devices, gpu_seconds_lost: lost } = incident;
  const nobody = !hosts.length && !culprits.length;
  const place = culprits.length ? "Host" : "Suspect host";
  const inProgram = PROGRAM_FAULTS.includes(incident.kind);
  const hostFact = (key) => hosts.length > 0 && fact(key, plural(place, hosts), listed(hosts));
  const tone = incidentTone(incident);
  return h("article", { class: "verdict", "data-key": incident.id, "data-tone": tone },
    h("h2", {},
      h("span", {}, `${incidentTitle(incident)} · ${incidentStanding(incident)}`),
      h("span", { class: "since" }, `began ${stamp(incident.started_ns)}`)),
    h("dl", {},
      !inProgram && hostFact("host"),
      culprits.length > 0 && fact("rank", plural("Rank", culprits), rankRanges(culprits)),
      inProgram && hostFact("where"),
      nobody && fact("nobody", "Host", "None named"),
      pods.length > 0 && fact("pod", plural("Pod", pods), listed(pods)),
      devices.length > 0 && fact("device", plural("Device", devices), listed(devices)),
      lost >= 1 && fact("cost", "Lost", gpuTime(lost))),
    h("p", { class: "summary" }, incident.summary),
    incident.advice && h("p", { class: "advice" }, h("strong", {}, "Next step "), incident.advice),
    actionList(incident),
    evidenceList(incident));
}

const fact = (key, label, value) =>
  h("div", { class: `fact ${key}`, "data-key": key }, h("dt", {}, label), h("dd", {}, value));

const DEEDS = new Map([
  ["begun", "Under way"],
  ["dry_run", "Dry run, would have done"],
  ["done", "Done"],
  ["refused", "Refused"],
  ["failed", "Failed"],
  ["undone", "Undone"],
]);

function deed({ id, kind, target, state, detail, dry_run: dry }) {
  const mode = dry && state !== "dry_run" ? " in a dry run" : "";
  if (kind === "breaker") {
    const what = state === "undone" ? "reset" : "tripped";
    return [h("strong", {}, `Breaker ${what}${dry ? " in a dry run" : ""} `), detail];
  }
  const lead = h("strong", {}, `${DEEDS.get(state) ?? state}${mode} `);
  return [lead, `${kind} ${target} (action ${id})`, detail && `: ${detail}`];
}

const actionList = ({ actions = [] }) =>
  actions.length > 0 &&
  h("ul", { class: "actions", "data-key": "actions", "aria-label": "Actions" },
    actions.map((action) => h("li", {}, deed(action))));

const evidenceList = (incident) =>
  h("ul", { class: "evidence" }, incident.evidence.map((line) => h("li", {}, line)));
