// One image, large, with all its texts and the editor of its final caption.

import { inTurn, report, store } from "./changes.js";
import { $, count, fill, flags, frame, h, later, number, pictureUrl, say, score } from "./dom.js";
import * as grid from "./grid.js";
import { act, dropWaiting } from "./keys.js";
import { call, project, turns } from "./server.js";

export const [dialog, box] = [$("#image"), $("#caption")];
const unsaved = $("#unsaved");
const [nextTurn, nextCount] = [turns(), turns()];
const FOLDED_CHARS = 400;
const NOTES = {
  excluded: "Excluded: it is in no export, and no model is called for it.",
  filter: "The project's [filter] skips it. An edit is kept until the filter lets it in.",
  pending: "It is not resized yet, or its file has changed.",
};

let shown = null; // {image, variant, start, offers}; `start` is the text as the box first held it
let failed = null; // the change that was not stored: {change, what, version, wasTyped}

export const current = () => shown?.image.card;
export const isDirty = () => shown !== null && box.value.trim() !== shown.start.trim();
export const isUnsaved = () => isDirty() || failed !== null;

export async function open(id, variant) {
  const mine = nextTurn();
  const image = await call("image", { image_id: id, variant });
  if (!mine()) return;
  const other = current()?.image_id !== id;
  draw(image, variant, true);
  if (!dialog.open) {
    dialog.showModal();
    dialog.focus();
  }
  if (other) for (const pane of [$("#words"), $(".panes")]) pane.scrollTop = 0;
  const next = grid.item(await grid.neighbour(id, true))?.card;
  if (next?.picture) new Image().src = pictureUrl(next, false);
}

export function close() {
  nextTurn();
  shown = failed = null;
  dialog.close();
}

// After a change from elsewhere. What is being typed keeps the version that it is based on.
export async function refresh() {
  if (!shown || isUnsaved()) return;
  const before = shown;
  const image = await call("image", { image_id: current().image_id, variant: shown.variant });
  if (shown === before && !isUnsaved() && JSON.stringify(image) !== JSON.stringify(shown.image)) draw(image, shown.variant, true);
}

function draw(image, variant, withText) {
  const { card } = image;
  const old = current();
  const own = (text) => text.variant === variant;
  const texts = [...image.texts.filter(own), ...image.texts.filter((text) => !own(text))];
  const offers = texts.filter((text) => text.offer);
  if (withText && box.value !== image.text) box.value = image.text;
  shown = { image, variant, offers, start: withText ? box.value : shown.start };
  failed = null;
  unsaved.hidden = true;

  const entry = grid.item(card.image_id);
  $("#position").textContent = entry ? `${number(entry.position + 1)} of ${number(grid.list.total)}` : "Not in this list";
  $("#previous").disabled = !entry?.position;
  $("#next").disabled = !entry || entry.position + 1 >= grid.list.total;
  $("#key").textContent = card.key;
  $("#large").className = card.state;
  if (old?.image_id !== card.image_id || old.picture !== card.picture) fill($("#large"), frame(card, false));
  $("#facts").textContent = facts(image);
  $("#metadata").hidden = !image.facts.metadata;
  $("#metadata p").textContent = image.facts.metadata ?? "";
  fill($("#copies"), image.copies.length > 0 && "Copies", image.copies.map((copy) => copyButton(copy, card)));
  say($("#state"), card.state === "rejected" ? `Rejected: ${card.error}` : NOTES[card.state]);

  $("#edit").hidden = !card.picture;
  $("#heading").textContent = variant === "main" ? "Final caption" : `Final caption in ${variant}`;
  $("#origin").textContent = card.edited ? "edited" : card.is_final ? `from ${card.writer}` : lacking(image, offers);
  const rules = project.status.variants[variant];
  say($("#prefix"), rules.prefix);
  say($("#suffix"), rules.suffix);
  fill($("#exclude"), card.state === "excluded" ? "Include " : "Exclude ", h("kbd", {}, "x"));
  $("#revert").hidden = !card.edited;
  $("#similar").hidden = !project.status.has_embeddings;
  const firstOther = texts.some(own) && texts.find((text) => !own(text));
  fill($("#texts"), texts.flatMap((text) => [text === firstOther && h("h3", {}, "Other texts"), said(text, card, offers.indexOf(text))]));
  showButton();
  countTokens();
}

