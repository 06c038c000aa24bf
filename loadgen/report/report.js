// Fills the page from its data, whose shape is defined in src/output/html.rs.

/**
 * @typedef {Record<"mean" | "min" | "p50" | "p90" | "p95" | "p99" | "p999" | "max", number>} Percentiles
 * @typedef {[microseconds: number, count: number][]} Histogram
 * @typedef {{kind: string, message: string}} Warning
 * @typedef {{at: number, requests_per_second: number, errors_per_second: number, latency_ms: Percentiles | null}} Interval
 * @typedef {{
 *   name: string, requests: number, unmeasured: {served: number, failed: number}, seconds: number, requests_per_second: number,
 *   requests_per_second_ci95: number | null, items_per_second: number, round_trip_ms: number | null,
 *   jobs?: {started: number, finished: number, died: number},
 *   events_per_second: number | null, unloaded_events_per_second: number | null,
 *   sent_mb_per_second: number, received_mb_per_second: number,
 *   latency_ms: Percentiles, service_ms: Percentiles, first_response_ms: Percentiles | null,
 *   histogram_us: Histogram, service_histogram_us: Histogram, split_ms: Record<string, number | null>,
 *   warnings: Warning[], timeline: {step_seconds: number, points: Interval[]},
 *   errors: {cause: string, count: number, example: string, latency_ms: Percentiles}[],
 *   pools: {name: string, requests: number, latency_ms: Percentiles}[],
 * }} View  The figures of all requests, of a site's, or of a workload's.
 * @typedef {{unit: string, load: number, all: View, sites: View[], workloads: View[]}} Level
 * @typedef {{
 *   loadgen_version: string, began: number | null, models: string[], servers: string[], is_emulated: boolean,
 *   settings: any, notes: string[], levels: Level[],
 *   machines: Record<string, {host: string, system: string, processor: string, cores: number}>,
 *   search: {goal: string, passed: Record<string, number> | null, failed: Record<string, number> | null} | null,
 * }} Report
 */

const COLOURS = ["blue", "orange", "green", "purple", "sky", "red"];
const QUANTILES = /** @type {const} */ ([["p50", "blue"], ["p90", "green dotted"], ["p99", "orange dashed"]]);
const PIECES = [
  ["client", "Client", "purple"], ["network", "Network and other", "sky"], ["gateway_queue", "Gateway queue", "green"],
  ["server_queue", "Server queue", "orange"], ["compute", "Compute", "blue"],
];
/** @type {Record<string, string>} */
const LOADS = { concurrency: "Requests in flight", rate: "Offered rate (requests/s)", jobs: "Jobs", scale: "Scale factor" };
/** @type {Record<string, string>} */
const WARNINGS = {
  generator_limited: "Generator limited", queue_growing: "Queue growing", unstable: "Not stable",
  partial: "Incomplete", no_overlap: "Sites out of step", no_metrics: "No GPU metrics",
};

const source = byId("data").textContent ?? "";
/** @type {Report} */
const report = JSON.parse(source);
// A search tries its levels out of order.
const levels = report.levels.toSorted((a, b) => a.load - b.load);
const collator = new Intl.Collator("en", { numeric: true });
levels.forEach(({ sites }) => sites.sort((a, b) => collator.compare(a.name, b.name)));
const [levelMenu, scopeMenu] = /** @type {HTMLSelectElement[]} */ ([byId("level"), byId("scope")]);

const capital = (/** @type {string} */ text) => text.charAt(0).toUpperCase() + text.slice(1);
const levelName = (/** @type {{unit: string, load: number}} */ { unit, load }) =>
  ({ jobs: load === 1 ? "1 job" : `${plain(load)} jobs`, rate: `${plain(load)} requests/s` })[unit] ?? `${unit} ${plain(load)}`;
