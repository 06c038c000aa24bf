// Tables and SVG charts. Names come from servers and agents, so they only ever become text nodes.

/**
 * @typedef {Node | string} Content
 * @typedef {{x: number, y: number, tip?: string, dx?: number, dy?: number, isChosen?: boolean, pick?: () => void}} Point
 *   `dx` and `dy` are half a whisker's length. In bars, `dx` is the width to the right of `x`.
 * @typedef {{name: string, style: string, shape?: "line" | "dots" | "bars" | "steps"}} Key
 *   `style` lists classes of the style sheet: a colour, and perhaps a dash pattern.
 * @typedef {Key & {points: (Point | null)[]}} Series  A null breaks the line.
 * @typedef {{label: string, from: number, to: number, isLog?: boolean, ticks: (room: number) => [number, string][]}} Axis
 * @typedef {{x: number, y: number, tip: string, pick?: () => void}} Spot  A value to read, in pixels.
 * @typedef {{nodes: Element[], spots: Spot[], height: number}} Drawing
 */

const FONT = `12px ${getComputedStyle(document.body).fontFamily}`;
const ruler = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));

/** @template {Element} E @param {E} node @param {object} attributes @param {Content[]} children */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  for (const child of children) node.append(child);
  return node;
}

/** @param {string} tag @param {object} attributes @param {Content[]} children */
function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {object} attributes @param {Content[]} children */
function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {number[]} values @returns {[number, number]} Without spreading, which has a size limit. */
function extent(values) {
  return [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
}

/** With no more digits than it has. @param {number} value */
function plain(value) {
  return value.toLocaleString("en-US", { maximumFractionDigits: 6 });
}

/** A measurement, with as many decimals as suit `like`. @param {number | null | undefined} value */
function figure(value, like = value ?? 0) {
  if (value == null) return "–";
  const decimals = like === 0 || like >= 1000 ? 0 : like >= 100 ? 1 : like >= 1 ? 2 : 3;
  return value.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

/** @param {string} text */
function textWidth(text) {
  ruler.font = FONT;
  return ruler.measureText(text).width;
}

/** @param {string} text @param {number} room */
function shorten(text, room) {
  if (textWidth(text) <= room) return text;
  const letters = Array.from(text).slice(0, 80);
  while (letters.length > 1 && textWidth(`${letters.join("")}…`) > room) letters.pop();
  return `${letters.join("")}…`;
}

/**
 * A column whose cells are all null is left out. The first column heads its row.
 * @template Row
 * @param {string} id @param {string} label @param {Row[]} rows
 * @param {[title: string, cell: (row: Row) => Content | null, style?: string][]} columns
 */
function table(id, label, rows, columns) {
  const filled = columns.map(([title, cell, style = ""]) => ({ title, style, cells: rows.map(cell) }));
  const shown = filled.filter(({ cells }) => cells.some((cell) => cell !== null));
  const head = shown.map(({ title, style }) => html("th", { scope: "col", class: style }, title));
  const body = rows.map((_, row) => {
    const cells = shown.map(({ style, cells }, column) =>
      column === 0 ? html("th", { scope: "row" }, cells[row] ?? "") : html("td", { class: style }, cells[row] ?? "–"));
    return html("tr", {}, ...cells);
  });
  const grid = html("table", {}, html("thead", {}, html("tr", {}, ...head)), fill(html("tbody"), {}, body));
  // Focusable, so that the keyboard can scroll a table that does not fit.
  byId(id).replaceChildren(html("div", { class: "scroll", role: "group", "aria-label": label, tabindex: 0 }, grid));
}

/** Scrolls a long table to the row of this node. `scrollIntoView` would move the page too. @param {Element} node */
function revealRow(node) {
  const frame = /** @type {Element} */ (node.closest(".scroll"));
  const offset = node.getBoundingClientRect().top - frame.getBoundingClientRect().top;
  if (offset < 40 || offset > frame.clientHeight - 20) frame.scrollTop += offset - frame.clientHeight / 2;
}

/** The least of 1, 2 or 5 times a power of ten that is at least `rough`. @param {number} rough */
function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * ([1, 2, 5].find((factor) => factor * power >= rough * 0.999) ?? 10);
}

/** @param {number} value @returns {[number, string]} */
function tick(value) {
  return [value, value >= 1e6 ? `${plain(value / 1e6)}M` : plain(value || 0)];
}

/** @param {string} label @param {number[]} values @returns {Axis} */
function linearAxis(label, values, { fromZero = true, isWhole = false } = {}) {
  const [least, most] = extent(values);
  const from = fromZero || values.length === 0 ? 0 : least;
  const to = most > from ? most + (most - from) * 0.04 : from + 1;
  const ticks = (/** @type {number} */ room) => {
    const step = Math.max(roundStep((to - from) / room), isWhole ? 1 : 1e-6);
    const first = Math.ceil(from / step);
    return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => tick((first + index) * step));
  };
  return { label, from, to, ticks };
}

