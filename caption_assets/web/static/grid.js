// The cards of one listing. They load as the page scrolls, and stay in place when they are edited.

import * as address from "./address.js";
import { $, count, fill, flags, frame, h, later, number, say, score } from "./dom.js";
import { call, turns } from "./server.js";

const PAGE = 60;
const STATES = { excluded: "excluded", filter: "filtered out", rejected: "rejected", pending: "pending" };
const [grid, notice, earlier, more] = ["#grid", "#notice", "#earlier", "#more"].map($);
const nextTurn = turns();

export const list = { view: null, total: 0, selected: null };
let listing, first, end; // the offsets that are loaded: from `first`, up to `end`
let items = new Map(); // by image id: {card, element, page, position}
let isCurrent = () => false;
let growing = null;

export const item = (id) => items.get(id);

let loading = null;
export const load = (view, around) => (loading = replace(view, around));

export async function settled() {
  for (let awaited; awaited !== loading; ) await (awaited = loading);
}

async function replace(view, around) {
  const mine = (isCurrent = nextTurn());
  grid.ariaBusy = true;
  $("#total").textContent = view.meaning || view.like ? "Comparing…" : "Searching…";
  let found, error;
  try {
    found = await call("find", { view, around, limit: PAGE });
  } catch (thrown) {
    error = thrown;
  }
  if (!mine()) return;
  const badSql = error?.type === "BadCondition";
  say($("#where-error"), badSql && error.message);
  $("[name=where]").ariaInvalid = badSql;
  $("#newer").hidden = true;
  $("#total").textContent = found ? count(found.total, "image") : "";
  for (const button of document.querySelectorAll("[data-bulk]")) button.disabled = !found?.total;

  visibility.disconnect();
  visible.clear();
  items = new Map();
  grid.replaceChildren();
  grid.ariaBusy = false;
  grid.classList.toggle("grouped", ["duplicates", "copies"].includes(view.show));
  Object.assign(list, { view: found ? view : null, total: found?.total ?? 0, selected: null });
  [listing, first, end, growing] = [found?.listing, found?.offset ?? 0, found?.offset ?? 0, null];
  notice.hidden = list.total > 0;
  const filtered = address.narrows(view);
  notice.firstChild.textContent = error ? "Nothing to show" : filtered ? "No image matches" : "There are no images yet";
  notice.lastChild.textContent = badSql ? "Mend the SQL condition above." : (error?.message ?? (filtered ? "Loosen the filter, or clear it." : "They appear here as `caption-assets run` finds them."));
  earlier.hidden = true;
  if (!found) return;
  add(found);
  scrollTo(0, 0);
  if (items.has(around)) select(around);
}

function add(found) {
  const page = { offset: found.offset, stale: false };
  const elements = found.cards.map((card, index) => {
    const element = h("article", { tabIndex: -1 });
    element.dataset.id = card.image_id;
    items.set(card.image_id, { element, page, position: found.offset + index });
    draw(card);
    visibility.observe(element);
    return element;
  });
  const before = found.offset < first;
  [first, end] = [Math.min(first, found.offset), Math.max(end, found.offset + PAGE)];
  if (grid.matches(".grouped")) addToGroups(elements, before);
  else grid[before ? "prepend" : "append"](...elements);
  say(earlier, first > 0 && `Show earlier images (${number(first)})`);
  nearEnd.unobserve(more); // so that it reports again if the end is still in sight
  nearEnd.observe(more);
}

// A group may go on in the page beside this one.
function addToGroups(elements, before) {
  const cardOf = (element) => items.get(element.dataset.id).card;
  const groups = [...Map.groupBy(elements, (element) => cardOf(element).group ?? "")];
  const add = before ? "prepend" : "append";
  for (const [group, members] of before ? groups.reverse() : groups) {
    const edge = () => (before ? grid.firstChild : grid.lastChild);
    if (edge()?.dataset.group !== group) grid[add](h("section", {}, h("h3", {}), h("div", {})));
    edge().dataset.group = group;
    edge().lastChild[add](...members);
  }
  for (const section of grid.children) {
    const { key, group, image_id } = cardOf(section.lastChild.firstChild);
    const copies = section.lastChild.children.length - (group === image_id);
    const goesOn = (section === grid.lastChild && end < list.total) || (section === grid.firstChild && first > 0);
    const text = `${goesOn ? "at least " : ""}${number(copies)} ${copies === 1 ? "copy" : "copies"}`;
    section.firstChild.textContent = group !== image_id ? `Of one picture: ${text}` : copies ? `${key} and ${text}` : key;
  }
}

// Loads the page after the last, or the one before the first.
function grow(forwards) {
  if (!list.view || (forwards ? end >= list.total : first === 0)) return null;
  const mine = isCurrent;
  growing ??= fetchPage(forwards ? end : first - PAGE)
    .then((found) => found && add(found))
    .finally(() => mine() && (growing = null));
  return growing;
}

async function fetchPage(offset) {
  const mine = isCurrent;
  const found = await call("find", { view: list.view, listing, offset, limit: PAGE });
  if (!mine()) return null;
  if (found.listing === listing) return found;
  await load(list.view, list.selected ?? firstVisible()); // the server has forgotten that list
  return null;
}

// With `excerpt`, it starts shortly before the first match, if that would be cut off.
function highlighted(text, excerpt = false) {
  const terms = [...(list.view.words ?? "").matchAll(/"([^"]+)"|([^\s"]+)/g)].map((match) => match[1] ?? match[2]);
  if (!terms.length) return text;
  const pattern = new RegExp(`(${terms.map((term) => term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|")})`, "i");
  const parts = text.split(pattern);
  if (excerpt && parts.length > 1 && parts[0].length > 90) parts[0] = `…${parts[0].slice(-40).replace(/^\S*(?=\s)/, "")}`;
  return parts.map((part, index) => (index % 2 ? h("b.found", {}, part) : part));
}