const failures = (/** @type {View} */ view) => view.errors.reduce((sum, { count }) => sum + count, 0);
/** Since the level's start, like its failures. */
const sent = (/** @type {View} */ view) => failures(view) + view.requests + view.unmeasured.served;
const share = (/** @type {number} */ part, /** @type {number} */ whole) =>
  (part / (whole || 1)).toLocaleString("en-US", { style: "percent", maximumSignificantDigits: 3 });
const optional = (/** @type {number | null} */ value) => (value === null ? null : figure(value));
const finishedJobs = (/** @type {View} */ { jobs }) => (jobs ? `${plain(jobs.finished)} of ${plain(jobs.started)}` : null);
/** Percentiles of no requests arrive as zeros. @param {View} view @param {keyof Percentiles} key */
const latency = (view, key) => figure(view.requests > 0 ? view.latency_ms[key] : null);
/** @param {View} view */
const interval = ({ requests_per_second: rate, requests_per_second_ci95: half }) => (half === null ? "" : ` ± ${figure(half, rate)}`);
const throughput = (/** @type {View} */ view) => figure(view.requests_per_second) + interval(view);

/** @param {string[]} names @param {number} most */
function some(names, most) {
  return names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");
}

/** @param {string} id @param {[string, ...Content[]][]} terms */
function describe(id, terms) {
  byId(id).replaceChildren(...terms.map(([term, ...value]) => html("div", {}, html("dt", {}, term), html("dd", {}, ...value))));
}

/** One notice for each kind, since every site may repeat it at every level. @param {(Warning & {at?: string})[]} warnings */
function warningNotices(warnings) {
  return [...new Set(warnings.map(({ kind }) => kind))].map((kind) => {
    const own = warnings.filter((warning) => warning.kind === kind);
    const places = [...new Set(own.flatMap(({ at }) => at ?? []))];
    const title = [html("strong", {}, WARNINGS[kind] ?? kind), places.length > 0 ? ` at ${some(places, 5)}` : ""];
    const [messages, style] = [new Set(own.map(({ message }) => message)), { class: "notice warning" }];
    if (messages.size === 1) return html("p", style, ...title, `: ${own[0].message}`);
    const items = own.map(({ at, message }) => html("li", {}, at ? `${capital(at)}: ${message}` : message));
    return html("details", style, html("summary", {}, ...title, ` (${own.length} warnings)`), fill(html("ul"), {}, items));
  });
}

/** @param {NonNullable<Report["search"]>} search */
function outcome({ goal, ...bounds }) {
  const [passed, failed] = [bounds.passed, bounds.failed].map((label) =>
    label && Object.entries(label).map(([unit, load]) => levelName({ unit, load })).join());
  if (passed && failed) return `The highest load with ${goal} is ${passed}; ${failed} misses it.`;
  return passed ? `Every load up to ${passed} has ${goal}.` : `No load that was tried has ${goal}.`;
}

function showHeading() {
  byId("models").textContent = some(report.models, 6) || "No measurement";
  document.title = `${some(report.models, 3)} · loadgen report`;
  const date = new Date((report.began ?? NaN) * 1e3).toJSON();
  const sites = [...new Set(levels.flatMap((level) => level.sites.map(({ name }) => name)))];
  describe("facts", [
    [report.servers.length === 1 ? "Server" : "Servers", some(report.servers, 6)],
    [sites.length === 1 ? "Site" : "Sites", some(sites, 3)],
    ["Began", date ? `${date.slice(0, 10)} ${date.slice(11, 16)} UTC` : "–"],
    ["Measured by", `loadgen ${report.loadgen_version}`],
  ]);
  byId("emulated").hidden = !report.is_emulated;
  const notice = (/** @type {string} */ kind, /** @type {string} */ text) =>
    html("p", { class: `notice ${kind}` }, html("strong", {}, capital(kind)), `: ${text}`);
  fill(byId("findings"), {}, [
    ...(report.search ? [notice("search", outcome(report.search))] : []),
    ...report.notes.map((note) => notice("note", note)),
    ...warningNotices(levels.flatMap((level) => level.all.warnings.map((warning) => ({ ...warning, at: levelName(level) })))),
  ]);
}