/** Logarithmic where a linear axis would flatten the small values. @param {string} label @param {number[]} values @returns {Axis} */
function fittingAxis(label, values, { fromZero = true, isWhole = false } = {}) {
  const [least, most] = extent(values.filter((value) => value > 0));
  if (!(most > 20 * least)) return linearAxis(label, values, { fromZero, isWhole });
  const [from, to] = [least / 1.2, most * 1.2];
  const ticks = (/** @type {number} */ room) => {
    const [first, decades] = [Math.floor(Math.log10(from)), Math.log10(to / from)];
    const factors = 3 * decades <= room ? [1, 2, 5] : 2 * decades <= room ? [1, 3] : [1];
    const all = [];
    for (let power = first; 10 ** power <= to; power += Math.ceil(decades / room)) {
      all.push(...factors.map((factor) => factor * 10 ** power));
    }
    return all.filter((value) => value >= from && value <= to).map(tick);
  };
  return { label: `${label}, log scale`, from, to, isLog: true, ticks };
}

/** From an axis's values to pixels. @param {Axis} axis @param {number} start @param {number} end */
function scale({ from, to, isLog }, start, end) {
  const warp = isLog ? Math.log : Number;
  return (/** @type {number} */ value) => {
    const part = (warp(Math.min(Math.max(value, from), to)) - warp(from)) / (warp(to) - warp(from));
    return Math.round((start + part * (end - start)) * 10) / 10;
  };
}

/** @param {Axis} axis @param {{left: number, right: number, top: number, bottom: number}} box */
function bottomAxis(axis, { left, right, top, bottom }) {
  const x = scale(axis, left, right);
  const ticks = axis.ticks(Math.max(4, (right - left) / 70)).flatMap(([value, text]) => [
    svg("line", { class: "gridline", x1: x(value), x2: x(value), y1: top, y2: bottom }),
    svg("text", { x: x(value), y: bottom + 17, "text-anchor": "middle" }, text),
  ]);
  return [
    ...ticks,
    svg("line", { class: "baseline", x1: left, x2: right, y1: bottom, y2: bottom }),
    svg("text", { class: "axis", x: (left + right) / 2, y: bottom + 37, "text-anchor": "middle" }, axis.label),
  ];
}

/** @param {Key[]} keys */
function legend(keys) {
  const distinct = new Map(keys.map((key) => [`${key.style} ${key.name}`, key]));
  const items = [...distinct.values()].map(({ name, style, shape }) => {
    const swatch = shape === "bars"
      ? svg("rect", { class: `bar ${style}`, x: 1, width: 10, height: 10, rx: 2 })
      : svg("path", { class: `line ${style}`, d: "M0 5H18" });
    return html("li", {}, svg("svg", { width: shape === "bars" ? 11 : 18, height: 10, "aria-hidden": true }, swatch), name);
  });
  return html("ul", { class: "legend" }, ...items);
}

/** @type {WeakMap<Element, () => void>} */
const painters = new WeakMap();
// Charts are drawn in real pixels, so that their text keeps its size on a phone. Painting waits for
// the next frame, since it changes the height of what is observed.
const resizes = new ResizeObserver((entries) =>
  requestAnimationFrame(() => entries.forEach(({ target }) => painters.get(target)?.())));

/**
 * Fills a figure, and lets the pointer and the arrow keys read its values.
 * @param {string} id @param {string} title @param {Key[]} keys
 * @param {((width: number) => Drawing) | null} draw  Null when there is nothing to show.
 */
