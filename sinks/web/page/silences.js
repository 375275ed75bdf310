// Silences, so that nobody takes a quiet channel for a healthy job.

/** Whether a silence's shell-style pattern matches the job. */
function covers({ jobs: pattern }, job) {
  const source = pattern.replace(/\[(!?)([^\]]+)\]|[^]/gu, (token, negated, members) => {
    if (members) return `[${negated && "^"}${members.replace(/[\\^[]/g, "\\$&")}]`;
    if (token === "*") return ".*";
    return token === "?" ? "." : token.replace(/[\\^$.+()[\]{}|/]/, "\\$&");
  });
  try {
    return pattern === job || new RegExp(`^${source}$`, "su").test(job);
  } catch {
    return false; // A range such as [z-a], which matches nothing.
  }
}

const silenceNotes = (silences) =>
  silences.map(({ jobs: pattern, until_ns: until, reason }) =>
    h("p", { class: "panel silence", "data-key": `silence ${pattern}` },
      "Alerts for ", h("strong", {}, pattern), ` are silenced until ${stamp(until)}`,
      reason ? `: ${reason}` : "."));
