// Elements, formats and the parts that views share. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = ["svg", "rect", "text"];
const NONE = "–";
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const TONES = {
  open: "busy", committing: "warn", committed: "good", aborted: "bad", sealed: "good", failed: "bad",
  running: "good", quiesced: "warn", stopped: "warn", halted: "bad", connected: "good",
  copying: "busy", following: "good", gone: "warn", "never sealed": "bad",
};

const isShown = (value) => value !== undefined && value !== null && value !== false && value !== "";

/** Attributes and children that are null, false or empty are left out, and arrays of children are flattened. */
export function h(tag, attributes, ...children) {
  const node = SVG_TAGS.includes(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (isShown(value)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (isShown(child)) node.append(child);
  return node;
}

/** A node's children by kind, `data-key`, and place among those that share both. */
function keyedChildren(parent) {
  const seen = new Map();
  return new Map([...parent.childNodes].map((node) => {
    const kind = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return [`${seen.get(kind)} ${kind}`, node];
  }));
}

function patch(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  morph(node, model);
}

/** Gives `parent` the content of `model` in place, so that focus, scrolling, typing and open details survive. */
export function morph(parent, model) {
  const [present, wanted] = [keyedChildren(parent), keyedChildren(model)];
  for (const [key, node] of present) if (!wanted.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const node = present.get(key) ?? fresh;
    if (node !== fresh) patch(node, fresh);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** The address of a route: `#/VIEW/ID?QUERY`. */
export function href({ view, id, query = {} }) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => isShown(value))));
  return `#/${view}${id ? `/${encodeURIComponent(id)}` : ""}${search && `?${search}`}`;
}

/** The same route with other query values, from its first page unless they name another. */
export const varied = (route, query) => ({ ...route, query: { ...route.query, page: "", ...query } });
export const link = (route, text, attributes = {}) => h("a", { href: href(route), ...attributes }, text);
export const tableName = (table) => table.name || table.path;
export const tableLink = (name) => link({ view: "tables", id: name }, name);
export const pipeLink = (name) => link({ view: "pipes", id: name }, name);
/** An id starts with its time, so its end is what tells runs apart. */
export const runLink = (id) => id && link({ view: "runs", id }, id.slice(-8), { class: "code", title: id });

/** 64-bit integers arrive as strings, and a `Number` would round them. */
export const count = (value) => BigInt(value).toLocaleString("en-US");
export const counted = (value, noun) => `${count(value)} ${noun}${BigInt(value) === 1n ? "" : "s"}`;
export const words = (name) => (name === "unspecified" ? "" : name.replaceAll("_", " "));
export const formatName = (format) => ({ iceberg: "Iceberg", delta: "Delta" })[format];
export const code = (text) => isShown(text) && h("span", { class: "code" }, text);
export const quiet = (text) => h("span", { class: "quiet" }, text);
export const badge = (state) => h("span", { class: `badge ${TONES[state] ?? ""}` }, state);
export const errorText = (text) => text && h("div", { class: "error" }, text);

export function bytes(value) {
  let [size, unit] = [Number(value), 0];
  for (; size >= 1024; unit++) size /= 1024;
  return `${Number(size.toFixed(size < 100 ? 1 : 0))} ${UNITS[unit]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [[large, largeName], [small, smallName]] = units.filter(([size]) => size <= seconds);
  const rest = Math.floor((seconds % large) / small);
  return `${Math.floor(seconds / large)} ${largeName}${rest ? ` ${rest} ${smallName}` : ""}`;
}

/** `2026-01-15 10:30:00`, in the browser's zone. */
export function localTime(moment) {
  return new Date(moment - moment.getTimezoneOffset() * 60_000).toISOString().slice(0, 19).replace("T", " ");
}

export const time = (text) => text && h("time", { datetime: text, title: text }, localTime(new Date(text)));

export function heading(title, ...extras) {
  return h("div", { class: "heading", "data-key": "heading" }, h("h1", { tabindex: -1 }, title), extras);
}

export function section(title, ...content) {
  return h("section", { "aria-label": title, "data-key": title }, h("h2", {}, title), content);
}

export const empty = (text) => h("p", { class: "empty" }, text);

export function notice(tone, ...content) {
  return h("div", { class: `notice ${tone}`, role: tone === "bad" ? "alert" : "note", "data-key": tone }, content);
}

export const failure = (error) => notice("bad", error.reason && [code(error.reason), ": "], error.message);

/** Labels with their values, from an object or a list of pairs. Those with no value are left out. */
export function facts(values, kind = "facts") {
  const pairs = (Array.isArray(values) ? values : Object.entries(values)).filter(([, value]) => isShown(value));
  const pair = ([label, value]) => h("div", { "data-key": label }, h("dt", {}, label), h("dd", {}, value));
  return h("dl", { class: kind }, pairs.map(pair));
}

export const figures = (values) => facts(values, "figures");
export const properties = (values) => facts(values, "properties");

/**
 * A table of `items`. A column is `[title, cell, class, sort]`, and `key` names an item across refreshes.
 * `sort` has the `route` that sorts by the column, and its `order` if the rows are sorted by it.
 */
export function grid(items, key, columns) {
  const head = ([title, , kind, sort]) =>
    h("th", { scope: "col", class: kind, "aria-sort": sort?.order }, sort ? link(sort.route, title) : title);
  const cell = (item, [title, content, kind]) => {
    const value = content(item);
    return h("td", { class: kind, "data-title": title }, isShown(value) ? value : quiet(NONE));
  };
  const row = (item) => h("tr", { "data-key": key(item) }, columns.map((column) => cell(item, column)));
  const table = h("table", {}, h("thead", {}, h("tr", {}, columns.map(head))), h("tbody", {}, items.map(row)));
  return h("div", { class: "grid", "data-key": "grid" }, table);
}

/** Links to the first page and to the one at the token `next`, where those are other pages. */
export function pager(route, next) {
  const to = (page, text) => link(varied(route, { page }), text, { class: "button", "data-key": text });
  const links = [route.query.page && to("", "First page"), next && to(next, "Next page")];
  return links.some(isShown) && h("nav", { class: "pager", "aria-label": "Pages" }, links);
}

/** The route's page of a list that arrives whole, and its pager. */
export function paged(route, items, size) {
  const start = Math.max(0, Number.parseInt(route.query.page, 10) || 0);
  return [items.slice(start, start + size), pager(route, start + size < items.length && String(start + size))];
}

export const contains = (text, part) => text.toLowerCase().includes(part.toLowerCase());

/** For a filter that is tried as a whole name, which a part of one may not be. */
export function unlessNoSuchName(error) {
  if (![400, 403, 404].includes(error.status)) throw error;
}

/** A form whose fields, given as `{key: label}`, become the route's query. */
export function filters(route, fields) {
  const field = ([name, label]) =>
    h("input", { name, type: "search", value: route.query[name], placeholder: label, "aria-label": label });
  const form = { class: "filters", role: "search", autocomplete: "off", spellcheck: "false" };
  return h("form", form, Object.entries(fields).map(field), h("button", {}, "Filter"));
}
