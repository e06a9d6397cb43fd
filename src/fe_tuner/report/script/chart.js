// The chart of one graph's timed candidates.

function roundStep(least) {
  const unit = 10 ** Math.floor(Math.log10(least));
  return unit * [1, 2, 2.5, 5, 10].find((multiple) => multiple * unit >= least);
}

const barInWords = ({ name, time_us }) => `${micros(time_us)} µs: ${name}`;

/** Returns the drawing, and the line under it that names the bar at the pointer or the finger. */
function chart(row, candidates, width) {
  const [height, left, top, bottom] = [234, 70, 40, 226];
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
  const bars = candidates.map(({ time_us, winner, first_guess }, rank) => {
    const kind = [winner && "winner", first_guess && "guess", time_us > ceiling && "cut"].filter(Boolean).join(" ");
    const box = { x: x(rank) - slot * 0.4, width: slot * 0.8, y: y(time_us), height: bottom - y(time_us) };
    return svg("rect", { class: kind, ...box }, svg("title", {}, barInWords(candidates[rank])));
  });
  // Each label has a line of its own, since the two bars may be neighbours.
  const marked = candidates.filter((candidate) => candidate.winner || candidate.first_guess);
  const marks = marked.map((candidate, i) => {
    const [at, level] = [x(candidates.indexOf(candidate)), 15 + 16 * i];
    const role = [candidate.winner && "winner", candidate.first_guess && "first guess"].filter(Boolean).join(" and ");
    const label = `${role}, ${micros(candidate.time_us)} µs`;
    const room = 7.2 * label.length; // about its width
    const place = at + 5 + room < width ? { x: at + 5 } : { x: Math.max(at - 5, room), "text-anchor": "end" };
    return svg(
      "g",
      { class: candidate.winner ? "winner" : "guess" },
      svg("line", { x1: at, x2: at, y1: level - 9, y2: y(candidate.time_us) }),
      svg("text", { class: "mark", y: level, ...place }, label),
    );
  });
  const level = y(row.default_time_us);
  const guide = svg("line", { class: "guess", x1: left, x2: width, y1: level, y2: level, "stroke-dasharray": "4 4" });
  const cut = candidates.at(-1).time_us > ceiling ? " Pale bars are cut off." : "";
  const caption = html("p", { class: "caption muted", role: "status" }, `Tap or point at a bar for its plan.${cut}`);
  const frame = { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Candidates by time" };
  const drawing = svg("svg", frame, grid, bars, guide, marks);

  // A bar may be far thinner or lower than a finger, so the nearest one counts.
  function pick({ clientX, clientY }) {
    const point = new DOMPoint(clientX, clientY).matrixTransform(drawing.getScreenCTM().inverse());
    const rank = Math.max(0, Math.min(bars.length - 1, Math.floor((point.x - left) / slot)));
    bars.forEach((each, i) => each.classList.toggle("picked", i === rank));
    caption.textContent = barInWords(candidates[rank]);
  }
  drawing.addEventListener("pointerdown", pick);
  drawing.addEventListener("pointermove", pick);
  return [drawing, caption];
}
