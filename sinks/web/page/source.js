// Where the data comes from: the API, or the document itself. Both answer the same questions.

const JOBS_PER_PAGE = 100;
const RANKS_PER_REQUEST = 16384;
const MAX_RANKS = 8 * RANKS_PER_REQUEST;
const TIMEOUT_MS = 10000;

class ApiSource {
  live = true;
  /** The server's clock at its last answer, since a laptop's may be far off. */
  nowNs = 0;

  jobs({ state, offset }) {
    return this.#get(link("jobs", { state, offset, limit: JOBS_PER_PAGE }));
  }

  status(job) {
    return this.#get(`jobs/${encodeURIComponent(job)}`);
  }

  async details(job) {
    const path = `jobs/${encodeURIComponent(job)}`;
    const [ranks, history] = await Promise.all([this.#ranks(path), this.#get(`${path}/history`)]);
    return { ranks, columns: history?.columns ?? [] };
  }

  async hosts() {
    return (await this.#get("hosts"))?.hosts ?? [];
  }

  async silences() {
    return (await this.#get("silences"))?.silences ?? [];
  }

  async #ranks(path) {
    let ranks = [];
    for (let offset = 0; offset < MAX_RANKS; offset += RANKS_PER_REQUEST) {
      const page = await this.#get(link(`${path}/ranks`, { offset, limit: RANKS_PER_REQUEST }));
      ranks = ranks.concat(page?.ranks ?? []);
      if (!page || offset + RANKS_PER_REQUEST >= page.total) break;
    }
    return ranks;
  }

  /** Null where the server knows no such thing. */
  async #get(path) {
    // Not a bare relative path: fetch refuses one if the page's address holds a login.
    const url = new URL(`api/v1/${path}`, location.origin + location.pathname);
    const options = { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(url, options).catch(() => {
      throw new Error("The server does not answer.");
    });
    this.nowNs = (Date.parse(response.headers.get("Date")) || Date.now()) * 1e6;
    if (response.ok) return response.json();
    if (response.status === 404) return null;
    if (response.status === 401) throw new Error("The server refuses the login: reload the page.");
    const reason = (await response.json().catch(() => null))?.error;
    throw new Error(`The server answers ${response.status}${reason ? ` (${reason})` : ""}.`);
  }
}

class SavedSource {
  live = false;

  constructor(saved) {
    this.byName = new Map(saved.jobs.map((job) => [job.status.job, job]));
  }

  jobs({ state, offset }) {
    const all = [...this.byName.values()].map((job) => job.status);
    const chosen = all.filter((job) => !state || job.state === state);
    const states = {};
    for (const job of all) states[job.state] = (states[job.state] ?? 0) + 1;
    return { jobs: chosen.slice(offset, offset + JOBS_PER_PAGE), total: chosen.length, states };
  }

  status(job) {
    return this.byName.get(job)?.status ?? null;
  }

  details(job) {
    const { ranks, history } = this.byName.get(job);
    return { ranks, columns: history.columns };
  }

  hosts() {
    return [];
  }

  silences() {
    return [];
  }
}
