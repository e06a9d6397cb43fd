// Text from the cache only ever becomes text nodes and attribute values, never markup.

const { cache, platforms, rows } = JSON.parse(document.getElementById("data").textContent);
const PAGE_ROWS = 200; // thousands of rows at once would make sorting and typing slow
const NOISE = 1.03; // times closer than this count as the same
const REPLAYED = "replayed";
const OUTCOMES = {
  wrong: ["gave a wrong result", "bad"],
  overrun: ["wrote out of bounds", "bad"],
  crash: ["crashed", "bad"],
  hang: ["hung", "bad"],
  build: ["did not build", "muted"],
  run: ["did not run", "muted"],
  memory: ["out of memory", "muted"],
  excluded: ["excluded", "muted"],
};

// Elements and figures

const find = (selector, within = document) => within.querySelector(selector);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const badge = (text, tone = "muted") => html("span", { class: `badge ${tone}` }, text);
const clipped = (text) => html("span", { class: "clip", title: text }, text);

function bar(tone, size) {
  const node = html("i", { class: tone });
  Object.assign(node.style, size); // the page's policy forbids style attributes
  return node;
}

const whole = (number) => number.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const micros = (time) => time.toFixed(time < 10 ? 2 : 1);
const times = (ratio) => `${ratio.toFixed(2)}×`;
const toneOf = (ratio) => (ratio >= NOISE ? "good" : ratio < 1 / NOISE ? "bad" : "muted");
const highest = (items) => items.reduce((best, item) => (item.ratio > best.ratio ? item : best), items[0]);
const geometricMean = (items) => Math.exp(items.reduce((sum, item) => sum + Math.log(item.ratio), 0) / items.length);
const platformName = (platform) => (platform.replay ? `${REPLAYED} ` : "") + platform.label;

