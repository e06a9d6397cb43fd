// Elements and figures. Text from the cache only ever becomes text nodes and attribute values, never markup.

const NOISE = 1.03; // times closer than this count as the same
const REPLAYED = "replayed";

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
const roughTimes = (ratio) => `${ratio < 100 ? ratio.toFixed(1) : whole(Math.round(ratio))}×`;
const toneOf = (ratio) => (ratio >= NOISE ? "good" : ratio < 1 / NOISE ? "bad" : "muted");
const highest = (items, key) => items.reduce((best, item) => (item[key] > best[key] ? item : best), items[0]);
const geometricMean = (items) => Math.exp(items.reduce((sum, item) => sum + Math.log(item.ratio), 0) / items.length);
const isOverCudnn = (row) => row.baseline === "cuDNN";
const baselineName = (row) => `${row.baseline}'s first guess`;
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
