// The page's two views, and its start.

const { cache, model, platforms, rows, spellings, without_plan: untuned } = JSON.parse(find("#data").textContent);
const DEEP_TONES = { finished: "good", unfinished: "guess" };
const UNKNOWN = "unknown";
const MOST_NAMES = 3; // beside a row's own; the opened row has them all

function labels(row) {
  return [
    row.platform.replay && [REPLAYED, "guess"],
    !isOverCudnn(row) && [`over ${baselineName(row)}`],
    row.cold_l2 && ["cold L2"],
    row.restrictions && [row.restrictions],
    row.caveats.length && ["caveat", "bad"],
  ].filter(Boolean);
}

function pairLabels(a, b) {
  return [
    (a.platform.replay || b.platform.replay) && [REPLAYED, "guess"],
    !isOverCudnn(a) && [`${baselineName(a)} on A`],
    !isOverCudnn(b) && [`${baselineName(b)} on B`],
    a.restrictions && [a.restrictions],
    a.caveats.length + b.caveats.length > 0 && ["caveat", "bad"],
    a.cold_l2 && b.cold_l2 && ["cold L2"],
    a.cold_l2 !== b.cold_l2 && [`cold L2 on ${a.cold_l2 ? "A" : "B"} only: not counted`, "bad"],
  ].filter(Boolean);
}

/** What the filter looks in: every word that the row shows beside its figures, with these labels. */
function searchableRow(row, shownLabels) {
  const { gpu, cudnn } = row.platform;
  const cells = [gpu, cudnn, row.over === null ? UNKNOWN : "", row.deep, row.form];
  // People space an expression in many ways.
  const epilogue = row.epilogue ? ["epilogue", row.epilogue, row.epilogue.replaceAll(" ", ""), ...row.operands] : [];
  const words = [row.what, ...row.settings, ...epilogue, ...cells, ...shownLabels.map(([label]) => label)];
  return searchable(row.names, row.shapes, words);
}

/** The lines under a row's name. */
function description(row) {
  const others = row.names.slice(1, 1 + MOST_NAMES).join(", ");
  const hidden = row.names.length - 1 - MOST_NAMES;
  const words = (texts, tone) => texts.flatMap((text) => [html("span", { class: tone }, text), " "]);
  return [
    others && html("p", { class: "also muted" }, `also ${others}`, hidden > 0 && ` and ${whole(hidden)} more`),
    html("p", { class: "shape" }, words([row.op, ...row.shapes], ""), words(row.settings, "muted")),
    row.epilogue && html("p", { class: "epilogue" }, words(["epilogue"], "muted"), html("code", {}, row.epilogue)),
    row.operands.length > 0 && html("p", { class: "operands muted" }, row.operands.join(", ")),
  ];
}

/** Calls `update` now, and whenever the pickers may have changed. */
function follow(pickers, update) {
  for (const picker of pickers) picker.addEventListener("change", update);
  // On the way back to a page that it did not keep, a browser refills the controls and sends them no event.
  addEventListener("pageshow", (event) => event.persisted || update());
  update();
}

function setUpGraphs() {
  const most = highest(rows, "ratio").ratio;
  const speedUp = numberColumn("Speed-up", (row) => row.ratio, (ratio) => meter(ratio, most));
  const percent = (part) => `${(100 * part).toFixed(1)}%`;
  const share = "share" in rows[0] && numberColumn("Share of the step", (row) => row.share, percent);
  const columns = [
    textColumn("Graph", (row) => row.name, (row) => [
      html("button", { class: "name", title: row.what }, row.name),
      ...labels(row).map((label) => badge(...label)),
      ...description(row),
    ]),
    platforms.length > 1 && textColumn("GPU", (row) => row.platform.gpu.replace(/^NVIDIA /, "")),
    platforms.length > 1 && textColumn("cuDNN", (row) => row.platform.cudnn),
    share,
    share && numberColumn("Calls", (row) => row.calls, whole),
    numberColumn("First guess (µs)", (row) => row.default_time_us, micros),
    numberColumn("Tuned (µs)", (row) => row.time_us, micros),
    speedUp,
    numberColumn("Over the limit", (row) => row.over, roughTimes, UNKNOWN),
    numberColumn("Time left (µs)", (row) => row.left_us, micros),
    textColumn("Deep search", (row) => row.deep, (row) =>
      html("span", { class: `state ${DEEP_TONES[row.deep] ?? "muted"}` }, row.deep),
    ),
    textColumn("Form", (row) => row.form),
    numberColumn("Tried", (row) => row.tried, whole),
    numberColumn("Rejected", (row) => row.rejected, whole),
  ].filter(Boolean);
  const settings = { columns, lead: share || speedUp, glance: speedUpsAtAGlance, spellings, fillDetails };
  const show = resultsTable(find("#graphs"), settings);
  const picker = find("#platform");
  const update = () => show(rows.filter((row) => !picker.value || row.platform === platforms[picker.value]));
  follow([picker], update);
}