function chart(id, title, keys, draw) {
  const [host, caption] = [byId(id), html("figcaption", {}, title)];
  painters.delete(host);
  if (!draw) return host.replaceChildren(caption, html("p", { class: "empty" }, "No request succeeded."));
  const [picture, tip] = [svg("svg", { "aria-hidden": true }), html("div", { class: "tip", role: "status" })];
  const cursor = svg("circle", { class: "ring", r: 5, visibility: "hidden" });
  const roles = { role: "application", "aria-roledescription": "chart", "aria-label": title };
  const canvas = html("div", { class: "canvas", tabindex: 0, ...roles }, picture, tip);
  host.replaceChildren(caption, legend(keys), canvas);

  let [width, current, spots] = [0, -1, /** @type {Spot[]} */ ([])];
  const read = (/** @type {number} */ index) => {
    const spot = spots[(current = index)];
    tip.textContent = spot?.tip ?? "";
    fill(cursor, spot ? { cx: spot.x, cy: spot.y, visibility: "visible" } : { visibility: "hidden" }, []);
    canvas.style.cursor = spot?.pick ? "pointer" : "";
    tip.style.left = `${spot ? Math.max(0, Math.min(spot.x - tip.offsetWidth / 2, width - tip.offsetWidth)) : 0}px`;
    tip.style.top = `${spot ? spot.y - tip.offsetHeight - 10 : 0}px`;
  };
  const readNearest = (/** @type {MouseEvent} */ event) => {
    const box = picture.getBoundingClientRect();
    const distances = spots.map(({ x, y }) => Math.hypot(box.x + x - event.clientX, box.y + y - event.clientY));
    read(distances.indexOf(extent(distances)[0]));
  };
  const pick = () => {
    spots[current]?.pick?.();
    // Picking may have replaced this chart, and the focus must not be lost with it.
    /** @type {HTMLElement | null} */ (host.querySelector(".canvas"))?.focus({ preventScroll: true });
  };
  canvas.addEventListener("pointermove", readNearest);
  canvas.addEventListener("click", (event) => {
    readNearest(event);
    pick();
  });
  for (const name of ["pointerleave", "blur"]) canvas.addEventListener(name, () => read(-1));
  canvas.addEventListener("keydown", (event) => {
    const last = spots.length - 1;
    const moves = { ArrowRight: Math.min(current + 1, last), ArrowLeft: Math.max(current - 1, 0), Home: 0, End: last, Escape: -1 };
    if (event.key === "Enter") pick();
    if (!Object.hasOwn(moves, event.key) || event.altKey) return;
    event.preventDefault();
    read(moves[/** @type {keyof moves} */ (event.key)]);
  });

  const paint = () => {
    if (canvas.clientWidth === width) return;
    const drawing = draw((width = canvas.clientWidth));
    spots = drawing.spots;
    picture.replaceChildren();
    fill(picture, { viewBox: `0 0 ${width} ${drawing.height}` }, [...drawing.nodes, cursor]);
    read(-1);
  };
  painters.set(host, paint);
  resizes.observe(host);
  paint();
}

/** @param {Series} series @param {(value: number) => number} x @param {(value: number) => number} y */
function marks({ points, style, shape = "line" }, x, y) {
  if (shape === "bars") {
    return points.flatMap((point) => {
      if (!point?.y) return [];
      // One request among millions still shows.
      const height = Math.max(y(0) - y(point.y), 1.5);
      const width = Math.max(x(point.x + (point.dx ?? 0)) - x(point.x) - 1, 1);
      return svg("rect", { class: `mark bar ${style}`, x: x(point.x) + 0.5, y: y(0) - height, width, height });
    });
  }
  const path = points.map((point, index) => {
    if (!point) return "";
    const step = shape === "steps" ? `H${x(point.x + (point.dx ?? 0))}` : "";
    return `${points[index - 1] ? "L" : "M"}${x(point.x)} ${y(point.y)}${step}`;
  });
  const dots = points.flatMap((point, index) => {
    if (!point || (shape !== "dots" && (points[index - 1] || points[index + 1]))) return [];
    const [cx, cy, { dx = 0, dy = 0 }] = [x(point.x), y(point.y), point];
    const whiskers = `M${x(point.x - dx)} ${cy}H${x(point.x + dx)}M${cx} ${y(point.y - dy)}V${y(point.y + dy)}`;
    return [
      svg("path", { class: "whisker", d: whiskers }),
      svg("circle", { class: "mark dot", cx, cy, r: points.length > 40 ? 2 : 3.25 }),
      ...(point.isChosen ? [svg("circle", { class: "ring", cx, cy, r: 6.5 })] : []),
    ];
  });
  return [svg("path", { class: `mark line ${style}`, d: path.join("") }), svg("g", { class: style.split(" ")[0] }, ...dots)];
}