function showLevelTable() {
  const choice = (/** @type {Level} */ level) => {
    const radio = html("input", { type: "radio", name: "level" });
    radio.addEventListener("change", () => choose(level));
    return html("label", {}, radio, plain(level.load));
  };
  const kinds = (/** @type {View} */ view) => [...new Set(view.warnings.map(({ kind }) => WARNINGS[kind] ?? kind))].join(", ");
  const hasWarnings = levels.some(({ all }) => all.warnings.length > 0);
  table("levels", "Levels of load", levels, [
    [capital(levels[0].unit), choice],
    ["Requests/s", ({ all }) => throughput(all)],
    ["Inferences/s", ({ all }) => figure(all.items_per_second)],
    ["Events/s", ({ all }) => optional(all.events_per_second)],
    ["Jobs finished", ({ all }) => finishedJobs(all)],
    ["p50 ms", ({ all }) => latency(all, "p50")],
    ["p90 ms", ({ all }) => latency(all, "p90")],
    ["p99 ms", ({ all }) => latency(all, "p99")],
    ["Served", ({ all }) => plain(all.requests)],
    ["Failed", ({ all }) => plain(failures(all))],
    ["Warnings", ({ all }) => (hasWarnings ? kinds(all) : null), "words"],
  ]);
}

/** @param {Level} chosen */
function showSweep(chosen) {
  byId("sweep").hidden = levels.length < 2;
  if (levels.length < 2) return;
  /** @type {(name: string, style: string, unit: string, place: (view: View, load: number) => Point | null) => Series} */
  const series = (name, style, unit, place) => ({
    name, style, shape: "dots",
    points: levels.map((level) => {
      const point = place(level.all, level.load);
      const tip = `${capital(levelName(level))} · ${name} ${figure(point?.y)} ${unit}`;
      return point && { ...point, tip, isChosen: level === chosen, pick: () => choose(level) };
    }),
  });
  const curves = QUANTILES.map(([key, style]) => series(key, style, "ms", (view) => {
    const dx = key === "p50" ? view.requests_per_second_ci95 ?? 0 : 0;
    return view.requests > 0 ? { x: view.requests_per_second, dx, y: view.latency_ms[key] } : null;
  }));
  const served = linearAxis("Throughput (requests/s)", reach(curves, "x"));
  plot("latency-throughput", "Latency against throughput", curves, served, fittingAxis("Latency (ms)", reach(curves, "y")));

  const { unit } = chosen;
  const loads = linearAxis(LOADS[unit], levels.map(({ load }) => load), { isWhole: unit === "jobs" || unit === "concurrency" });
  const rates = [series("Served", "blue", "requests/s", (view, x) => ({ x, y: view.requests_per_second, dy: view.requests_per_second_ci95 ?? 0 }))];
  if (levels.some(({ all }) => all.errors.length > 0)) {
    rates.push(series("Failed", "red dashed", "requests/s", (view, x) => ({ x, y: view.seconds && (failures(view) - view.unmeasured.failed) / view.seconds })));
  }
  plot("throughput-load", "Throughput against load", rates, loads, linearAxis("Requests/s", reach(rates, "y")));

  if (levels.every(({ all }) => all.events_per_second === null)) return byId("events-jobs")?.remove();
  const events = [
    series("If no call waited", "grey dashed", "events/s", ({ unloaded_events_per_second: y }, x) => (y === null ? null : { x, y })),
    series("Measured", "blue", "events/s", ({ events_per_second: y }, x) => (y === null ? null : { x, y })),
  ];
  plot("events-jobs", `Event rate against ${unit}`, events, loads, linearAxis("Events/s", reach(events, "y")));
}