// The box then holds a text that no export has, until it is changed or chosen.
function lacking({ card, text }, offers) {
  const index = offers.findIndex(({ writer }) => writer === card.writer);
  if (card.state !== "ok") return "none, as it is skipped";
  return text && index >= 0 && index < 9 ? `none: edit this text, or press ${index + 1} to use it` : "none yet";
}

function facts({ card, facts: { width, height, source, metadata, ...measures } }) {
  const named = Object.entries(measures).filter(([, value]) => value !== null).map(([name, value]) => `${name} ${Number(value.toPrecision(3))}`);
  const parts = [card.label, width && `${width} × ${height}`, project.status.sources.length > 1 && source, ...named];
  return parts.filter(Boolean).join(" · ");
}

function copyButton(copy, card) {
  const title = `${copy.key}${copy.group === copy.image_id ? ", which is kept" : ""}`;
  const button = h(`button.${copy.state}`, { title, ariaLabel: title, ariaCurrent: copy.image_id === card.image_id }, frame(copy));
  button.dataset.id = copy.image_id;
  return button;
}

// As the report's card of a text.
function said(text, card, index) {
  const rank = project.status.captioners.findIndex(({ name }) => name === text.writer);
  const use = index >= 0 && card.picture && h("button", { onclick: () => act(() => pick(index)) }, "Use ", index < 9 && h("kbd", {}, `${index + 1}`));
  const variant = text.variant && text.variant !== shown.variant && text.variant !== text.writer && h("span.quiet", {}, ` ${text.variant}`);
  const header = h("header", { title: text.prompt ?? "" }, use, rank >= 0 && h(`i.dot.c${rank % 6}`, {}),
    h("b", {}, rank >= 0 ? text.writer : "source text"), variant, flags(text.flags), score(text.score));
  let body = h("p.text", {}, text.pieces.map(marked));
  if (text.answer?.constructor === Object) {
    const value = (each) => (typeof each === "string" ? each : JSON.stringify(each));
    body = h("dl", {}, Object.entries(text.answer).flatMap(([name, each]) => [h("dt", {}, name), h("dd.text", {}, value(each))]));
  } else if (!text.caption) body = h("p.text.quiet", {}, text.error ?? (text.status === "pending" ? "Not captioned yet" : "Empty"));
  const element = h(`div.said.${card.is_final && card.writer === text.writer ? "final" : ""}`, {}, header, body);
  if (body.matches("p:not(:has(mark))") && body.textContent.length > FOLDED_CHARS) { // so that doubts are in sight
    const onclick = ({ target }) => (target.textContent = element.classList.toggle("folded") ? "Show all" : "Show less");
    element.classList.add("folded");
    element.append(h("button.more", { onclick }, "Show all"));
  }
  return element;
}

function marked({ text, dropped, doubts, invented }) {
  let piece = text;
  if (doubts.length) {
    const title = `Support for ${doubts.map(([claim, support]) => `${claim}: ${support.toFixed(3)}`).join(", ")}`;
    piece = h(`mark.${invented ? "invented" : "doubted"}`, { title }, text);
    piece.dataset.support = doubts[0][1].toFixed(2);
  }
  return dropped ? h("del", { title: "Pruned from the final caption" }, piece) : piece;
}

function showButton() {
  const editing = isDirty() || document.activeElement === box;
  const labels = $("#next").disabled ? ["This is the last ", "Save "] : ["Next ", "Save, and next "];
  fill($("#save"), editing ? labels[Number(isDirty())] : "Edit ", h("kbd", {}, editing ? "Enter" : "e"));
}

