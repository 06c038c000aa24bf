// The status page. Names come from strangers, so they only ever go in as text.

/**
 * The parts of `GET /v1/status`, which docs/admin.md describes.
 * @typedef {{name: string, weight: number, guarantee: number, cap: ?number, overridden: string[],
 *   gpus: number, running: number, waiting: number}} Sharer
 * @typedef {Sharer & {tenants: number}} Group
 * @typedef {Sharer & {group: ?string, opportunistic: boolean, template: boolean, held_jobs: number,
 *   queue_delay_seconds: number, waiting_for: ?string}} Tenant
 * @typedef {{name: string, servers: number, gpus: number, gpus_in_use: number,
 *   gpus_demanded: number, scale_from_zero: boolean}} Pool
 * @typedef {{name: string, version: string, rows_per_second: ?number, window_rows: number}} Lane
 * @typedef {{bytes: number, wire_bytes: number, wire_bytes_per_second: number}} Traffic
 * @typedef {{is_gateway: boolean, round_trip_seconds: number, far_wait_seconds: number,
 *   sent: Traffic, received: Traffic, bandwidth_bytes_per_second: ?number}} Link
 * @typedef {{host: string, gpu: string, batch_system: string, job: string,
 *   seconds_left: ?number}} Joined
 * @typedef {{name: string, pool: string, state: string, sick: boolean, gpus: number,
 *   in_flight: number, gpus_in_use: number, models: Lane[], link: ?Link, node: ?Joined}} Server
 * @typedef {{name: string, version: string, servers: number, waiting: number}} Model
 * @typedef {{version: string, gpus: number, replicas: number, warnings: string[], pools: Pool[],
 *   backends: Server[], models: Model[], groups: Group[], tenants: Tenant[]}} Status
 * @typedef {{method: string, path: string, body?: object, done?: string}} Call
 */

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const LIMITS = ["cap", "guarantee", "weight"];
const READ = { method: "GET", path: "v1/status" };
const REASONS = {
  cap: "At its cap",
  group_cap: "Its group is at its cap",
  share: "Other tenants' turn",
  spare_capacity: "No spare capacity",
  full_windows: "All servers are busy",
  bandwidth: "The bandwidth is used up",
  faster_server: "Awaits a faster server",
  preferred_pool: "Preferred pools are full",
  no_server: "No server is available",
  deadline: "No server is fast enough",
  sequence_slot: "No room for a sequence",
  previous_step: "Awaits its previous step",
  retry: "Retrying a failed attempt",
  quarantine: "Runs alone after a crash",
};

const $ = (selector, root = document) => root.querySelector(selector);
const dialog = $("dialog");
/** @type {?Status} */
let latest = null;
/** Kept in memory alone: a browser would attach a cookie to other sites' requests too. */
let token = "";

