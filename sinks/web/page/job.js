// One job: the verdict, then what supports it.

const SHOWN_OPERATIONS = 10;

function jobView({ status, details, silences }, route, live) {
  const entries = details ? rankEntries(status, details.ranks) : [];
  const line = details?.columns.length ? timeline(details.columns, live) : null;
  const [worst] = alarms(status);
  const chain = worst && isOpen(worst) && chainView(worst);
  const waiting = details ? "No history has been recorded yet." : "Loading…";
  return [
    jobHeading(status),
    silenceNotes(silences.filter((silence) => covers(silence, status.job))),
    verdictView(status, live),
    line && entries.length
      ? heatMapView(status, entries, line, route.zoom)
      : section("heat", "Ranks over time", h("p", {}, waiting)),
    line && stepTimeView(status, line),
    chain && section("waits", "Who waits for whom", chain),
    incidentsView(status),
    sourcesView(status),
    operationsView(status),
  ];
}

const jobFacts = (status) =>
  present([
    status.ranks_seen < status.world
      ? `${number(status.ranks_seen)} of ${counted(status.world, "rank")}`
      : counted(status.ranks_seen, "rank"),
    status.step != null && `step ${number(status.step)}`,
    status.attempt > 0 && `attempt ${status.attempt}`,
    status.namespace && `namespace ${status.namespace}`,
  ]).join(" · ");

const jobHeading = (status) =>
  h("div", { class: "heading", "data-key": "heading" },
    stateBadge(status.state),
    h("h1", {}, status.job),
    h("span", { class: "muted" }, jobFacts(status)));

function incidentsView({ incidents }) {
  return section("incidents", "Incidents",
    incidents.length ? incidents.toReversed().map(incidentEntry) : h("p", {}, "None."));
}

function incidentEntry(incident) {
  const facts = present([
    `Began ${stamp(incident.started_ns)}`,
    `detected ${stamp(incident.detected_ns)}`,
    !isOpen(incident) && `ended ${stamp(incident.resolved_ns)}`,
    `attempt ${incident.attempt}`,
    incident.severity,
    incident.gpu_seconds_lost >= 1 && `${gpuTime(incident.gpu_seconds_lost)} lost`,
    incident.hosts.length > 0 && `on ${listed(incident.hosts, 64)}`,
  ]);
  return h("details", { "data-key": incident.id, "data-tone": incidentTone(incident) },
    h("summary", {},
      h("span", { class: "muted" }, stamp(incident.started_ns)), " ",
      h("strong", {}, `${incidentTitle(incident)} · ${incidentStanding(incident)}`), " ",
      incident.summary),
    h("p", { class: "muted" }, facts.join(" · ")),
    actionList(incident),
    evidenceList(incident),
    incident.advice && h("p", {}, incident.advice),
    chainView(incident));
}

function sourcesView(status) {
  const losses = present([
    status.skipped_lines > 0 && `${counted(status.skipped_lines, "line")} skipped`,
    status.lost_records > 0 && `${counted(status.lost_records, "record")} lost`,
    status.dropped_records > 0 && `${counted(status.dropped_records, "record")} dropped at a limit`,
    status.uncompared_calls > 0 &&
      `${counted(status.uncompared_calls, "call")} not checked for a mismatch`,
  ]);
  return section("sources", "Sources",
    table(["Format", "Ranks", "Cannot show"], status.sources.map((source) => [
      source.name, number(source.ranks), source.cannot.map(words).join(", ") || "–",
    ])),
    h("p", { class: "muted" }, [counted(status.spans, "span"), ...losses].join(" · ")),
    h("ul", {}, status.problems.map((problem) => h("li", {}, h("code", {}, problem)))));
}

function operationsView({ operations }) {
  const rows = operations.slice(0, SHOWN_OPERATIONS).map((operation) => [
    operation.name,
    number(operation.count),
    duration(operation.total_ns / Math.max(1, operation.count)),
    duration(operation.longest_ns),
  ]);
  return rows.length > 0 &&
    section("operations", "Where the time goes", table(["Span", "Count", "Mean", "Longest"], rows));
}
