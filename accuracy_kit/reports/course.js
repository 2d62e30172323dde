// The pictures of course.py, drawn with the helpers of page.html.
"use strict";
function drawCourse({ first, last, live, curves, layers, marks, unmarked }) {
  const WIDE = 1100, LEFT = 190, RIGHT = 1084, RELOAD = 5000;
  const BLUE = "#175cd3", PALE = "#9ec0f5", GREY = "#667085", GRID = "#e3e8ef", RED = "#cf2e2e", AMBER = "#b54708";
  const RAMP = [[255, 247, 204], [161, 218, 180], [65, 182, 196], [34, 94, 168], [8, 29, 88]];
  const root = find("#course");
  const x = (step) => LEFT + (RIGHT - LEFT) * (last > first ? (step - first) / (last - first) : 0.5);
  const whole = (number) => number.toLocaleString("en");
  const isNumber = (value) => typeof value === "number";
  const spelled = (value, digits = 6) => {
    if (!isNumber(value)) return value;
    const short = Number(value.toPrecision(digits)), size = Math.abs(short);
    return size && (size < 1e-3 || size >= 1e6) ? short.toExponential().replace("+", "") : String(short);
  };
  const nearest = (items, distance) => items.reduce((best, item) => (distance(item) < distance(best) ? item : best), items[0]);
  const pointer = (event, element) => {
    const box = element.getBoundingClientRect(), zoom = WIDE / box.width;
    return [(event.clientX - box.left) * zoom, (event.clientY - box.top) * zoom];
  };

  // The address keeps the reader's choices, so that they outlast a reload.
  const choices = new URLSearchParams(location.hash.slice(1));
  function choose(key, value) {
    choices.set(key, value);
    history.replaceState(null, "", `#${choices}`);
  }

  function evenTicks(low, high, count, least = 0) {
    const rough = Math.max((high - low) / count, least), power = 10 ** Math.floor(Math.log10(rough));
    const stride = power * [1, 2, 5, 10].find((factor) => factor * power >= rough), start = Math.ceil(low / stride);
    return Array.from({ length: Math.max(Math.floor(high / stride) - start + 1, 0) }, (_, i) => (start + i) * stride);
  }

  function logTicks(low, high) {
    const decades = Math.log10(high) - Math.log10(low);
    if (decades < 0.8) return evenTicks(low, high, 5);
    const powers = evenTicks(Math.floor(Math.log10(low)), Math.log10(high), 7, 1);
    const ticks = powers.flatMap((power) => (decades < 2.2 ? [1, 2, 5] : [1]).map((factor) => Number(`${factor}e${power}`)));
    return ticks.filter((tick) => tick >= low && tick <= high);
  }

  function scale(values, isLog, bottom, top) {
    // A quarter, so that the distance between the largest floats is finite.
    const to = isLog ? Math.log10 : (value) => value / 4;
    const from = (place) => Math.max(isLog ? 1e-320 : -1e308, Math.min(isLog ? 10 ** place : 4 * place, 1e308));
    let low = to(Math.min(...values)), high = to(Math.max(...values));
    const margin = high > low ? (high - low) * 0.06 : isLog ? 0.5 : Math.abs(high) / 2 || 1;
    [low, high] = [low - margin, high + margin];
    const ticks = isLog ? logTicks(from(low), from(high)) : evenTicks(low * 2, high * 2, 6).map((tick) => tick * 2);
    return [(value) => bottom + (top - bottom) * ((to(value) - low) / (high - low)), ticks];
  }

  function stepAxis(svg, top, bottom) {
    for (const step of evenTicks(first, last, 10, 1)) {
      add(svg, "path", "", { d: `M${x(step)} ${bottom}v5`, stroke: GREY });
      add(svg, "text", whole(step), { x: x(step), y: bottom + 17, "text-anchor": x(step) > RIGHT - 8 ? "end" : "middle", class: "step" });
    }
    add(svg, "path", "", { d: `M${LEFT} ${top}V${bottom}H${RIGHT}`, stroke: GREY, fill: "none" });
    add(svg, "text", "step", { x: (LEFT + RIGHT) / 2, y: bottom + 32, "text-anchor": "middle" });
    let free = 0;
    marks.forEach(([step, code], index) => {
      const colour = code === "note" ? GREY : AMBER;
      add(svg, "path", "", { d: `M${x(step)} ${top - 3}V${bottom}`, stroke: colour, "stroke-dasharray": "3 4", opacity: 0.7, class: "mark" });
      if (x(step) < free) return;
      free = x(step) + 22;
      add(svg, "text", index + 1, { x: x(step), y: top - 6, "text-anchor": "middle", style: `fill:${colour};font-weight:600` });
    });
  }

  const marksNear = (across) => marks.filter(([step]) => Math.abs(x(step) - across) < 4).slice(0, 3)
    .map(([step, code]) => ` · ${code} at step ${whole(step)}`).join("");

  // A line is { points, colour, label }, and a point [step, value, the high of its stretch, a name]. A value that is
  // not finite is a word. It has a lane above the axis, as what a logarithm cannot show has one below.
  function chart(holder, caption, title, lines, isLog, height) {
    holder.replaceChildren();
    const svg = add(holder, "svg", "", { viewBox: `0 0 ${WIDE} ${height}`, role: "img", "aria-label": `${title} by step` });
    const top = 20, bottom = height - 36, fits = (value) => isNumber(value) && (!isLog || value > 0);
    const values = lines.flatMap(({ points }) => points.flatMap(([, value, high]) => [value, high ?? value]));
    const hasBroken = !values.every(isNumber), hasLow = values.some((value) => isNumber(value) && !fits(value));
    const known = values.filter(fits), [at, ticks] = known.length ? scale(known, isLog, bottom - 20 * hasLow, top + 20 * hasBroken) : [null, []];
    const y = (value) => (fits(value) ? at(value) : isNumber(value) ? bottom - 7 : top + 7);
    const label = (text, level, attributes) => add(svg, "text", text, { x: LEFT - 8, y: level + 4, "text-anchor": "end", ...attributes });
    for (const tick of ticks) {
      add(svg, "path", "", { d: `M${LEFT} ${y(tick)}H${RIGHT}`, stroke: GRID });
      label(spelled(tick, 8), y(tick), { class: "tick" });
    }
    if (hasBroken) label("NaN or ∞", y("NaN"), { style: `fill:${RED}` });
    if (hasLow) label("0 or less", y(0));
    add(svg, "text", title + (isLog ? " (log)" : ""), { transform: `translate(${LEFT - 84} ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" });
    stepAxis(svg, top, bottom);
    const stroke = (d, colour, width, kind) => d && add(svg, "path", "", {
      d, fill: "none", stroke: colour, "stroke-width": width, "stroke-linecap": "round", "stroke-linejoin": "round", class: kind,
    });
    for (const { points, colour } of lines) {
      const place = (step, value) => `${x(step).toFixed(1)} ${y(value).toFixed(1)}`;
      const trace = (has, pick = (point) => point[1]) => points.map((point, i) =>
        (has(pick(point)) ? `${i && has(pick(points[i - 1])) ? "L" : "M"}${place(point[0], pick(point))}h0` : "")).join("");
      stroke(points.map(([step, value, high]) => (isNumber(value) && fits(high) ? `M${place(step, value)}L${place(step, high)}` : "")).join(""), PALE, 1.5, "highs");
      stroke(trace(fits), colour, 1.3, "line");
      const isLone = (i) => points.length <= 60 || ![points[i - 1], points[i + 1]].some((other) => other && fits(other[1]));
      stroke(points.map(([step, value], i) => (fits(value) && isLone(i) ? `M${place(step, value)}h0` : "")).join(""), colour, 4.5, "dots");
      stroke(trace((value) => isNumber(value) && !fits(value)), colour, 4, "low");
      stroke(trace((value) => !isNumber(value), ([, value, high]) => (isNumber(value) ? high ?? value : value)), RED, 6, "broken");
    }
    const ring = add(svg, "circle", "", { r: 4.5, fill: "none", stroke: "#1c2430", "stroke-width": 1.5, visibility: "hidden" });
    const targets = lines.flatMap((line) => line.points.flatMap((point) =>
      [point[1], point[2] ?? point[1]].map((value) => ({ line, point, across: x(point[0]), down: y(value) }))));
    svg.onmousemove = (event) => {
      // Height counts too, or a spike between two pixels could not be pointed at.
      const [across, down] = pointer(event, svg), target = nearest(targets, (own) => Math.hypot(own.across - across, (own.down - down) / 8));
      const [step, value, high, name] = target.point;
      for (const [key, to] of Object.entries({ cx: target.across, cy: target.down, visibility: "visible" })) ring.setAttribute(key, to);
      const stretch = (high ?? null) === null ? "" : `, and up to ${spelled(high)} in its stretch`;
      caption.textContent = `step ${whole(step)}: ${name ?? target.line.label} ${spelled(value)}${stretch}${marksNear(target.across)}`;
    };
    svg.onmouseleave = () => {
      ring.setAttribute("visibility", "hidden");
      caption.textContent = "";
    };
  }

  function panel(key, title, isLogAtFirst, height, linesOf, axis = title) {
    const section = add(root, "section", "", { "data-name": key }), head = add(section, "header");
    add(head, "h2", title[0].toUpperCase() + title.slice(1));
    const toggle = add(head, "label", "", { class: "hint" }), box = add(toggle, "input", "", { type: "checkbox" });
    add(toggle, "span", "log scale");
    const caption = add(head, "output"), holder = add(section, "div");
    const draw = () => chart(holder, caption, axis, linesOf(), box.checked, height);
    box.checked = choices.has(key) ? choices.get(key) === "log" : isLogAtFirst;
    box.onchange = () => {
      choose(key, box.checked ? "log" : "linear");
      draw();
    };
    draw();
    return [section, draw];
  }

  function drawLayers({ names, starts, ends, unit, cells, greatest, median }) {
    const bytes = atob(cells), word = (at) => bytes.charCodeAt(at) + 256 * bytes.charCodeAt(at + 1);
    // A level is 0 for no value, 1 for zero, BROKEN for what is not finite, and otherwise a logarithm.
    const BROKEN = 0xffff, levelAt = (row, column) => word(4 * (row * starts.length + column));
    const valueOf = (level) => (level === BROKEN ? "not finite" : level === 1 ? 0 : Number((2 ** ((level - 0x8000) / 512)).toPrecision(3)));
    const pointAt = (row, column) => [starts[column] + unit * word(4 * (row * starts.length + column) + 2), valueOf(levelAt(row, column))];
    const [section, redraw] = panel("updates", "each layer's update against its weight", true, 240, () => {
      const row = names.indexOf(choices.get("layer"));
      return [
        { points: median, colour: "#98a2b3", label: "the median layer" },
        { points: greatest.map(([step, value, top]) => [step, value, null, names[top]]), colour: BLUE },
        ...(row < 0 ? [] : [{ points: starts.flatMap((_, column) => (levelAt(row, column) ? [pointAt(row, column)] : [])), colour: "#0e9384", label: names[row] }]),
      ];
    }, "‖update‖ / ‖weight‖");
    const legend = add(section, "div", "", { class: "hint keys" });
    addKey(legend, BLUE, "the greatest");
    addKey(legend, "#98a2b3", "the median of those that move");
    addKey(legend, "#0e9384", "");
    const nameChosen = (label = legend.lastChild) => (label.textContent = names.includes(choices.get("layer")) ? choices.get("layer") : "click a layer below");
    nameChosen();

    const map = add(root, "section", "", { "data-name": "layers" }), head = add(map, "header");
    const search = add(head, "input", "", { type: "search", placeholder: "Filter layers by name", "aria-label": "Filter layers by name" });
    const caption = add(head, "output"), holder = add(map, "div", "", { class: "layers" }), shades = add(map, "div", "", { class: "hint keys" });
    // The colours span most cells, so that a few extremes do not wash out the rest.
    const levels = Uint16Array.from({ length: bytes.length / 4 }, (_, i) => word(4 * i)).filter((level) => level > 1 && level < BROKEN).sort();
    const low = levels[Math.floor(levels.length * 0.01)] ?? 0x8000, high = Math.max(levels[Math.floor(levels.length * 0.998)] ?? 0, low + 512);
    const far = high + 2 * 512;
    const colourOf = (level) => {
      if (level === 1 || level === BROKEN) return level === 1 ? "#d0d5dd" : RED;
      if (level > far) return "#f79009";
      const place = Math.max(0, Math.min((level - low) / (high - low), 1)) * (RAMP.length - 1), i = Math.min(Math.floor(place), RAMP.length - 2);
      return `rgb(${RAMP[i].map((part, k) => Math.round(part + (RAMP[i + 1][k] - part) * (place - i)))})`;
    };
    for (const i of levels.length ? [0, 1, 2, 3, 4] : []) {
      const level = low + ((high - low) * i) / 4;
      addKey(shades, colourOf(level), `${["≤ ", "", "", "", "≥ "][i]}${spelled(valueOf(level), 2)}`);
    }
    if (levels.at(-1) > far) addKey(shades, colourOf(far + 1), `> ${spelled(valueOf(far), 2)}`);
    addKey(shades, colourOf(1), "unmoved");
    addKey(shades, RED, "NaN or ∞");

    function drawCells() {
      const rows = names.flatMap((name, row) => (name.includes(search.value) ? [row] : []));
      const tall = Math.max(1, Math.min(14, Math.floor(480 / rows.length))), share = Math.ceil(rows.length / 480) || 1;
      const bands = Array.from({ length: Math.ceil(rows.length / share) }, (_, i) => rows.slice(i * share, (i + 1) * share));
      const top = 20, bottom = top + tall * bands.length;
      holder.replaceChildren();
      const canvas = add(holder, "canvas", "", { width: WIDE, height: bottom + 36 }), pen = canvas.getContext("2d");
      const svg = add(holder, "svg", "", { viewBox: `0 0 ${WIDE} ${bottom + 36}`, role: "img", "aria-label": "A grid of layers by steps" });
      // Where several layers share a pixel, the greatest shows.
      const leader = (band, column) => nearest(band, (row) => -levelAt(row, column));
      const edges = [LEFT, ...ends.slice(1).map((_, i) => Math.round((x(ends[i]) + x(Math.max(starts[i + 1], ends[i] + 1))) / 2)), last > first ? Math.ceil(x(ends.at(-1))) : RIGHT];
      const shown = bands.flatMap((band, i) => starts.map((_, column) => [levelAt(leader(band, column), column), i, column]));
      // What stands out comes last, and is never too small to see.
      for (const [level, i, column] of shown.filter(([level]) => level).sort(([one], [other]) => (one > far) - (other > far))) {
        const least = level > far ? 3 : 1;
        pen.fillStyle = colourOf(level);
        pen.fillRect(edges[column], top + i * tall, Math.max(edges[column + 1] - edges[column], least), Math.max(tall, least));
      }
      for (let i = 0; i < bands.length; i += Math.ceil(13 / tall)) {
        const name = names[bands[i][0]];
        add(svg, "text", name.length > 29 ? `…${name.slice(-28)}` : name, { x: LEFT - 8, y: top + (i + 0.5) * tall + 4, "text-anchor": "end" });
      }
      stepAxis(svg, top, bottom);
      const summary = (caption.textContent = `${whole(rows.length)} of ${whole(names.length)} layers. A cell has the greatest value of its steps${share > 1 ? " and layers" : ""}.`);
      const cellAt = (event) => {
        const [across, down] = pointer(event, svg), band = bands[Math.floor((down - top) / tall)];
        const column = Math.min(edges.findLastIndex((edge) => edge <= Math.max(across, LEFT)), starts.length - 1);
        return band ? [leader(band, column), column] : [];
      };
      svg.onmousemove = (event) => {
        const [row, column] = cellAt(event);
        if (row === undefined || !levelAt(row, column)) return void (caption.textContent = summary);
        const [step, value] = pointAt(row, column);
        caption.textContent = `step ${whole(step)}: ${names[row]} ${spelled(value)}${marksNear(x(step))}`;
      };
      svg.onmouseleave = () => (caption.textContent = summary);
      svg.onclick = (event) => {
        choose("layer", names[cellAt(event)[0]] ?? "");
        nameChosen();
        redraw();
      };
    }
    search.value = choices.get("filter") ?? "";
    search.oninput = () => {
      choose("filter", search.value);
      drawCells();
    };
    drawCells();
  }

  if (live) {
    const label = add(add(root, "p", "", { class: "hint" }), "label"), box = add(label, "input", "", { type: "checkbox", id: "reload" });
    add(label, "span", `reload every ${RELOAD / 1000} seconds`);
    box.checked = choices.get("reload") !== "no";
    let timer;
    const wait = () => {
      clearTimeout(timer);
      if (box.checked) timer = setTimeout(() => location.reload(), RELOAD);
    };
    box.onchange = () => {
      choose("reload", box.checked ? "yes" : "no");
      wait();
    };
    // Not under the reader's hand.
    for (const kind of ["mousemove", "keydown"]) addEventListener(kind, wait);
    wait();
  }
  if (marks.length) {
    const section = add(root, "section", "", { "data-name": "marks" });
    add(section, "h2", "Marked steps");
    const table = add(add(section, "div", "", { class: "marks" }), "table");
    marks.forEach(([step, code, text], index) => addRow(table, [index + 1, `step ${whole(step)}`, code, text]));
    if (unmarked) add(section, "p", `${whole(unmarked)} more, between the earliest and the latest, are left out.`, { class: "hint" });
  }
  for (const [name, points] of curves) {
    panel(name, name, name === "gradient norm", name === "learning rate" ? 150 : 220, () => [{ points, colour: BLUE, label: name }]);
  }
  if (layers) drawLayers(layers);
}

if (data.course) drawCourse(data.course);