async function countTokens() {
  if (!shown) return;
  const mine = nextCount();
  const draft = await call("draft", { text: box.value, variant: shown.variant }).catch((error) => ({ error }));
  if (!mine()) return;
  const { tokens, limit, reworded, final, error } = draft;
  $("#tokens").textContent = error || !box.value.trim() ? "" : limit ? `${tokens} of ${limit} tokens` : count(tokens, "token");
  $("#tokens").classList.toggle("error", limit > 0 && tokens > limit);
  const ruled = final ? `The variant's rules make this: ${final}` : "The variant's rules leave nothing of this.";
  say($("#reworded"), error ? error.type !== "Offline" && error.message : reworded && ruled);
}

// Returns whether it was stored. If not, the text stays in the box, with the reason beneath it.
async function save(change, what, based_on = current().version) {
  const { variant } = shown;
  const { image_id, key } = current();
  const typed = box.value;
  let stored;
  try {
    stored = await store("save", { image_id, variant, based_on, ...change }, `${what} ${key}`);
  } catch (error) {
    const theirs = error.type === "Conflict" && (await call("image", { image_id, variant }).catch(() => null));
    failed = { change, what, version: theirs ? theirs.card.version : based_on, wasTyped: change.caption === typed };
    dropWaiting();
    unsaved.hidden = false;
    unsaved.firstChild.textContent = theirs ? `Not saved, as it was changed elsewhere. It is now${theirs.card.state === "excluded" ? " excluded, with" : ""}:` : `Not saved. ${error.message}`;
    say(unsaved.querySelector("blockquote"), theirs && (theirs.text || "No caption"));
    $("#retry").textContent = theirs ? "Save mine instead" : "Try again";
    $("#discard").textContent = theirs ? "Keep that" : "Discard my change";
    return false;
  }
  grid.update(stored.cards[0]);
  shown.start = typed;
  failed = null; // now, as the page says "Saved" and the redraw may be slow
  unsaved.hidden = true;
  const image = await call("image", { image_id, variant }).catch(() => ({ ...shown.image, card: stored.cards[0], text: typed }));
  // Keys that came meanwhile stay, and so does the version that they are based on.
  if (box.value !== typed) image.card = stored.cards[0];
  draw(image, variant, box.value === typed);
  return true;
}

// Stores what was typed, if anything. Returns whether the image may be left.
export async function commit() {
  if (failed) {
    unsaved.focus(); // not a button, or one Enter too many would answer the question
    return false;
  }
  return !isDirty() || save({ caption: box.value }, box.value.trim() ? "the caption of" : "took back the edit of");
}

async function change(make) {
  if (!current()?.picture || !(await commit())) return;
  const [values, what] = make(current()) ?? [];
  if (values) await save(values, what);
}

export const pick = (index) => change(() => shown.offers[index] && [{ caption: shown.offers[index].offer }, `${shown.offers[index].writer}'s text for`]);
export const toggleExcluded = () => change(({ state }) => [{ exclude: state !== "excluded" }, state === "excluded" ? "included" : "excluded"]);
export const revert = () => change(({ edited }) => edited && [{ caption: "" }, "took back the edit of"]);

export function edit() {
  box.focus();
  box.setSelectionRange(box.value.length, box.value.length);
}

const countSoon = later(countTokens, 120);
box.addEventListener("input", () => {
  if (!failed) report("", isDirty() ? "Not saved yet" : "");
  showButton();
  countSoon();
});
box.addEventListener("focus", showButton);
box.addEventListener("blur", () => {
  showButton();
  if (document.hasFocus() && !failed) inTurn(() => failed || commit()); // not when another window comes to the front
});
$("#retry").addEventListener("click", () => inTurn(async () => {
  if (!failed) return;
  const { change, what, version, wasTyped } = failed;
  if (await save(wasTyped || isDirty() ? { ...change, caption: box.value } : change, what, version)) dialog.focus();
}));
$("#discard").addEventListener("click", () => inTurn(async () => {
  draw(shown.image, shown.variant, true);
  dialog.focus();
  report("", "");
  await Promise.all([refresh(), grid.refresh()]);
}));