/** @param {Series[]} series @param {"x" | "y"} side @returns {number[]} What an axis must hold. */
function reach(series, side) {
  const ends = (/** @type {Point | null} */ point) => (point ? [point[side], point[side] + (point[`d${side}`] ?? 0)] : []);
  return series.flatMap(({ points }) => points.flatMap(ends));
}

/** @param {string} id @param {string} title @param {Series[]} series @param {Axis} across @param {Axis} up */
function plot(id, title, series, across, up, height = 270) {
  const shown = series.filter(({ points }) => points.some(Boolean));
  chart(id, title, shown, shown.length === 0 ? null : (width) => {
    const ticks = up.ticks(height / 40);
    const left = 28 + Math.max(24, ...ticks.map(([, text]) => textWidth(text)));
    const box = { left, right: width - 18, top: 10, bottom: height - 44 };
    const [x, y] = [scale(across, left, box.right), scale(up, box.bottom, box.top)];
    const turned = `translate(12 ${(box.top + box.bottom) / 2}) rotate(-90)`;
    const nodes = [
      ...ticks.flatMap(([value, text]) => [
        svg("line", { class: "gridline", x1: left, x2: box.right, y1: y(value), y2: y(value) }),
        svg("text", { x: left - 7, y: y(value) + 4, "text-anchor": "end" }, text),
      ]),
      svg("text", { class: "axis", transform: turned, "text-anchor": "middle" }, up.label),
      ...bottomAxis(across, box),
      ...shown.flatMap((one) => marks(one, x, y)),
    ];
    const spots = shown.flatMap(({ points, shape }) => points.flatMap((point) => {
      const span = shape === "bars" || shape === "steps" ? point?.dx ?? 0 : 0;
      return point?.tip ? { x: (x(point.x) + x(point.x + span)) / 2, y: y(point.y), tip: point.tip, pick: point.pick } : [];
    }));
    return { nodes, spots, height };
  });
}

/**
 * Horizontal bars of milliseconds, with a value for each key in each row.
 * @param {string} id @param {string} title @param {Key[]} keys @param {{name: string, values: (number | null)[]}[]} rows
 */
function stackedBars(id, title, keys, rows) {
  const totals = rows.map(({ values }) => values.reduce((/** @type {number} */ sum, value) => sum + (value ?? 0), 0));
  const axis = linearAxis("Mean latency (ms)", totals);
  chart(id, title, keys, rows.length === 0 ? null : (width) => {
    const pitch = rows.length === 1 ? 44 : Math.min(56, Math.max(18, 216 / rows.length));
    const thickness = Math.min(pitch - 5, 26);
    const room = Math.min(width * 0.3, extent(rows.map(({ name }) => textWidth(name)))[1]);
    const right = width - 6 - textWidth(figure(extent(totals)[1]));
    const box = { left: room + 10, right, top: 10, bottom: 10 + pitch * rows.length };
    const [x, nodes, spots] = [scale(axis, box.left, box.right), bottomAxis(axis, box), /** @type {Spot[]} */ ([])];
    rows.forEach(({ name, values }, row) => {
      const y = box.top + (row + 0.5) * pitch;
      let sum = 0;
      values.forEach((value, index) => {
        if (!value) return;
        const [from, to, key] = [x(sum), x((sum += value)), keys[index]];
        const size = { width: Math.max(to - from - 1, 0.75), height: thickness };
        nodes.push(svg("rect", { class: `mark bar ${key.style}`, x: from, y: y - thickness / 2, ...size }));
        const tip = `${name && `${name}, `}${key.name} · ${Math.round((100 * value) / totals[row])}%`;
        spots.push({ x: (from + to) / 2, y, tip: rows.length > 1 ? `${tip} · ${figure(value)} ms` : tip });
      });
      nodes.push(
        svg("text", { class: "name", x: box.left - 8, y: y + 4, "text-anchor": "end" }, shorten(name, room)),
        svg("text", { x: x(sum) + 5, y: y + 4 }, figure(sum)),
      );
    });
    return { nodes, spots, height: box.bottom + 44 };
  });
}

