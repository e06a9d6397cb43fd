// Which rows the words in the filter box find.

/** Lower case, with one spelling for shapes: "(8, 3, 32)" becomes "[8x3x32]". */
function normalized(text) {
  return text
    .toLowerCase()
    .replace(/channels[ -](?=first|last)/g, "channels_")
    .replace(/torch\.size\((.*?)\)/g, "$1")
    .replace(/\b\d+(\s*[x×,]\s*\d+)+/g, (sizes) => sizes.match(/\d+/g).join("x"))
    .replace(/\(\s*|\[\s*/g, "[")
    .replace(/,?\s*[)\]]/g, "]");
}

/** What a row is searched in. Shapes are kept apart, so that 3x3 does not find a padding of [3, 3]. */
function searchable(names, shapes, otherWords) {
  const bracketed = shapes.map((shape) => `[${shape.split("=").at(-1)}]`);
  const joined = (words) => words.map(normalized).join(" ");
  return { shapes: joined([...names, ...bracketed]), all: joined([...names, ...shapes, ...otherWords]) };
}

/** The dtypes or layouts that a word is a spelling of. "fp8" is the start of two. */
function meanings(word, spellings) {
  const bare = word.replace(/^(dtype=|layout=)?['"]?(torch\.)?|['"]$/g, "").replaceAll("-", "_");
  return Object.entries(spellings).flatMap(([spelling, name]) => (`${spelling}_`.startsWith(`${bare}_`) ? name : []));
}

function wordTest(word, spellings) {
  let pattern = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  // Numbers are whole: 64 is no part of 640. But layer1 is the start of a name, and finds layer10.
  if (/^\d/.test(word)) pattern = `(?<!\\d)${pattern}`;
  if (/(^|\W|\dx)\d+$/.test(word)) pattern += "(?!\\d)";
  // Four sizes are a tensor's whole shape. Fewer may be a part of one, as 56x56 is.
  if (/^\d+(x\d+){3,}$/.test(word)) pattern = `(?<!\\dx)${pattern}(?!x\\d)`;
  // These are also the ends of other words: bfloat16, unfinished, element.
  if (/^(float|finished$|n[nt]$)/.test(word)) pattern = `(?<![a-z])${pattern}`;
  const field = /^\[?\d+(x\d+)+\]?$/.test(word) ? "shapes" : "all";
  const expression = new RegExp([pattern, ...meanings(word, spellings).map((name) => `\\b${name}\\b`)].join("|"));
  return (text) => expression.test(text[field]);
}

/** Returns a function that says whether a `searchable` text has every word of the query. */
function queryTest(query, spellings) {
  const tests = normalized(query).split(/\s+/).map((word) => wordTest(word.replace(/,$/, ""), spellings));
  return (text) => tests.every((test) => test(text));
}
