// What an opened row shows: the graph's candidates, and the facts of its search.

const TIE = 1.01; // as in the search
const OUTCOMES = {
  wrong: ["gave a wrong result", "bad"],
  overrun: ["wrote out of bounds", "bad"],
  crash: ["crashed", "bad"],
  hang: ["hung", "bad"],
  slow: ["was too slow", "muted"],
  build: ["did not build", "muted"],
  run: ["did not run", "muted"],
  memory: ["out of memory", "muted"],
  excluded: ["excluded", "muted"],
};

function unpack(packed) {
  const compressed = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

/** Why the winner won, where the chart leaves that in doubt. */
function verdict(candidates) {
  const winner = candidates.find((candidate) => candidate.winner);
  const rival = candidates.find((candidate) => !candidate.winner); // the fastest of the rest
  if (!rival || rival.time_us > winner.time_us * TIE) return "";
  const rule = "A tie goes to the first guess, then to a plan with no form, then to the least workspace.";
  if (rival.time_us * TIE >= winner.time_us) return `Another candidate is within 1%, which is a tie. ${rule}`;
  const lower = (100 * (1 - rival.time_us / winner.time_us)).toFixed(1);
  return (
    `Another candidate reads ${lower}% lower, but that time is from the search, perhaps from a single run. ` +
    `The best were then raced in turns, and the winner was timed afresh. Within 1% is a tie. ${rule}`
  );
}

function limitInWords(row) {
  if (row.limit_us === null) return `unknown: ${row.limit_basis}`;
  const least = row.limit_us < 1 ? row.limit_us.toPrecision(2) : micros(row.limit_us);
  const words = `${least} µs, set by ${row.limit_basis}. The plan takes ${roughTimes(row.over)} as long.`;
  if (row.over < 1) return `${words} It can be faster where data stays in the L2 cache, or some work can be skipped.`;
  if (row.limit_us < 2) return `${words} Much of so short a time is the cost of starting any kernel.`;
  return words;
}

function deepSearchInWords(row) {
  return {
    "not run": "not run. With --search deep, tuning tries every form, and the engines' knobs.",
    "not possible": "not possible for a pygraph.",
    unfinished: `unfinished: its budget of ${row.deep_budget_s} s was too short. A larger one may find more.`,
    finished: "finished: it ran out of candidates before it ran out of time.",
  }[row.deep];
}

function facts(row, details) {
  const winner = details.candidates.find((candidate) => candidate.winner);
  const guess = details.candidates.find((candidate) => candidate.first_guess);
  const checks = { reference: "against a reference", agreement: "by agreement between plans", none: "not checked" };
  const error = winner.error === null ? "" : `, error ${winner.error.toExponential(1)}`;
  const kept = details.kept < row.tried ? `, ${whole(details.kept)} kept in the cache` : "";
  const day = new Date(1000 * details.created).toISOString().slice(0, 10);
  const pairs = [
    ["Graph", html("code", {}, row.what)],
    ["Epilogue", row.epilogue && html("code", {}, row.epilogue)],
    ["Operands", row.operands.join(", ")],
    ["Names", row.names.length > 1 && row.names.join(", ")],
    ["Winning form", row.form || "the graph as given"],
    ["Winning plan", html("code", {}, row.form ? details.plan.replace(`${row.form}, `, "") : details.plan)],
    ["First guess", !isOverCudnn(row) && `${row.baseline}'s, as cuDNN gave no working plan: ${guess.name}`],
    ["Workspace", bytes(winner.workspace_bytes)],
    ["Check", checks[details.check] + error],
    ["Search", `${details.search}, ${details.seconds} s, ${whole(row.tried)} tried${kept}`],
    ["Deep search", deepSearchInWords(row)],
    ["GPU's limit", limitInWords(row)],
    ["L2 cache", row.cold_l2 ? "cold" : "warm"],
    ["Restrictions", row.restrictions],
    [row.platform.replay ? "Replayed" : "Tuned", `${day}, ${row.platform.label}`],
    ...row.caveats.map((caveat) => ["Caveat", html("span", { class: "bad" }, caveat)]),
  ].filter(([, value]) => value);
  return html("dl", {}, pairs.flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]));
}

function foldedList(summary, columns, items) {
  const head = html("tr", { class: "head" }, columns.map((column) => html("th", alignment(column), column.title)));
  const lines = items.map((item) => html("tr", {}, columns.map((column) => dataCell(column, item))));
  const list = html("div", { class: "scroll" }, html("table", {}, head, lines));
  return html("details", {}, html("summary", {}, summary), list);
}

const CANDIDATE_COLUMNS = [
  textColumn("Candidate", null, ({ name, winner, first_guess }) => [
    html("code", {}, name), winner && badge("winner", "good"), first_guess && badge("first guess", "guess"),
  ]),
  numberColumn("Time (µs)", (candidate) => candidate.time_us, micros),
  numberColumn("Workspace", (candidate) => candidate.workspace_bytes, bytes),
  numberColumn("Error", (candidate) => candidate.error, (error) => error.toExponential(1)),
];

const NAME_COLUMN = textColumn("Candidate", null, ([name]) => html("code", {}, name));

function unrecordedGroup(names, partial) {
  const words = `not in the recording, so the replay could not time them. They may work on a GPU${partial}`;
  return foldedList([badge(`${names.length} skipped`), words], [NAME_COLUMN], names.map((name) => [name]));
}

function failureGroup({ outcome, reason, candidates }) {
  const [words, tone] = OUTCOMES[outcome] ?? [outcome, "muted"];
  const columns = [NAME_COLUMN];
  if (candidates.some(([, own]) => own !== reason)) columns.push(textColumn("Reason", null, ([, own]) => own));
  return foldedList([badge(`${candidates.length} ${words}`, tone), reason], columns, candidates);
}

async function fillDetails(row, cell) {
  const chartWidth = Math.min(700, cell.clientWidth - 28); // drawn to size, since scaling would shrink its words
  const details = await unpack(row.details);
  const { candidates, failures, unrecorded } = details;
  const partial = details.kept < row.tried ? ` (the cache keeps only some of the ${whole(row.tried)} tried)` : "";
  const title = html("h2", {}, `${counted(candidates.length, "timed candidate")}, fastest first${partial}`);
  const why = verdict(candidates);
  const plot = html("div", {}, title, chart(row, candidates, chartWidth), why && html("p", { class: "verdict" }, why));
  filled(cell, {}, [
    html("div", { class: "panes" }, plot, facts(row, details)),
    foldedList(`The ${counted(candidates.length, "timed candidate")} as a list`, CANDIDATE_COLUMNS, candidates),
    unrecorded.length > 0 && unrecordedGroup(unrecorded, partial),
    failures.length > 0 && html("h2", { class: "failures" }, `Rejected or failed${partial}`),
    failures.map(failureGroup),
  ]);
}
