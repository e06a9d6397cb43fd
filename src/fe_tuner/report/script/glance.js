// The figures above a table.

function tile(title, figure, note, tone = "") {
  const lines = [html("p", { class: `figure ${tone}` }, figure), html("p", { class: "muted" }, note)];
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
  const overCudnn = items.filter(isOverCudnn);
  const best = highest(overCudnn, "ratio");
  const furthest = highest(items.filter((item) => item.left_us !== null), "left_us");
  const faster = overCudnn.filter((item) => item.ratio >= NOISE).length;
  const own = items.length - overCudnn.length;
  const mean = [
    "geometric mean",
    overCudnn.some((item) => item.platform.replay) && "with replays",
    own && `without the ${whole(own)} over fe_tuner's`,
  ].filter(Boolean);
  return [
    tile("Speed-up over cuDNN's first guess", best ? times(geometricMean(overCudnn)) : "–", mean.join(", ")),
    tile("Largest speed-up", best ? times(best.ratio) : "–", best?.name ?? ""),
    tile("Faster by 3% or more", whole(faster), `of ${counted(overCudnn.length, "result")}`),
    tile("Most time left", furthest ? `${micros(furthest.left_us)} µs` : "–", furthest?.name ?? "no limit is known"),
    histogram("Results by speed-up", overCudnn, [["slower", 1 / NOISE], ...SAME_AND_FASTER]),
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