/** Across is the number of nines: 1 for p90, 2 for p99. @param {string} name @param {Histogram} histogram @returns {Point[]} */
function percentileCurve(name, histogram) {
  const total = histogram.reduce((sum, [, count]) => sum + count, 0);
  if (total === 0) return [];
  // It ends at the slowest request, beyond which the sample says nothing.
  const end = Math.log10(total);
  const places = Array.from({ length: Math.ceil(end * 20) }, (_, index) => (index === 6 ? Math.log10(2) : index / 20));
  let [index, seen] = [0, histogram[0][1]];
  return [...places, end].map((x) => {
    const quantile = x === end ? 1 : 1 - 10 ** -x;
    while (seen < quantile * total - 1e-6 && index + 1 < histogram.length) seen += histogram[++index][1];
    const [y, percentile] = [histogram[index][0] / 1e3, Number((100 * quantile).toFixed(Math.ceil(x)))];
    return { x, y, tip: `${name} · ${x === end ? "max" : x === 0 ? "min" : `p${percentile}`} ${figure(y)} ms` };
  });
}

/** @param {string} id @param {string} title @param {Series[]} curves @param {number} [height] */
function plotPercentiles(id, title, curves, height) {
  const to = Math.max(1, extent(reach(curves, "x"))[1]);
  const ticks = (/** @type {number} */ room) => {
    const stride = Math.ceil(to / (room + 1));
    const nines = Array.from({ length: Math.floor(to / stride) + 1 }, (_, index) => index * stride);
    if (room / to > 1.4) nines.push(Math.log10(2));
    return nines.map((x) => /** @type {[number, string]} */ ([x, plain(100 - 100 / 10 ** x)]));
  };
  plot(id, title, curves, { label: "Percentile (%), log tail", from: 0, to, ticks }, fittingAxis("Latency (ms)", reach(curves, "y")), height);
}

/** @param {(Key & {histogram: Histogram})[]} kinds @param {number} total */
function showHistogram(kinds, total) {
  const [least, most] = extent(kinds.flatMap(({ histogram }) => histogram.map(([micros]) => Math.max(micros, 1) / 1e3)));
  // The recorded values have three digits, and bins finer than those would look like a comb.
  const grain = Math.max(0.001, most / 250);
  const axis = fittingAxis("Latency (ms)", most > 0 ? [least, Math.max(most, least + 4 * grain)] : [], { fromZero: false });
  const count = Math.ceil(Math.min(48, 4 + 1.5 * Math.sqrt(total), (axis.to - axis.from) / grain));
  const edge = (/** @type {number} */ bin) =>
    axis.isLog ? axis.from * (axis.to / axis.from) ** (bin / count) : axis.from + ((axis.to - axis.from) * bin) / count;
  const series = kinds.map(({ histogram, ...key }, index) => {
    const bins = Array(histogram.length > 0 ? count : 0).fill(0);
    let bin = 0;
    for (const [micros, requests] of histogram) {
      while (bin + 1 < count && micros / 1e3 >= edge(bin + 1)) bin++;
      bins[bin] += requests;
    }
    const points = bins.map((y, at) => {
      const tip = y > 0 ? `${key.name} ${figure(edge(at))} to ${figure(edge(at + 1))} ms · ${plain(y)} of ${plain(total)}` : "";
      return { x: edge(at), dx: edge(at + 1) - edge(at), y, tip };
    });
    return /** @type {Series} */ ({ ...key, style: key.style.split(" ")[0], shape: index === 0 ? "bars" : "steps", points });
  });
  plot("histogram", "Latency histogram", series, axis, linearAxis("Requests", reach(series, "y"), { isWhole: true }));
}