function bytes(count) {
  const power = Math.min(3, Math.floor(Math.log2(count || 1) / 10));
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function meter(ratio, most) {
  const share = ratio < NOISE ? 0 : Math.log(ratio) / Math.log(Math.max(most, 2));
  const fill = bar("", { width: `${100 * share}%` });
  return html("span", { class: toneOf(ratio) }, html("b", {}, times(ratio)), html("span", { class: "meter" }, fill));
}

// At a glance

function tile(title, figure, note, tone = "") {
  const lines = [html("p", { class: `figure ${tone}` }, figure), html("p", { class: "muted", title: note }, note)];
  return html("div", { class: "card" }, html("h2", {}, title), lines);
}

/** Each bin is a label and the ratio at which the next bin starts. */
function histogram(title, items, bins) {
  const counts = bins.map(() => 0);
  for (const { ratio } of items) counts[bins.findIndex(([, end]) => ratio < end)] += 1;
  const columns = bins.map(([label], i) => {
    const column = bar(toneOf(i ? bins[i - 1][1] : 0), { height: `${(36 * counts[i]) / Math.max(1, ...counts)}px` });
    return html("div", {}, whole(counts[i]), column, html("span", { class: "muted" }, label));
  });
  return html("div", { class: "card" }, html("h2", {}, title), html("div", { class: "histogram" }, columns));
}

const SAME_AND_FASTER = [
  ["same", NOISE], ["to 1.1×", 1.1], ["to 1.5×", 1.5], ["to 2×", 2], ["to 3×", 3], ["3× up", Infinity],
];

function speedUpsAtAGlance(items) {
  const best = highest(items);
  const faster = items.filter((item) => item.ratio >= NOISE).length;
  const mean = `geometric mean${items.some((item) => item.platform.replay) ? ", with replays" : ""}`;
  return [
    tile("Speed-up over the first guess", best ? times(geometricMean(items)) : "–", mean),
    tile("Largest speed-up", best ? times(best.ratio) : "–", best?.name ?? ""),
    tile("Faster by 3% or more", whole(faster), `of ${counted(items.length, "result")}`),
    histogram("Results by speed-up", items, [["slower", 1 / NOISE], ...SAME_AND_FASTER]),
  ];
}

function comparisonAtAGlance(pairs) {
  const fair = pairs.filter((pair) => pair.fair);
  const count = (tone) => whole(fair.filter((pair) => toneOf(pair.ratio) === tone).length);
  const of = `of ${counted(fair.length, "graph")}`;
  const slower = [["to 0.8×", 0.8], ["to 0.97×", 1 / NOISE]];
  return [
    tile("Speed of B over A", fair.length ? times(geometricMean(fair)) : "–", "geometric mean, tuned plans"),
    tile("B faster by 3% or more", count("good"), of),
    tile("A faster by 3% or more", count("bad"), of),
    histogram("Graphs by speed of B over A", fair, [...slower, ...SAME_AND_FASTER]),
  ];
}

// A table that sorts and filters, under the figures for the rows that match

const collator = new Intl.Collator("en", { numeric: true });
const textColumn = (title, value, cell = (item) => clipped(value(item) || "–")) => ({ title, value, cell });
const numberColumn = (title, value, format) => ({ title, value, cell: (item) => format(value(item)), number: true });
const alignment = (column) => ({ class: column.number ? "number" : "" });

/** Returns the function that gives the table its items. It starts sorted by the column `sortedBy`. */
function resultsTable(section, { columns, sortedBy, glance, onClick }) {
  const [toolbar, filter] = [find(".toolbar", section), find("input", section)];
  const count = html("span", { class: "count muted", role: "status" });
  const [body, more] = [html("tbody"), html("button", { class: "more" }, "Show more")];
  let [items, matching, descending] = [[], [], true];

  const headings = columns.map((column) => {
    const heading = html("th", { scope: "col", ...alignment(column) }, html("button", {}, column.title));
    heading.addEventListener("click", () => {
      descending = column === sortedBy ? !descending : Boolean(column.number);
      sortedBy = column;
      update();
    });
    return heading;
  });

  function showMore() {
    const start = body.querySelectorAll(".row").length;
    for (const item of matching.slice(start, start + PAGE_ROWS)) {
      const line = html("tr", { class: "row" }, columns.map((c) => html("td", alignment(c), c.cell(item))));
      if (onClick) line.addEventListener("click", () => onClick(item, line));
      body.append(line);
    }
    more.hidden = start + PAGE_ROWS >= matching.length;
  }

  function update() {
    const words = filter.value.toLowerCase().split(/\s+/);
    const compare = sortedBy.number ? (a, b) => a - b : collator.compare;
    matching = items.filter((item) => words.every((word) => item.text.includes(word)));
    matching.sort((a, b) => (descending ? -1 : 1) * compare(sortedBy.value(a), sortedBy.value(b)));
    for (const heading of headings) heading.removeAttribute("aria-sort");
    headings[columns.indexOf(sortedBy)].setAttribute("aria-sort", descending ? "descending" : "ascending");
    find(".glance", section).replaceChildren(...glance(matching));
    count.textContent = `${whole(matching.length)} of ${counted(items.length, "row")}`;
    body.replaceChildren();
    showMore();
    if (!matching.length) {
      body.append(html("tr", {}, html("td", { colspan: columns.length, class: "muted" }, "No graph matches.")));
    }
  }

  const table = html("table", { class: "results" }, html("thead", {}, html("tr", {}, headings)), body);
  toolbar.append(count);
  toolbar.after(html("div", { class: "scroll" }, table), more);
  filter.addEventListener("input", update);
  more.addEventListener("click", showMore);
  return (newItems) => {
    items = newItems;
    update();
  };
}

// One graph's candidates

function unpack(packed) {
  const compressed = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

function roundStep(least) {
  const unit = 10 ** Math.floor(Math.log10(least));
  return unit * [1, 2, 2.5, 5, 10].find((multiple) => multiple * unit >= least);
}

function chart(row, candidates) {
  const [width, height, left, top, bottom] = [700, 250, 70, 40, 226];
  // The slowest plans can take a hundred times as long, and would flatten the ones that matter.
  const tallest = Math.min(candidates.at(-1).time_us, 4 * Math.max(row.time_us, row.default_time_us));
  const step = roundStep(tallest / 5);
  const steps = Math.ceil(tallest / step);
  const ceiling = steps * step;
  const slot = Math.min(64, (width - left) / candidates.length);
  const x = (rank) => left + slot * (rank + 0.5);
  const y = (time) => bottom - (bottom - top) * Math.min(1, time / ceiling);

  const grid = Array.from({ length: steps + 1 }, (_, i) => i * step).flatMap((time) => [
    svg("line", { class: "grid", x1: left, x2: width, y1: y(time), y2: y(time) }),
    svg("text", { class: "muted", x: left - 7, y: y(time) + 4, "text-anchor": "end" }, `${+time.toPrecision(4)} µs`),
  ]);
  const bars = candidates.map(({ name, time_us, winner, first_guess }, rank) => {
    const kind = [winner && "winner", first_guess && "guess", time_us > ceiling && "cut"].filter(Boolean).join(" ");
    const box = { x: x(rank) - slot * 0.4, width: slot * 0.8, y: y(time_us), height: bottom - y(time_us) };
    return svg("rect", { class: kind, ...box }, svg("title", {}, `${micros(time_us)} µs: ${name}`));
  });
  // Each label has a line of its own, since the two bars may be neighbours.
  const marked = candidates.filter((candidate) => candidate.winner || candidate.first_guess);
  const marks = marked.map((candidate, i) => {
    const [at, level] = [x(candidates.indexOf(candidate)), 15 + 16 * i];
    const flipped = at > width - 220;
    const role = [candidate.winner && "winner", candidate.first_guess && "first guess"].filter(Boolean).join(" and ");
    const place = { x: at + (flipped ? -5 : 5), y: level, "text-anchor": flipped ? "end" : "start" };
    return svg(
      "g",
      { class: candidate.winner ? "winner" : "guess" },
      svg("line", { x1: at, x2: at, y1: level - 9, y2: y(candidate.time_us) }),
      svg("text", { class: "mark", ...place }, `${role}, ${micros(candidate.time_us)} µs`),
    );
  });
  const level = y(row.default_time_us);
  const guide = svg("line", { class: "guess", x1: left, x2: width, y1: level, y2: level, "stroke-dasharray": "4 4" });
  const cut = candidates.at(-1).time_us > ceiling ? " Pale bars run off the top." : "";
  const caption = svg("text", { class: "muted", x: left, y: height - 6 }, `Point at a bar for its plan.${cut}`);
  const frame = { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Candidates by time" };
  return svg("svg", frame, grid, bars, guide, marks, caption);
}

function facts(row, details) {
  const winner = details.candidates.find((candidate) => candidate.winner);
  const checks = { reference: "against a reference", agreement: "by agreement between plans", none: "not checked" };
  const error = winner.error === null ? "" : `, error ${winner.error.toExponential(1)}`;
  const kept = details.kept < row.tried ? `, ${whole(details.kept)} kept in the cache` : "";
  const day = new Date(1000 * details.created).toISOString().slice(0, 10);
  const pairs = [
    ["Graph", html("code", {}, row.what)],
    ["Winning form", row.form || "the graph as given"],
    ["Winning plan", html("code", {}, row.form ? details.plan.replace(`${row.form}, `, "") : details.plan)],
    ["Workspace", bytes(winner.workspace_bytes)],
    ["Check", checks[details.check] + error],
    ["Search", `${details.search}, ${details.seconds} s, ${whole(row.tried)} tried${kept}`],
    ["L2 cache", row.cold_l2 ? "cold" : "warm"],
    ["Restrictions", row.restrictions],
    [row.platform.replay ? "Replayed" : "Tuned", `${day}, ${row.platform.label}`],
    ...row.caveats.map((caveat) => ["Caveat", html("span", { class: "bad" }, caveat)]),
  ].filter(([, value]) => value);
  return html("dl", {}, pairs.flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]));
}

function foldedList(summary, columns, items) {
  const head = html("tr", {}, columns.map((column) => html("th", alignment(column), column.title)));
  const lines = items.map((item) => html("tr", {}, columns.map((c) => html("td", alignment(c), c.cell(item)))));
  const list = html("div", { class: "scroll" }, html("table", {}, head, lines));
  return html("details", {}, html("summary", {}, summary), list);
}

const CANDIDATE_COLUMNS = [
  textColumn("Candidate", null, ({ name, winner, first_guess }) => [
    html("code", {}, name), winner && badge("winner", "good"), first_guess && badge("first guess", "guess"),
  ]),
  numberColumn("Time (µs)", (candidate) => candidate.time_us, micros),
  numberColumn("Workspace", (candidate) => candidate.workspace_bytes, bytes),
  numberColumn("Error", (candidate) => candidate.error, (error) => error?.toExponential(1) ?? "–"),
];

function failureGroup({ outcome, reason, candidates }) {
  const [words, tone] = OUTCOMES[outcome] ?? [outcome, "muted"];
  const columns = [textColumn("Candidate", null, ([name]) => html("code", {}, name))];
  if (candidates.some(([, own]) => own !== reason)) columns.push(textColumn("Reason", null, ([, own]) => own));
  return foldedList([badge(`${candidates.length} ${words}`, tone), reason], columns, candidates);
}

async function toggleDetails(row, line) {
  const button = find("button", line);
  const wasOpen = button.getAttribute("aria-expanded") === "true";
  button.setAttribute("aria-expanded", !wasOpen);
  if (wasOpen) return line.nextElementSibling.remove();
  const cell = html("td", { colspan: line.cells.length });
  line.after(html("tr", { class: "detail" }, cell)); // before waiting, so that a second click finds it
  const details = await unpack(row.details);
  const { candidates, failures } = details;
  const partial = details.kept < row.tried ? ` (the cache keeps only some of the ${whole(row.tried)} tried)` : "";
  const title = html("h2", {}, `${counted(candidates.length, "timed candidate")}, fastest first${partial}`);
  filled(cell, {}, [
    html("div", { class: "panes" }, html("div", {}, title, chart(row, candidates)), facts(row, details)),
    foldedList("The timed candidates as a list", CANDIDATE_COLUMNS, candidates),
    failures.length > 0 && html("h2", { class: "failures" }, `Rejected or failed${partial}`),
    failures.map(failureGroup),
  ]);
}

// The two views

function labels(row) {
  return [
    row.platform.replay && [REPLAYED, "guess"],
    row.cold_l2 && ["cold L2"],
    row.restrictions && [row.restrictions],
    row.caveats.length && ["caveat", "bad"],
  ].filter(Boolean);
}

function setUpGraphs() {
  const most = highest(rows).ratio;
  const speedUp = numberColumn("Speed-up", (row) => row.ratio, (ratio) => meter(ratio, most));
  const columns = [
    textColumn("Graph", (row) => row.name, (row) => [
      html("button", { class: "name", "aria-expanded": false, title: row.what }, row.name),
      ...labels(row).map((label) => badge(...label)),
    ]),
    textColumn("Operation", (row) => row.op),
    platforms.length > 1 && textColumn("GPU", (row) => row.platform.gpu.replace(/^NVIDIA /, "")),
    platforms.length > 1 && textColumn("cuDNN", (row) => row.platform.cudnn),
    numberColumn("First guess (µs)", (row) => row.default_time_us, micros),
    numberColumn("Tuned (µs)", (row) => row.time_us, micros),
    speedUp,
    textColumn("Form", (row) => row.form),
    numberColumn("Tried", (row) => row.tried, whole),
    numberColumn("Rejected", (row) => row.rejected, whole),
  ].filter(Boolean);
  const settings = { columns, sortedBy: speedUp, glance: speedUpsAtAGlance, onClick: toggleDetails };
  const show = resultsTable(find("#graphs"), settings);
  const picker = find("#platform");
  const update = () => show(rows.filter((row) => !picker.value || row.platform === platforms[picker.value]));
  picker.addEventListener("change", update);
  update();
}

function setUpComparison() {
  const pickers = [find("#side-a"), find("#side-b")];
  const speed = numberColumn("Speed of B over A", (p) => p.ratio, (r) => html("b", { class: toneOf(r) }, times(r)));
  const columns = [
    textColumn("Graph", (pair) => pair.a.name, ({ a, b, fair }) => [
      html("span", { class: "name", title: a.what }, a.name),
      (a.platform.replay || b.platform.replay) && badge(REPLAYED, "guess"),
      a.restrictions && badge(a.restrictions),
      a.caveats.length + b.caveats.length > 0 && badge("caveat", "bad"),
      fair ? a.cold_l2 && badge("cold L2") : badge(`cold L2 on ${a.cold_l2 ? "A" : "B"} only: not counted`, "bad"),
    ]),
    textColumn("Operation", (pair) => pair.a.op),
    numberColumn("A first guess (µs)", (pair) => pair.a.default_time_us, micros),
    numberColumn("B first guess (µs)", (pair) => pair.b.default_time_us, micros),
    numberColumn("A tuned (µs)", (pair) => pair.a.time_us, micros),
    numberColumn("B tuned (µs)", (pair) => pair.b.time_us, micros),
    speed,
  ];
  const show = resultsTable(find("#compare"), { columns, sortedBy: speed, glance: comparisonAtAGlance });
  const rowsOn = (platform) =>
    new Map(rows.filter((row) => row.platform === platform).map((row) => [row.key + row.restrictions, row]));

  function update() {
    const [onA, onB] = pickers.map((picker) => rowsOn(platforms[picker.value]));
    const pairs = [...onA].filter(([id]) => onB.has(id)).map(([id, a]) => {
      const b = onB.get(id);
      return { a, b, ratio: a.time_us / b.time_us, fair: a.cold_l2 === b.cold_l2, text: `${a.text} ${b.text}` };
    });
    const [onlyA, onlyB] = [onA, onB].map((side) => whole(side.size - pairs.length));
    find("#unmatched").textContent = `${onlyA} only on A, ${onlyB} only on B`;
    show(pairs);
  }

  pickers.forEach((picker, side) => {
    picker.selectedIndex = side;
    picker.addEventListener("change", update);
  });
  update();

  const views = ["graphs", "compare"];
  for (const chosen of views) {
    find(`#show-${chosen}`).addEventListener("click", () => {
      for (const view of views) {
        find(`#${view}`).hidden = view !== chosen;
        find(`#show-${view}`).setAttribute("aria-pressed", view === chosen);
      }
    });
  }
}

function setUpHeader() {
  const graphs = counted(new Set(rows.map((row) => row.key)).size, "graph");
  const where = platforms.length > 1 ? counted(platforms.length, "platform") : platformName(platforms[0]);
  find("#subtitle").textContent = `${graphs} on ${where} · ${cache}`;
  const replayed = rows.filter((row) => row.platform.replay).length;
  const notice = `${whole(replayed)} of ${counted(rows.length, "result")} came from a recorded search. `;
  filled(find("#replay"), {}, [html("b", {}, "REPLAY "), notice, "No GPU ran for those, and they are never served."]);
  find("#replay").hidden = !replayed;
  for (const picker of document.querySelectorAll("select")) {
    picker.append(...platforms.map((platform, value) => html("option", { value }, platformName(platform))));
  }
  find("#views").hidden = find("#platform").hidden = platforms.length < 2;
}

for (const row of rows) {
  row.platform = platforms[row.platform];
  row.ratio = row.default_time_us / row.time_us;
  const words = [row.name, row.what, row.form, row.platform.gpu, row.platform.cudnn, ...labels(row).map(([l]) => l)];
  row.text = words.join(" ").toLowerCase();
}
rows.sort((a, b) => collator.compare(a.name, b.name)); // settles ties in the other columns
setUpHeader();
setUpGraphs();
if (platforms.length > 1) setUpComparison();
