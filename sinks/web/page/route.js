// The view is named by the address: `#/?state=hung&offset=100` or `#/jobs/NAME?from=0&to=256`.

const JOB_PATH = "#/jobs/";

function link(path, query) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

const jobsLink = (query = {}) => link("#/", query);
const jobLink = (job, query = {}) => link(JOB_PATH + encodeURIComponent(job), query);

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // A name typed by hand, with a bare "%".
  }
}

function currentRoute() {
  const [path, search] = location.hash.split("?", 2);
  const query = new URLSearchParams(search);
  const count = (name) => Math.max(0, Number.parseInt(query.get(name), 10) || 0);
  return {
    job: (path.startsWith(JOB_PATH) && decoded(path.slice(JOB_PATH.length))) || null,
    state: query.get("state"),
    offset: count("offset"),
    zoom: count("to") > count("from") ? { from: count("from"), to: count("to") } : null,
  };
}