/** @param {View} view */
function showTimeline({ timeline: { step_seconds: step, points }, seconds, errors, requests_per_second: mean }) {
  // Intervals in which nothing ended are not listed. Both ends of each such gap must show as zero.
  const first = points.length > 0 ? points[0].at - step * Math.floor(points[0].at / step + 1e-6) : 0;
  const known = new Map(points.map((point) => [Math.round((point.at - first) / step), point]));
  const last = Math.floor((seconds - first) / step + 1e-6) - 1;
  const around = new Set([0, last, ...[...known.keys()].flatMap((index) => [index - 1, index, index + 1])]);
  const indices = [...around].filter((index) => known.has(index) || (index >= 0 && index <= Math.max(last, ...known.keys())));
  /** @type {(name: string, style: string, unit: string, value: (interval: Interval | undefined, index: number) => number | null | undefined) => Series} */
  const series = (name, style, unit, value) => ({
    name, style,
    points: indices.toSorted((a, b) => a - b).map((index) => {
      const [x, y] = [Math.max(0, first + (index + 0.5) * step), value(known.get(index), index)];
      return y == null ? null : { x, y, tip: `${figure(x)} s · ${name} ${figure(y)} ${unit}` };
    }),
  });
  // An interval that lies partly outside the measured time would look like a dip.
  const rates = [series("Served", "blue", "requests/s", (own, index) => (index < 0 || index > last ? null : own?.requests_per_second ?? 0))];
  if (last < 0) rates[0].points = [{ x: seconds / 2, y: mean, tip: `Served ${figure(mean)} requests/s` }];
  if (errors.length > 0) rates.push(series("Failed", "red dashed", "requests/s", (own) => own?.errors_per_second ?? 0));
  const waits = [QUANTILES[0], QUANTILES[2]].map(([key, style]) => series(key, style, "ms", (own) => own?.latency_ms?.[key]));
  const time = linearAxis("Time since measuring began (s)", [seconds, ...reach([...rates, ...waits], "x")]);
  plot("timeline-throughput", "Throughput over time", rates, time, linearAxis("Requests/s", reach(rates, "y")));
  plot("timeline-latency", "Latency by time of reply", waits, time, fittingAxis("Latency (ms)", reach(waits, "y")));
}

/** @param {string} id @param {string} title @param {View[]} views */
function showSplit(id, title, views) {
  const served = views.filter(({ requests }) => requests > 0);
  const keys = PIECES.map(([key, name, style]) => {
    const isTold = served.some(({ split_ms }) => split_ms[key] !== null);
    const value = !isTold ? ": not reported" : served.length === 1 ? `: ${figure(served[0].split_ms[key])} ms` : "";
    return /** @type {Key} */ ({ name: name + value, style: isTold ? style : "untold", shape: "bars" });
  });
  const rows = served.map(({ name, split_ms }) => ({ name: views.length > 1 ? name : "", values: PIECES.map(([key]) => split_ms[key]) }));
  stackedBars(id, title, keys, rows);
}

/** @param {"sites" | "workloads"} id @param {string} kind @param {View[]} views */
function showSideBySide(id, kind, views) {
  table(`${id}-table`, capital(id), views, [
    [capital(kind), (view) => view.name],
    ["Requests/s", throughput],
    ["Events/s", (view) => optional(view.events_per_second)],
    ["Jobs finished", finishedJobs],
    ["p50 ms", (view) => latency(view, "p50")],
    ["p99 ms", (view) => latency(view, "p99")],
    ["Round trip ms", (view) => optional(view.round_trip_ms)],
    ["Sent MB/s", (view) => figure(view.sent_mb_per_second)],
    ["Received MB/s", (view) => figure(view.received_mb_per_second)],
    ["Failed", (view) => plain(failures(view))],
  ]);
  // Where there are more curves than colours, only the slowest are named.
  const named = views.length <= COLOURS.length ? views : views.toSorted((a, b) => b.latency_ms.p99 - a.latency_ms.p99).slice(0, 3);
  const curves = [...views.filter((view) => !named.includes(view)), ...named].map((view) => {
    const place = named.indexOf(view);
    const key = place < 0 ? { name: `Other ${id}`, style: "grey" } : { name: view.name, style: `${COLOURS[place]} ${["", "dashed", "dotted"][place % 3]}` };
    return { ...key, points: percentileCurve(view.name, view.histogram_us) };
  });
  plotPercentiles(`${id}-percentiles`, `Latency percentiles by ${kind}`, curves, Math.min(600, Math.max(270, 54 + 18 * views.length)));
  showSplit(`${id}-split`, `Latency split by ${kind}`, views);
}