const format = (options) => new Intl.NumberFormat("en", options).format;
const whole = format({ maximumFractionDigits: 0 });
const fixed = format({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
const brief = format({ maximumSignificantDigits: 3 });
const exact = format({ maximumSignificantDigits: 6 });
const collate = new Intl.Collator("en", { numeric: true }).compare;
const some = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const seconds = (time) => (time < 1 ? `${whole(time * 1000)} ms` : `${brief(time)} s`);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const fraction = (part, all) => (all > 0 ? Math.min(part / all, 1) : 0);
const versioned = (model) => `${model.name} v${model.version}`;
const isCapped = (tenant) => tenant.waiting_for === "cap" || tenant.waiting_for === "group_cap";
const heldJobs = (tenants) => sum(tenants, (tenant) => tenant.held_jobs);
const describeHeld = (jobs) => `${some(jobs, "new job")} ${jobs === 1 ? "waits" : "wait"} for room`;
const describeState = (server) => (server.sick && server.state === "down" ? "sick" : server.state);

/** @param {?string} why @param {Tenant[]} tenants Whose held jobs are told of too. */
function explain(why, tenants) {
  const jobs = heldJobs(tenants);
  return [why, jobs > 0 && describeHeld(jobs)].filter(Boolean).join(" · ") || "–";
}

/** @param {Tenant} tenant */
function reason(tenant) {
  const { waiting_for: why, cap } = tenant;
  if (why === "cap" && cap === 0) return explain("Paused by its cap", [tenant]);
  return explain(why === "new_jobs" ? null : (REASONS[why] ?? why), [tenant]);
}

/** Rewriting equal text would drop a selection, and make a live region speak again. */
function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @param {Element} root @param {Record<string, string>} texts By `data-slot`. */
function fill(root, texts) {
  for (const slot of root.querySelectorAll("[data-slot]")) write(slot, texts[slot.dataset.slot]);
}

/**
 * A section whose rows are updated in place, so that they keep the focus.
 * @template T
 * @param {string} id
 * @param {{page: number, key: (item: T) => string, order: (a: T, b: T) => number,
 *   words?: (item: T) => string, draw: (row: HTMLElement, item: T) => void,
 *   act?: (item: T) => void}} kind `words` are what the filter searches, besides the key.
 * @returns {(items: T[], afresh: boolean) => void} Shows the items. `afresh` sorts them now.
 */
function list(id, { page, key, order, words = () => "", draw, act }) {
  const section = $(`#${id}`);
  const [body, more] = [$(".rows", section), $(".more", section)];
  const blank = $("template", section).content.firstElementChild;
  section.querySelectorAll("thead th").forEach((title, column) => {
    blank.cells[column].className = title.className;
    blank.cells[column].dataset.label = title.textContent;
  });
  /** @type {Map<string, HTMLElement>} In the order on screen. */
  let rows = new Map();
  /** @type {Map<string, T>} */
  let known = new Map();
  let limit = page;

  function create(name) {
    const row = document.importNode(blank, true);
    $("button", row)?.addEventListener("click", () => known.has(name) && act(known.get(name)));
    return row;
  }

  function show(items, afresh) {
    known = new Map(items.map((item) => [key(item), item]));
    const wanted = $("#filter").value.trim().toLowerCase();
    const matches = (item) => `${key(item)} ${words(item)}`.toLowerCase().includes(wanted);
    const found = items.filter(matches).sort(order).map(key);
    // While someone aims at a row, none moves: newcomers go last, and leavers stay, greyed.
    const held = !afresh && (dialog.open || body.matches(":hover, :has(:focus-visible)"));
    const names = [...new Set([...(held ? rows.keys() : []), ...found])].slice(0, limit);
    const before = rows;
    rows = new Map(names.map((name) => [name, before.get(name) ?? create(name)]));
    for (const [name, row] of before) if (!rows.has(name)) row.remove();
    [...rows].forEach(([name, row], place) => {
      row.classList.toggle("gone", !known.has(name));
      if (known.has(name)) draw(row, known.get(name));
      // A row that is moved loses the focus, so the others move around that one.
      while (body.children[place] !== row) {
        if (row.contains(document.activeElement)) body.append(body.children[place]);
        else body.insertBefore(row, body.children[place] ?? null);
      }
    });
    more.hidden = found.length <= limit;
    const part = rows.size < items.length ? `${whole(rows.size)} of ${whole(items.length)}` : "";
    const count = rows.size > 0 ? part : items.length > 0 ? "No match" : "None";
    const note = held && act && rows.size > 1 ? "Order held" : "";
    write($(".count", section), [note, count].filter(Boolean).join(" · "));
  }

  more.addEventListener("click", () => {
    const first = rows.size;
    limit += 4 * page;
    show([...known.values()], true);
    body.children[first]?.querySelector("button")?.focus();
  });
  return show;
}

/** @type {Map<string, number>} Use that follows only large changes, so near ties do not flicker. */
let ranks = new Map();

/**
 * Draws what groups and tenants have in common.
 * @param {HTMLElement} row @param {Sharer} sharer @param {Record<string, string>} texts The rest.
 */
function drawSharer(row, sharer, texts) {
  const limit = (key) =>
    (sharer[key] === null ? "none" : exact(sharer[key])) +
    (sharer.overridden.includes(key) ? "*" : "");
  fill(row, {
    name: sharer.name,
    gpus: fixed(sharer.gpus),
    ...Object.fromEntries(LIMITS.map((key) => [key, limit(key)])),
    running: whole(sharer.running),
    waiting: whole(sharer.waiting),
    action: "Edit",
    ...texts,
  });
  const full = sharer.cap ?? latest.gpus;
  row.style.setProperty("--used", fraction(sharer.gpus, full));
  row.style.setProperty("--mark", fraction(sharer.guarantee, full));
  $(".bar b", row).hidden = sharer.guarantee === 0;
  // The column may be too narrow for two reasons.
  $('[data-slot="why"]', row).title = texts.why;
}

const showGroups = list("groups", {
  page: 20,
  key: (group) => group.name,
  order: (a, b) => collate(a.name, b.name),
  act: (group) => editLimits("groups", group, `group ${group.name}`, "to its tenants together"),
  /** @param {HTMLElement} row @param {Group} group */
  draw(row, group) {
    const members = latest.tenants.filter((tenant) => tenant.group === group.name);
    const isAtCap = members.some((tenant) => tenant.waiting_for === "group_cap");
    const why = group.cap === 0 ? "Paused by its cap" : REASONS.cap;
    drawSharer(row, group, {
      tenants: whole(group.tenants),
      why: explain(isAtCap ? why : null, members),
    });
    row.classList.toggle("caution", isAtCap);
    $("button", row).setAttribute("aria-label", `Edit group ${group.name}`);
  },
});

const showTenants = list("tenants", {
  page: 20,
  key: (tenant) => tenant.name,
  words: (tenant) => `${tenant.group ?? ""} ${reason(tenant)}`,
  order: (a, b) =>
    ranks.get(b.name) - ranks.get(a.name) ||
    (b.waiting + b.held_jobs > 0) - (a.waiting + a.held_jobs > 0) ||
    collate(a.name, b.name),
  act(tenant) {
    const reach = tenant.template ? "to each tenant of this template" : "at once";
    editLimits("tenants", tenant, tenant.name, reach);
  },
  /** @param {HTMLElement} row @param {Tenant} tenant */
  draw(row, tenant) {
    drawSharer(row, tenant, {
      group: tenant.group === null ? "" : `in ${tenant.group}`,
      kind: ["template", "opportunistic"].filter((key) => tenant[key]).join(", "),
      delay: tenant.waiting > 0 ? seconds(tenant.queue_delay_seconds) : "–",
      why: reason(tenant),
    });
    row.classList.toggle("caution", isCapped(tenant));
    $("button", row).setAttribute("aria-label", `Edit ${tenant.name}`);
  },
});

const showPools = list("pools", {
  page: 64,
  key: (pool) => pool.name,
  order: (a, b) => collate(a.name, b.name),
  /** @param {HTMLElement} card @param {Pool} pool */
  draw(card, pool) {
    fill(card, {
      name: pool.name,
      kind: pool.scale_from_zero ? "scales from zero" : "",
      use: `${fixed(pool.gpus_in_use)} of ${some(pool.gpus, "GPU")}`,
      servers: some(pool.servers, "server"),
      demand: `demand ${fixed(pool.gpus_demanded)}`,
    });
    card.style.setProperty("--used", fraction(pool.gpus_in_use, pool.gpus));
  },
});

const isDrained = (server) => server.state === "draining" || server.state === "drained";

const showServers = list("servers", {
  page: 20,
  key: (server) => server.name,
  words: (server) => `${server.pool} ${server.state} ${describeState(server)}`,
  order: (a, b) =>
    (a.state === "up") - (b.state === "up") || collate(a.pool, b.pool) || collate(a.name, b.name),
  act: switchServer,
  /** @param {HTMLElement} row @param {Server} server */
  draw(row, server) {
    const lanes = server.models.toSorted((a, b) => collate(versioned(a), versioned(b)));
    const measured = lanes.filter((lane) => lane.rows_per_second !== null);
    const speed = (lane) => `${lane.name} ${brief(lane.rows_per_second)}`;
    const detail = (lane) =>
      `${versioned(lane)}: ` +
      (lane.rows_per_second === null ? "not measured" : `${brief(lane.rows_per_second)} rows/s`) +
      `, window ${whole(lane.window_rows)}`;
    const action = isDrained(server) ? "Resume" : "Drain";
    fill(row, {
      name: server.name,
      gpus: `${fixed(server.gpus_in_use)} of ${whole(server.gpus)}`,
      pool: server.pool,
      state: describeState(server),
      flight: whole(server.in_flight),
      speeds: measured.map(speed).join(" · ") || "Not measured yet",
      lanes: lanes.map(detail).join("\n") || "It has no models.",
      action,
    });
    row.style.setProperty("--used", fraction(server.gpus_in_use, server.gpus));
    $(".state", row).dataset.state = server.state;
    $("button", row).setAttribute("aria-label", `${action} ${server.name}`);
  },
});

function timeLeft(time) {
  const [minutes, hours] = [Math.floor(time / 60), Math.floor(time / 3600)];
  if (hours >= 24) return `${whole(Math.floor(hours / 24))} d ${hours % 24} h`;
  if (hours > 0) return `${hours} h ${minutes % 60} min`;
  return minutes > 0 ? `${minutes} min` : `${time} s`;
}

/** In minutes, since nodes that end together would swap places as their seconds tick. */
const ending = ({ node }) => Math.floor((node.seconds_left ?? Number.MAX_SAFE_INTEGER) / 60);
const batchJob = (node) => `${node.batch_system} ${node.job}`.trim();

const showNodes = list("nodes", {
  page: 20,
  key: (server) => server.name,
  words: ({ pool, state, node }) => `${pool} ${state} ${node.host} ${node.gpu} ${batchJob(node)}`,
  order: (a, b) => ending(a) - ending(b) || collate(a.name, b.name),
  /** @param {HTMLElement} row @param {Server} server */
  draw(row, { name, pool, node }) {
    fill(row, {
      name,
      pool,
      host: node.host || "–",
      gpu: node.gpu || "–",
      job: batchJob(node) || "–",
      left: node.seconds_left === null ? "–" : timeLeft(node.seconds_left),
    });
  },
});

function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  const power = units.findLastIndex((_, power) => power === 0 || bytes >= 1000 ** power);
  return `${brief(bytes / 1000 ** power)} ${units[power]}`;
}

const showLinks = list("links", {
  page: 20,
  key: (server) => server.name,
  words: (server) => `${server.pool} ${server.state}`,
  order: (a, b) => collate(a.pool, b.pool) || collate(a.name, b.name),
  /** @param {HTMLElement} row @param {Server} server */
  draw(row, { name, pool, link }) {
    const { sent, received, bandwidth_bytes_per_second: cap } = link;
    const rate = Math.max(sent.wire_bytes_per_second, received.wire_bytes_per_second);
    const mbits = (bytes) => `${brief(bytes * 8e-6)} Mbit/s`;
    const traffic = ({ bytes, wire_bytes: wire }) =>
      link.is_gateway ? `${size(bytes)} as ${size(wire)}` : size(wire);
    fill(row, {
      name,
      pool,
      use: cap ? `${whole((100 * rate) / cap)}% of ${mbits(cap)}` : `${mbits(rate)}, no cap`,
      trip: seconds(link.round_trip_seconds),
      wait: link.is_gateway ? seconds(link.far_wait_seconds) : "–",
      sent: traffic(sent),
      received: traffic(received),
    });
    row.style.setProperty("--used", fraction(rate, cap));
    $(".bar", row).hidden = !cap;
  },
});

const showModels = list("models", {
  page: 24,
  key: versioned,
  order: (a, b) => (a.servers > 0) - (b.servers > 0) || collate(versioned(a), versioned(b)),
  /** @param {HTMLElement} card @param {Model} model */
  draw(card, model) {
    fill(card, {
      name: model.name,
      version: `v${model.version}`,
      servers: model.servers > 0 ? some(model.servers, "server") : "No server",
      waiting: `${whole(model.waiting)} waiting`,
    });
    card.classList.toggle("caution", model.servers === 0);
  },
});

/** @param {boolean} afresh Whether rows may move even under the pointer. */
function render(afresh) {
  const { groups, tenants, backends, replicas, warnings } = latest;
  const rank = ({ name, gpus }, old = ranks.get(name) ?? 0) =>
    Math.abs(gpus - old) > 0.15 * old ? gpus : old;
  ranks = new Map(tenants.map((tenant) => [tenant.name, rank(tenant)]));
  const waiters = tenants.filter((tenant) => tenant.waiting > 0);
  const delay = waiters.reduce((most, tenant) => Math.max(most, tenant.queue_delay_seconds), 0);
  const [jobs, sick] = [heldJobs(tenants), sum(backends, (server) => server.sick)];
  const hasWork = (tenant) => tenant.gpus + tenant.running + tenant.waiting + tenant.held_jobs > 0;
  write($("#about"), `${latest.version} · ${some(replicas, "replica")}`);
  fill($("#tiles"), {
    used: fixed(sum(backends, (server) => server.gpus_in_use)),
    gpus: `of ${whole(latest.gpus)}`,
    up: whole(sum(backends, (server) => server.state === "up")),
    servers: `of ${whole(backends.length)}${sick > 0 ? `, ${whole(sick)} sick` : ""}`,
    active: whole(sum(tenants, hasWork)),
    capped: `${whole(sum(tenants, isCapped))} held by a cap`,
    waiting: whole(sum(waiters, (tenant) => tenant.waiting)),
    delay: waiters.length > 0 ? `for up to ${seconds(delay)}` : "no queue",
    jobs: jobs > 0 ? describeHeld(jobs) : "",
  });
  const box = $("#warnings");
  while (box.children.length > warnings.length) box.lastChild.remove();
  warnings.forEach((warning, place) => {
    const line = box.children[place] ?? box.appendChild(document.createElement("p"));
    line.className = "notice";
    write(line, `Warning: ${warning}`);
  });
  $("#groups").hidden = groups.length === 0;
  showGroups(groups, afresh);
  showTenants(tenants, afresh);
  showPools(latest.pools, afresh);
  showServers(backends, afresh);
  const nodes = backends.filter((server) => server.node);
  $("#nodes").hidden = nodes.length === 0;
  showNodes(nodes, afresh);
  const links = backends.filter((server) => server.link);
  $("#links").hidden = links.length === 0;
  showLinks(links, afresh);
  showModels(latest.models, afresh);
}

/**
 * @param {Call} call @param {string} bearer
 * @returns {Promise<{code: number, data?: any, error?: string}>} Code 0 means no whole answer.
 */
async function send({ method, path, body }, bearer) {
  const headers = { "content-type": "application/json" };
  if (bearer) headers.authorization = `Bearer ${bearer}`;
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  try {
    const options = { method, headers, signal, cache: "no-store", body: JSON.stringify(body) };
    const reply = await fetch(path, options);
    if (reply.ok) return { code: reply.status, data: await reply.json() };
    // A proxy's error is not JSON.
    const refusal = await reply.json().catch(() => null);
    return { code: reply.status, error: refusal?.error ?? `HTTP ${reply.status}` };
  } catch {
    return { code: 0, error: signal.aborted ? "it did not answer in time" : "the request failed" };
  }
}

let [timer, turn, heard] = [0, 0, ""];

/** Reads the status now, and then once a second while the tab is in view. */
async function poll() {
  clearTimeout(timer);
  const mine = ++turn;
  const { code, data, error } = await send(READ, token);
  // A later call has taken over, and this answer may be from before a change.
  if (mine !== turn) return;
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  const locked = code === 401;
  if (locked && token) {
    // Reading may need no token at all, so a withdrawn one must not stand in the way.
    token = "";
    announce("The gateway no longer accepts the token.");
    return poll();
  }
  if (!error) [latest, heard] = [data, new Date().toLocaleTimeString()];
  if (locked) latest = null;
  const age = latest ? ` The figures below are from ${heard}.` : "";
  const lost = `The gateway cannot be reached: ${error}.${age} This page keeps trying.`;
  write($("#trouble"), locked ? "This gateway shows nothing without a token." : error ? lost : "");
  write($("#link"), locked ? "Locked" : error ? "Unreachable" : "Live");
  $("#link").dataset.state = locked ? "" : error ? "down" : "up";
  $("#unlock").hidden = !locked;
  $("#forget").hidden = !token;
  $("main").hidden = $("#filter").hidden = !latest;
  $("main").classList.toggle("stale", Boolean(error));
  if (!error) render(false);
}

let fading = 0;

function announce(text) {
  write($("#done"), text);
  clearTimeout(fading);
  fading = setTimeout(write, 6000, $("#done"), "");
}

/** A disabled fieldset is left out of the form's checks. */
function reveal(selector, shown) {
  $(selector).hidden = $(selector).disabled = !shown;
}

/**
 * Opens the dialog. Polling never touches it, so what is typed there stays.
 * @param {{title: string, text: string, verb: string, call: () => ?Call, revert?: ?Call,
 *   fields?: string}} question `call` gives null if there is nothing to do.
 */
function ask({ title, text, verb, call, revert, fields }) {
  const [form, field] = [$("form"), $("#token")];
  const texts = { "#title": title, "#explanation": text, "#confirm": verb, "#refusal": "" };
  for (const [selector, words] of Object.entries(texts)) write($(selector), words);
  for (const group of ["#limits", "#access"]) reveal(group, group === fields);
  $("#revert").hidden = !revert;
  form.ariaBusy = "false";
  let pressed = $("#confirm");
  // Enter after the token repeats what was refused, which need not be the form's default.
  field.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    form.requestSubmit(pressed);
  };
  form.onsubmit = async function submit(event) {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    pressed = event.submitter;
    const request = pressed === $("#revert") ? revert : call();
    if (!request) return dialog.close();
    const bearer = field.value.trim() || token;
    write($("#refusal"), "");
    form.ariaBusy = "true";
    // A header cannot carry other characters, so such a token is wrong without asking.
    const { code, error } = /^[ -~]*$/.test(bearer) ? await send(request, bearer) : { code: 401 };
    const denied = code === 401 || (code === 403 && bearer !== "");
    if (code !== 0 && !denied) token = bearer;
    const outcome = denied ? denial(bearer) : error ? failure(code, error) : request.done;
    poll();
    // The dialog may have been closed meanwhile, and even opened for something else.
    if (!dialog.open || form.onsubmit !== submit) return announce(outcome);
    form.ariaBusy = "false";
    if (!denied && !error) {
      dialog.close();
      return announce(outcome);
    }
    write($("#refusal"), outcome);
    if (denied) {
      reveal("#access", true);
      field.focus();
      field.select();
    }
  };
  dialog.showModal();
}

