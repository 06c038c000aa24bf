// Puts text and rows on the page. Names come from strangers, so they only ever go in as text.

import { whole } from "./format.js";

export const $ = (selector, root = document) => root.querySelector(selector);
export const dialog = $("dialog");

/** Rewriting equal text would drop a selection, and make a live region speak again. */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @param {Element} root @param {Record<string, string>} texts By `data-slot`. */
export function fill(root, texts) {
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
export function list(id, { page, key, order, words = () => "", draw, act }) {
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
