// Loads what the address names, draws it, and keeps it fresh.

const POLL_MS = 2000;
// Ranks and history are large, so they are fetched less often unless the verdict changes.
const DETAILS_MS = 4000;
const DETAILS_MS_PER_RANK = 1;
// Workers report a job that is not over every 15 s at the least.
const STALE_NS = 60 * SECOND;

const saved = JSON.parse(document.getElementById("saved").textContent);
const source = saved ? new SavedSource(saved) : new ApiSource();
const onlyJob = saved?.jobs.length === 1 ? saved.jobs[0].status.job : null;
const main = document.querySelector("main");

let visit = 0;
let timer;
let answeredNs = null;
let kept = { job: null };

const isStale = (status) =>
  source.live && !ENDED_STATES.includes(status.state) &&
  source.nowNs - status.updated_ns > STALE_NS;

function warn(text) {
  patch(document.getElementById("trouble"), text);
  document.body.classList.toggle("doubtful", Boolean(text));
}

function show(title, view, warning) {
  document.title = `${title} · rankwatch`;
  patch(main, view);
  warn(warning);
  answeredNs = Date.now() * 1e6;
  const freshness = source.live ? `Live · ${clock(answeredNs)}` : "Replay of saved traces";
  patch(document.getElementById("freshness"), freshness);
}

async function loadJobs(route, isCurrent) {
  const [page, hosts, silences] =
    await Promise.all([source.jobs(route), source.hosts(), source.silences()]);
  if (!page) throw new Error("The server has no API at this address.");
  if (!isCurrent()) return;
  const stale = page.jobs.filter(isStale).length;
  show(
    page.states.hung ? `${page.states.hung} hung` : "Jobs",
    jobsView({ page, hosts, silences }, route, isStale),
    stale > 0 && `Stale: no worker has updated ${counted(stale, "job")} lately. Check the workers.`,
  );
}

async function loadJob(route, isCurrent) {
  const [status, silences] = await Promise.all([source.status(route.job), source.silences()]);
  if (!isCurrent()) return;
  if (!status) {
    show("No such job", h("p", { class: "panel calm" },
      "No job is named ", h("strong", {}, route.job), ". It may have been forgotten. ",
      h("a", { href: jobsLink() }, "See all jobs")));
    return;
  }
  if (kept.job !== route.job) kept = { job: route.job };
  const draw = () => showJob({ status, silences, details: kept.details }, route);
  draw();
  const verdict = JSON.stringify([status.state, alarms(status).map((i) => [i.id, i.culprits])]);
  if (verdict === kept.verdict && performance.now() < kept.until) return;
  const details = await source.details(route.job);
  if (!isCurrent()) return;
  const until = performance.now() + Math.max(DETAILS_MS, DETAILS_MS_PER_RANK * status.ranks_seen);
  kept = { job: route.job, details, verdict, until };
  draw();
}

function showJob(job, route) {
  const { status } = job;
  const worst = alarms(status).find(isOpen);
  const age = duration(source.nowNs - status.updated_ns);
  show(
    present([words(status.state), worst && blamed(worst), status.job]).join(" · "),
    jobView(job, route, source.live),
    isStale(status) && `Stale: no worker has updated this job for ${age}. Check the workers.`,
  );
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++visit;
  const isCurrent = () => mine === visit;
  const route = currentRoute();
  route.job ??= onlyJob;
  try {
    await (route.job ? loadJob : loadJobs)(route, isCurrent);
  } catch (error) {
    if (!isCurrent()) return;
    const since = answeredNs ? ` What you see is from ${clock(answeredNs)}.` : "";
    warn(`${error.message}${since}${source.live ? " Trying again." : ""}`);
    patch(document.getElementById("freshness"), "Not live");
  }
  if (source.live && isCurrent()) timer = setTimeout(refresh, POLL_MS);
}

addEventListener("hashchange", ({ oldURL, newURL }) => {
  // Zooming and filtering change only the query, and keep the reader's place.
  const moved = new URL(oldURL).hash.split("?")[0] !== new URL(newURL).hash.split("?")[0];
  if (moved) scrollTo(0, 0);
  refresh();
});
// Browsers slow the timers of a hidden tab to one a minute.
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