/** Whether any of these requests left on a schedule. @param {Level} level @param {View} view */
function isOpenLoop(level, view) {
  const planned = Array.isArray(report.settings?.workloads) ? report.settings.workloads : [];
  const isOwn = (/** @type {any} */ workload) => !level.workloads.includes(view) || workload?.name === view.name;
  return level.unit === "rate" || planned.some((/** @type {any} */ workload) => workload?.load?.rate && isOwn(workload));
}

/** @param {Level} level @param {View} view @param {string} scope */
function showView(level, view, scope) {
  byId("level-title").textContent = `At ${levelName(level)}${view === level.all ? "" : `, ${scope}`}`;
  const [small, failed, early] = [(/** @type {string} */ text) => html("small", {}, text), failures(view), view.unmeasured.failed];
  describe("tiles", [
    ["Requests/s", figure(view.requests_per_second), " ", small(interval(view))],
    ["Median latency", latency(view, "p50"), " ", small("ms")],
    ["p99 latency", latency(view, "p99"), " ", small("ms")],
    ["Failed", plain(failed), " ", small(`of ${plain(sent(view))}${early > 0 ? `, ${plain(early)} before the measured time` : ""}`)],
    view.jobs
      ? ["Jobs finished", plain(view.jobs.finished), " ", small(`of ${plain(view.jobs.started)}, ${plain(view.jobs.died)} died`)]
      : ["Round trip", figure(view.round_trip_ms), " ", small("ms")],
    ["Sent", figure(view.sent_mb_per_second), " ", small("MB/s")],
  ]);
  // The heading already has those of a lone level.
  byId("level-warnings").replaceChildren(...warningNotices(levels.length > 1 || view !== level.all ? view.warnings : []));

  const isOpen = isOpenLoop(level, view);
  const kinds = [{ name: "Latency", style: "blue", histogram: view.histogram_us }];
  if (isOpen) kinds.push({ name: "Service time", style: "orange dashed", histogram: view.service_histogram_us });
  plotPercentiles("percentiles", "Latency percentiles", kinds.map((kind) => ({ ...kind, points: percentileCurve(kind.name, kind.histogram) })));
  showHistogram(kinds, view.requests);
  showTimeline(view);

  const rows = [{ name: isOpen ? "Latency, from the scheduled send" : "Latency", ms: view.latency_ms }];
  if (isOpen) rows.push({ name: "Service time, from the actual send", ms: view.service_ms });
  if (view.first_response_ms) rows.push({ name: "First response", ms: view.first_response_ms });
  const keys = /** @type {const} */ (["min", "mean", "p50", "p90", "p95", "p99", "p999", "max"]);
  table("latencies", "Latencies", rows, [
    ["Milliseconds", ({ name }) => name],
    ...keys.map((key) => /** @type {[string, (row: typeof rows[0]) => string]} */ ([key.replace("999", "99.9"), ({ ms }) => figure(ms[key])])),
  ]);
  byId("latencies").hidden = byId("split").hidden = view.requests === 0;
  showSplit("split-chart", "Latency split", [view]);

  byId("errors").hidden = failed === 0;
  table("errors-table", "Errors by cause", view.errors.toSorted((a, b) => b.count - a.count), [
    ["Cause", ({ cause }) => cause],
    ["Requests", ({ count }) => plain(count)],
    ["Of all", ({ count }) => share(count, sent(view))],
    ["p50 ms", ({ latency_ms }) => figure(latency_ms.p50)],
    ["p99 ms", ({ latency_ms }) => figure(latency_ms.p99)],
    ["Example", ({ example }) => example, "words"],
  ]);
  byId("pools").hidden = view.pools.length === 0;
  table("pools-table", "Pools", view.pools, [
    ["Pool", ({ name }) => name],
    ["Requests", ({ requests }) => plain(requests)],
    ["Of those served", ({ requests }) => share(requests, view.requests)],
    ["p50 ms", ({ latency_ms }) => figure(latency_ms.p50)],
    ["p99 ms", ({ latency_ms }) => figure(latency_ms.p99)],
  ]);
}