/** Pairs the rows that were timed alike. A warm row meets a cold one only if neither has a better partner. */
function paired(onA, onB) {
  const id = (row, cold) => `${row.key} ${row.restrictions} ${cold}`;
  const [byIdA, byIdB] = [onA, onB].map((side) => new Map(side.map((row) => [id(row, row.cold_l2), row])));
  return onA.flatMap((a) => {
    const [alike, unlike] = [id(a, a.cold_l2), id(a, !a.cold_l2)];
    const b = byIdB.get(alike) ?? (byIdA.has(unlike) ? undefined : byIdB.get(unlike));
    if (!b) return [];
    const texts = [a, b].map((row) => searchableRow(row, pairLabels(a, b)));
    return { a, b, ratio: a.time_us / b.time_us, fair: a.cold_l2 === b.cold_l2, texts };
  });
}

function setUpComparison() {
  const pickers = [find("#side-a"), find("#side-b")];
  const speed = numberColumn("Speed of B over A", (p) => p.ratio, (r) => html("b", { class: toneOf(r) }, times(r)));
  const columns = [
    textColumn("Graph", (pair) => pair.a.name, ({ a, b }) => [
      html("span", { class: "name", title: a.what, tabindex: -1 }, a.name),
      ...pairLabels(a, b).map((label) => badge(...label)),
      ...description(a),
    ]),
    numberColumn("A first guess (µs)", (pair) => pair.a.default_time_us, micros),
    numberColumn("B first guess (µs)", (pair) => pair.b.default_time_us, micros),
    numberColumn("A tuned (µs)", (pair) => pair.a.time_us, micros),
    numberColumn("B tuned (µs)", (pair) => pair.b.time_us, micros),
    speed,
  ];
  const show = resultsTable(find("#compare"), { columns, lead: speed, glance: comparisonAtAGlance, spellings });

  function update() {
    const [onA, onB] = pickers.map((picker) => rows.filter((row) => row.platform === platforms[picker.value]));
    const pairs = paired(onA, onB);
    const [onlyA, onlyB] = [onA, onB].map((side) => whole(side.length - pairs.length));
    find("#unmatched").textContent = `${onlyA} only on A, ${onlyB} only on B`;
    show(pairs);
  }

  pickers.forEach((picker, side) => (picker.selectedIndex = side));
  follow(pickers, update);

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
  if (model) find("#subtitle").append(` · ${model.name}${model.call ?? ""}`);
  const replayed = rows.filter((row) => row.platform.replay).length;
  const notice = `${whole(replayed)} of ${counted(rows.length, "result")} came from a recorded search. `;
  filled(find("#replay"), {}, [html("b", {}, "REPLAY "), notice, "No GPU ran for those, and they are never served."]);
  find("#replay").hidden = !replayed;
  if (untuned.length) {
    const lacking = html("summary", {}, `No plan is stored for ${whole(untuned.length)} of the workload's graphs`);
    const names = html("p", {}, untuned.join(", "));
    find("main").before(html("details", { id: "untuned", class: "notice" }, lacking, names));
  }
  for (const picker of document.querySelectorAll("select")) {
    picker.append(...platforms.map((platform, value) => html("option", { value }, platformName(platform))));
  }
  find("#views").hidden = find("#platform").hidden = platforms.length < 2;
}

for (const row of rows) {
  row.platform = platforms[row.platform];
  row.ratio = row.default_time_us / row.time_us;
  row.name = row.names[0] ?? `${row.op} ${row.shapes[0]?.split("=").at(-1) ?? ""}`;
  row.over = row.limit_us === null ? null : row.time_us / row.limit_us;
  row.left_us = row.limit_us === null ? null : Math.max(0, row.time_us - row.limit_us);
  row.texts = [searchableRow(row, labels(row))];
}
rows.sort((a, b) => collator.compare(a.name, b.name)); // settles ties in the other columns
setUpHeader();
setUpGraphs();
if (platforms.length > 1) setUpComparison();
