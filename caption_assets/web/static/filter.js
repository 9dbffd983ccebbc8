// The controls of the filter. They write the address, and are filled from it.

import * as address from "./address.js";
import { $, fill, h, later } from "./dom.js";
import { call, project } from "./server.js";

const form = $("#filter");
const fields = form.elements;
let labels = [];
let typing = null; // the box whose last keys made the newest entry of the history

export function showChoices() {
  const { variants, captioners, sources, flags, has_embeddings } = project.status;
  const choices = {
    flag: [["", "Flagged or not"], ["any", "Any flag"], ...flags.map((name) => [name, name])],
    variant: Object.keys(variants).map((name) => [name === "main" ? "" : name, `Variant ${name}`]),
    captioner: [["", "Final captions"], ...captioners.map(({ name }) => [name, `By ${name}`])],
    source: [["", "All sources"], ...sources.map((name) => [name, name])],
  };
  for (const [name, options] of Object.entries(choices)) {
    fill(fields[name], options.map(([value, text]) => h("option", { value }, text)));
    fields[name].value = address.read()[name] ?? "";
    fields[name].hidden = options.length < (name === "source" ? 3 : 2) && !address.read()[name];
  }
  fields.meaning.disabled = !has_embeddings;
  fields.meaning.title = has_embeddings ? "" : "This needs embeddings: caption-assets prepare --score";
  suggestLabels();
}

async function suggestLabels() {
  labels = await call("labels", { containing: fields.label.value }).catch(() => []);
  fill($("#labels"), labels.map((value) => h("option", { value })));
  if (labels.length || fields.label.value) fields.label.hidden = false;
}

export function show(view) {
  for (const name of address.FILTER) {
    const field = fields.namedItem(name);
    if (!field) continue;
    if (field !== typing) field.value = view[name] ?? "";
    field.classList.toggle("set", name in view);
  }
  const ranked = Boolean(view.meaning || view.like);
  $("#like").hidden = !view.like;
  if (view.like) $("#like img").src = `/picture/${encodeURIComponent(view.like)}?small`;
  $("#nearest").hidden = !ranked;
  fields.sort.options[0].textContent = ranked ? "Nearest first" : "By name";
  $("#clear").hidden = !Object.keys(view).some((name) => name !== "variant");
  const exclude = $("[data-bulk$=clude]");
  exclude.dataset.bulk = view.show === "excluded" ? "include" : "exclude";
  exclude.textContent = view.show === "excluded" ? "Include…" : "Exclude…";
}

export function listen(onChange) {
  const set = (changes, box = null) => {
    address.write({ ...changes, at: null, image: null }, { push: !box || box !== typing });
    typing = box;
    onChange();
  };
  const take = (field) => {
    const changes = { [field.name]: field.name === "label" ? field.value : field.value.trim() };
    if (changes[field.name] === (address.read()[field.name] ?? "")) return;
    if (changes.meaning) Object.assign(changes, { like: null, sort: null });
    if (field.name === "variant") changes.captioner = null;
    const variant = project.status.captioners.find(({ name }) => name === changes.captioner)?.variant;
    if (variant) changes.variant = variant === "main" ? null : variant;
    set(changes, field === fields.words ? field : null);
  };
  const takeWords = later(() => take(fields.words), 300);
  const suggestSoon = later(suggestLabels, 200);
  form.addEventListener("input", ({ target }) => {
    if (target === fields.words) takeWords();
    else if (!target.value || (target === fields.label && labels.includes(target.value))) take(target);
    if (target === fields.label) suggestSoon();
  });
  form.addEventListener("change", ({ target }) => {
    take(target);
    if (target.matches("select") && pointer) target.blur(); // so that the arrow keys move in the grid
  });
  let preparedFor = null; // the tables
  fields.meaning.addEventListener("focus", () => {
    if (preparedFor !== project.status?.tables) call("prepare_search").catch(() => {}); // the search itself tells why
    preparedFor = project.status?.tables;
  });
  let pointer = false;
  form.addEventListener("pointerdown", () => (pointer = true));
  form.addEventListener("keydown", (event) => {
    pointer = false;
    if (!event.target.matches("input") || event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    take(event.target);
    if (event.key === "Escape" || event.target !== fields.where) event.target.blur(); // SQL often needs mending
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("popstate", () => (typing = null));
  $("#like button").addEventListener("click", () => set({ like: null }));
  $("#clear").addEventListener("click", () => set(Object.fromEntries(address.FILTER.filter((name) => name !== "variant").map((name) => [name, null]))));
}
