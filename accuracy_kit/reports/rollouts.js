// The pictures of rollouts.py, drawn with the helpers of page.html.
"use strict";
const CAUSE_COLOURS = {
  weights: "#cf2e2e", tokens: "#7a3fd1", sampling: "#e08700", routing: "#0e9384", dropout: "#dd2590", rounding: "#175cd3",
};
const GAP_PLOT = { left: 96, right: 1070, unknown: 12, top: 36, bottom: 226, zero: 250 };

// Whole numbers of the form 1, 2 or 5 times a power of ten.
function roundNumbers(upTo) {
  const numbers = [];
  for (let power = 1; power <= upTo; power *= 10) numbers.push(power, 2 * power, 5 * power);
  return numbers;
}

function stepTicks(first, last) {
  const stride = roundNumbers(last - first).find((number) => (last - first) / number <= 12) ?? 1;
  const start = Math.ceil(first / stride) * stride;
  return Array.from({ length: Math.floor((last - start) / stride) + 1 }, (_, i) => start + i * stride);
}

function positionTicks(first, last) {
  return [first, ...roundNumbers(last).filter((number) => number > first && number <= last)];
}

// A logarithm has no place for zero or for a figure that is unknown, so each has a row of its own.
function gapAxis(svg, values, hasUnknown) {
  const { left, right, unknown, top, bottom, zero } = GAP_PLOT, [at, powers] = logAxis(values, bottom, top);
  const y = (value) => (value === null ? unknown : value > 0 ? at(value) : zero);
  const ticks = values.some((value) => value > 0) ? powers.map((power) => [power, power.toExponential(0)]) : [];
  for (const [value, text] of [[0, "0"], ...ticks, ...(hasUnknown ? [[null, "unknown"]] : [])]) {
    add(svg, "path", "", { d: `M${left - 12} ${y(value)}H${right + 12}`, stroke: value > 0 ? "#e3e8ef" : "#c3cad5" });
    add(svg, "text", text, { x: left - 18, y: y(value) + 4, "text-anchor": "end" });
  }
  add(svg, "text", "gap in nats (log scale)", { transform: `translate(14 ${(top + zero) / 2}) rotate(-90)`, "text-anchor": "middle" });
  return y;
}

// Each of `lines` has a `name`, a `colour`, a `width` and how to get its `value` of a point.
function drawGaps(id, title, points, lines, { label, scale, ticksOf }) {
  if (!points.length) return;
  const { left, right, zero } = GAP_PLOT, section = add(find("#rollouts"), "section", "", { id });
  add(section, "h2", title);
  const legend = add(section, "div", "", { class: "legend hint" });
  const svg = add(section, "svg", "", { viewBox: `0 0 1100 ${zero + 42}`, role: "img", "aria-label": title });
  const caption = add(section, "output", "Point at the picture for its figures.", { class: "hint" });
  const series = lines.map((line) => ({ ...line, values: points.map((point) => line.value(point) ?? null) }))
    .filter(({ values, marksUnknown }) => marksUnknown || values.some((value) => value !== null));
  const y = gapAxis(svg, series.flatMap(({ values }) => values), series.some((line) => line.marksUnknown && line.values.includes(null)));
  const first = points[0].at, last = points.at(-1).at;
  const x = (at) => left + (right - left) * (last > first ? (scale(at) - scale(first)) / (scale(last) - scale(first)) : 0.5);
  for (const tick of ticksOf(first, last)) add(svg, "text", tick.toLocaleString("en"), { x: x(tick), y: zero + 20, "text-anchor": "middle" });
  add(svg, "text", label, { x: (left + right) / 2, y: zero + 38, "text-anchor": "middle" });
  for (const { name, colour, width, values, marksUnknown, dashes } of series) {
    const group = add(svg, "g", "", { "data-name": name, fill: colour, stroke: colour });
    const move = (value, i) => `${i && values[i - 1] !== null ? "L" : "M"}${x(points[i].at)} ${y(value)}`;
    const d = values.map((value, i) => (value === null ? "" : move(value, i))).join("");
    add(group, "path", "", { d, fill: "none", "stroke-width": width, "stroke-linejoin": "round", "stroke-dasharray": dashes ?? "none" });
    values.forEach((value, i) => {
      // A point with no neighbour is on no line.
      const isAlone = value === null || ((values[i - 1] ?? null) === null && (values[i + 1] ?? null) === null);
      if ((value !== null || marksUnknown) && (isAlone || (points.length <= 64 && !dashes))) {
        add(group, "circle", "", { cx: x(points[i].at), cy: y(value), r: width / 2 + 2, stroke: "none" });
      }
    });
    addKey(legend, dashes ? `repeating-linear-gradient(90deg,${colour} 0 3px,#fff 3px 4px)` : colour, name);
  }
  svg.onmousemove = (event) => {
    const box = svg.getBoundingClientRect(), away = (point) => Math.abs(x(point.at) - (1100 * (event.clientX - box.left)) / box.width);
    caption.textContent = points.reduce((nearest, point) => (away(point) < away(nearest) ? point : nearest)).label;
  };
}

function drawRollouts({ steps, positions, causes, limit, worst }) {
  const totals = [
    { name: "largest", colour: "#667085", width: 1, value: (point) => point.largest, marksUnknown: true },
    { name: "mean", colour: "#c3cad5", width: 6, value: (point) => point.mean, marksUnknown: true },
  ];
  const rounding = { name: limit, colour: "#1c2430", width: 1.5, dashes: "6 4", value: (point) => point.rounding };
  const parts = causes.map((cause) => (
    { name: cause, colour: CAUSE_COLOURS[cause] ?? "#7a4b1e", width: 1.5, value: (point) => point.causes?.[cause] }));
  drawGaps("gap-by-step", "The gap between the sampler's and the trainer's log-probabilities, and each cause's part of its mean",
    steps, [...totals, ...parts, rounding], { label: "step", scale: (at) => at, ticksOf: stepTicks });
  drawGaps("gap-by-position", "The gap by position", positions, [...totals, rounding],
    { label: "position in the completion (log scale)", scale: Math.log1p, ticksOf: positionTicks });
  if (!worst.length) return;
  const section = add(find("#rollouts"), "section", "", { id: "worst-tokens" });
  add(section, "h2", "The tokens with the largest gap");
  const table = add(section, "table");
  addRow(table, ["Step", "Rank", "Sample", "Position", "Token id", "Sampler's log-probability", "Trainer's", "Gap"], "th");
  for (const cells of worst) addRow(table, cells);
}

if (data.rollouts) drawRollouts(data.rollouts);