/** @param {Level} level */
function choose(level) {
  levelMenu.selectedIndex = levels.indexOf(level);
  const radio = byId("levels").querySelectorAll("input")[levelMenu.selectedIndex];
  radio.checked = true;
  revealRow(radio);
  const scopes = new Map([["all", level.all]]);
  for (const [id, kind] of /** @type {const} */ ([["sites", "site"], ["workloads", "workload"]])) {
    byId(id).hidden = level[id].length < 2;
    if (level[id].length < 2) continue;
    level[id].forEach((view) => scopes.set(`${kind} ${view.name}`, view));
    showSideBySide(id, kind, level[id]);
  }
  const scope = scopes.has(scopeMenu.value) ? scopeMenu.value : "all";
  scopeMenu.replaceChildren(...[...scopes.keys()].map((name) => new Option(capital(name), name, false, name === scope)));
  /** @type {HTMLElement} */ (scopeMenu.parentElement).hidden = scopes.size < 2;
  byId("controls").hidden = scopes.size < 2 && levels.length < 2;
  showSweep(level);
  showView(level, scopes.get(scope) ?? level.all, scope);
}

/** Each value that is set, with its path. @param {unknown} value @returns {[string, string][]} */
function flatten(value, path = "") {
  if (value === null) return [];
  if (typeof value !== "object") return value === "" ? [] : [[path, String(value)]];
  if (!Array.isArray(value)) return Object.entries(value).flatMap(([key, inner]) => flatten(inner, path ? `${path}.${key}` : key));
  if (value.some((inner) => typeof inner === "object")) return value.flatMap((inner, index) => flatten(inner, `${path}[${index}]`));
  return flatten(some(value.map(String), 20), path);
}

function showSettings() {
  // A seed may have more digits than a double holds. Keeping them is slow, so it is done only then.
  const exact = (/** @type {string} */ key, /** @type {unknown} */ value, { source: digits = value } = {}) => (key === "seed" ? digits : value);
  const { settings } = report.settings?.seed > Number.MAX_SAFE_INTEGER ? JSON.parse(source, exact) : report;
  table("settings", "Settings", flatten(settings), [["Setting", ([path]) => path], ["Value", ([, value]) => value, "words"]]);
  table("machines", "Machines", Object.entries(report.machines), [
    ["Site", ([site]) => site],
    ["Host", ([, { host }]) => host, "words"],
    ["System", ([, { system }]) => system, "words"],
    ["Processor", ([, { processor }]) => processor, "words"],
    ["Cores", ([, { cores }]) => plain(cores)],
  ]);
}

showHeading();
if (levels.length > 0) {
  byId("main").hidden = false;
  showLevelTable();
  showSettings();
  levelMenu.replaceChildren(...levels.map((level) => new Option(capital(levelName(level)))));
  for (const menu of [levelMenu, scopeMenu]) menu.addEventListener("change", () => choose(levels[levelMenu.selectedIndex]));
  // The answer to a search comes first, or else the level that served the most.
  const found = levels.find(({ unit, load }) => Math.abs((report.search?.passed?.[unit] ?? NaN) - load) < 1e-6);
  choose(found ?? levels.reduce((best, level) => (level.all.requests_per_second > best.all.requests_per_second ? level : best)));
}