function draw(card) {
  const entry = items.get(card.image_id);
  const { element, card: old } = entry;
  const picture = old?.picture === card.picture && element.querySelector("img") ? element.firstChild : frame(card);
  entry.card = card;
  element.className = card.state;
  const leftOut = card.state === "ok" && !card.is_final && !list.view.captioner;
  const { flag } = list.view;
  const tags = [
    card.state !== "ok" && h(`span.flag.${card.state === "pending" || card.state === "filter" ? "plain" : ""}`, {}, STATES[card.state]),
    card.edited && h("span.flag.edited", {}, "edited"),
    card.group && card.group !== card.image_id && h("span.flag.plain", {}, "copy"),
    leftOut && card.writer && h("span.flag.plain", {}, "not final"),
    ...flags(card.flags),
    flag && !(flag === "any" ? card.flags.length : card.flags.includes(flag)) && !card.edited &&
      h("span.flag.plain", {}, `another text: ${flag === "any" ? "flagged" : flag}`),
  ].filter(Boolean);
  const text = card.caption || card.error || (card.caption === "" ? "An empty caption" : "No caption");
  const dim = !card.caption || leftOut || card.state !== "ok";
  const value = card.similarity === null ? score(card.score) : h("span.score", { title: "Similarity" }, `≈ ${card.similarity.toFixed(3)}`);
  const name = h("span.name", { title: card.key }, highlighted(card.key));
  fill(element, picture, h(`p.${dim ? "quiet" : ""}`, { title: card.caption ?? "" }, highlighted(text, true)),
    h("footer", {}, h("div", { title: card.flags.join(", ") }, tags), h("div", {}, name, value)));
}

// After a save of one image, which gives the card of its final caption.
export function update(card) {
  const entry = items.get(card.image_id);
  if (!entry) return;
  const { state, edited, version, is_final } = card;
  if (list.view.captioner) draw({ ...entry.card, state, edited, version, is_final: is_final && card.writer === entry.card.writer });
  else draw({ ...card, similarity: entry.card.similarity });
}

// After any other change. The cards in sight are read again now, and the others when they come into it.
export function refresh() {
  for (const { page } of items.values()) page.stale = true;
  return refreshVisible();
}

function refreshVisible() {
  const pages = new Set([...visible, list.selected].map((id) => items.get(id)?.page).filter((page) => page?.stale));
  const read = async (page) => {
    page.stale = false;
    try {
      for (const card of (await fetchPage(page.offset))?.cards ?? []) if (items.has(card.image_id)) draw(card);
    } catch {
      page.stale = true; // the banner says why
    }
  };
  return Promise.all([...pages].map(read));
}

export function select(id, { scroll = true } = {}) {
  items.get(list.selected)?.element.removeAttribute("aria-current");
  list.selected = id;
  const element = items.get(id)?.element;
  if (element) element.ariaCurrent = true;
  if (scroll) element?.scrollIntoView({ block: "nearest" });
  address.write({ at: id });
}

// The id of the card beside another, or undefined at the list's end.
export async function neighbour(id, forwards) {
  const find = () => {
    const element = items.get(id)?.element;
    const side = forwards ? "nextElementSibling" : "previousElementSibling";
    const group = grid.matches(".grouped") && element?.closest("section")[side]?.lastChild;
    return (element?.[side] ?? (group ? group[forwards ? "firstChild" : "lastChild"] : null))?.dataset.id;
  };
  if (!find() && growing) await growing;
  if (!find()) await grow(forwards);
  return find();
}

export async function move(forwards, byRow) {
  if (!items.has(list.selected)) return select(firstVisible());
  const box = (id) => items.get(id).element.getBoundingClientRect();
  const from = list.selected;
  let to = await neighbour(from, forwards);
  if (byRow) {
    const distance = (id) => Math.abs(box(id).left - box(from).left);
    while (to && box(to).top === box(from).top) to = await neighbour(to, forwards);
    for (let next; to && (next = await neighbour(to, forwards)); to = next) {
      if (box(next).top !== box(to).top || distance(next) > distance(to)) break;
    }
  }
  if (to) select(to);
}

export function firstVisible() {
  const below = Math.max(0, $("#top").getBoundingClientRect().bottom);
  const shown = [...visible].map(item).filter((entry) => entry.element.getBoundingClientRect().top >= below);
  return shown.sort((a, b) => a.position - b.position)[0]?.card.image_id ?? items.keys().next().value;
}

const visible = new Set();
const visibility = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (target.isConnected) visible[isIntersecting ? "add" : "delete"](target.dataset.id);
  }
  refreshVisible();
});
const nearEnd = new IntersectionObserver((entries) => entries.at(-1).isIntersecting && grow(true)?.catch(() => {}), { rootMargin: "1500px" });

// For when the server is back.
export function resume() {
  nearEnd.unobserve(more);
  nearEnd.observe(more);
  return refresh();
}

earlier.addEventListener("click", () => grow(false));
// A reload comes back to where the page was. A selection that is out of sight is dropped, or `x` would act on it.
addEventListener("scroll", later(() => {
  if (address.read().image || visible.has(list.selected) || !items.size) return;
  select(null, { scroll: false });
  address.write({ at: scrollY > 0 || first > 0 ? firstVisible() : null });
}, 200));