const denial = (bearer) =>
  bearer
    ? "That is not this gateway's admin token. Nothing was changed."
    : "A change needs the admin token.";
const failure = (code, error) =>
  code === 0
    ? `The gateway cannot be reached: ${error}. Check later whether this took effect.`
    : `The gateway refused: ${error}`;

/**
 * @param {"groups" | "tenants"} kind @param {Sharer} sharer
 * @param {string} name What to call it. @param {string} reach How a change applies.
 */
function editLimits(kind, sharer, name, reach) {
  const path = `v1/${kind}/${encodeURIComponent(sharer.name)}`;
  for (const key of LIMITS) $(`#${key}`).value = sharer[key] ?? "";
  const reset = { method: "DELETE", path, done: `Reset the limits of ${name}.` };
  ask({
    title: `Limits of ${name}`,
    text: `Changes apply ${reach}, and override the configuration file until they are reset.`,
    verb: "Save",
    fields: "#limits",
    revert: sharer.overridden.length > 0 ? reset : null,
    call() {
      // Only what was edited, so that the other keys go on following the file.
      const typed = (key) => ($(`#${key}`).value === "" ? null : $(`#${key}`).valueAsNumber);
      const edited = LIMITS.filter((key) => typed(key) !== sharer[key]);
      const body = Object.fromEntries(edited.map((key) => [key, typed(key)]));
      const values = edited.map((key) => `${key} ${body[key] ?? "none"}`).join(", ");
      return values ? { method: "PATCH", path, body, done: `Saved ${name}: ${values}.` } : null;
    },
  });
  $("#cap").select();
}

/** @param {Server} server */
function switchServer(server) {
  const [verb, done] = isDrained(server) ? ["Resume", "Resumed"] : ["Drain", "Draining"];
  const others = latest.backends.filter((other) => other !== server && other.state === "up");
  const served = new Set(others.flatMap((other) => other.models.map(versioned)));
  const stranded = server.models.map(versioned).filter((model) => !served.has(model));
  const caution = `No other server has ${stranded.join(", ")}, so requests for that will wait.`;
  const drain = "It finishes its work and gets no more. Once it is drained, it is safe to stop.";
  const path = `v1/backends/${encodeURIComponent(server.name)}/${verb.toLowerCase()}`;
  ask({
    title: `${verb} ${server.name}?`,
    text: isDrained(server) ? "It gets work again." : `${drain} ${stranded[0] ? caution : ""}`,
    verb,
    call: () => ({ method: "POST", path, done: `${done} ${server.name}.` }),
  });
}

$("#unlock").addEventListener("click", () =>
  ask({
    title: "Enter a token",
    text: "The admin token allows everything. The read token shows the status alone.",
    verb: "Continue",
    fields: "#access",
    call: () => ({ ...READ, done: "The token was accepted." }),
  }),
);
$("#forget").addEventListener("click", () => {
  token = "";
  announce("The token is forgotten.");
  $("#filter").focus();
  poll();
});
$("#cancel").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => ($("#token").value = ""));
$("#filter").addEventListener("input", () => render(true));
document.addEventListener("visibilitychange", () => document.hidden || poll());
poll();
