// Replace, exclude or redo over the whole filter. What is applied is the plan of the preview in sight.

import * as address from "./address.js";
import { inTurn, store } from "./changes.js";
import { $, count, fill, frame, h, later, number, say } from "./dom.js";
import * as grid from "./grid.js";
import { call, project, turns } from "./server.js";

const dialog = $("#bulk");
const form = dialog.querySelector("form");
const fields = form.elements;
const [nextTurn, nextOpening] = [turns(), turns()];
let kind, view, preview;

const basePrompt = () => project.status.captioners.find(({ name }) => name === fields.captioner.value)?.prompt ?? "";
const KINDS = {
  replace: {
    title: "Find and replace",
    ask: () => fields.old.value.trim() && ["preview_replace", { old: fields.old.value, new: fields.new.value, whole_words: fields.whole_words.checked, match_case: fields.match_case.checked }],
    verb: "Change", noun: "caption", done: "changed",
  },
  exclude: { title: "Exclude images", ask: () => ["preview_exclude", {}], verb: "Exclude", noun: "image", done: "excluded" },
  include: { title: "Include images again", ask: () => ["preview_exclude", { exclude: false }], verb: "Include", noun: "image", done: "included" },
  redo: {
    title: "Redo with another prompt",
    ask: () => fields.prompt.value !== basePrompt() && ["preview_redo", { prompt: fields.prompt.value, captioner: fields.captioner.value || null }],
    verb: "Redo", noun: "image", done: "a redo of",
  },
};

export async function open(name) {
  await grid.settled(); // the click itself may have ended the typing of a filter
  if (!grid.list.total || $("dialog[open]")) return;
  view = grid.list.view;
  kind = KINDS[name];
  const variant = view.variant ?? "main";
  $("#bulk-title").textContent = kind.title;
  const scope = address.narrows(view) ? "the images that meet the filter now" : "all images";
  $("#bulk-scope").textContent = {
    replace: `In the final captions${variant === "main" ? "" : ` in ${variant}`} of ${scope}. A variant's prefix and suffix stay as they are.`,
    redo: `For ${scope}. This adds a captioner to captions.toml and runs it. Undo does not take it back.`,
  }[name] ?? `For ${scope}, in all variants. No file is deleted.`;
  for (const part of form.querySelectorAll("[data-for]")) part.hidden = part.dataset.for !== name;
  if (name === "redo") {
    const own = project.status.captioners.filter((each) => each.variant === variant);
    fill(fields.captioner, own.map(({ name }) => h("option", { value: name, selected: name === view.captioner }, name)));
    fields.prompt.value = basePrompt();
  }
  dialog.showModal();
  (name === "replace" ? fields.old : name === "redo" ? fields.prompt : $("#cancel")).focus();
  showPreview();
}

function draw(found, message) {
  preview = found;
  $("#apply").disabled = !found?.images;
  $("#apply").textContent = found?.images ? `${kind.verb} ${count(found.images, kind.noun)}` : kind.verb;
  const part = found && found.images > found.examples.length && `These are the first ${found.examples.length}.`;
  fill($("#bulk-count"), found && h("b", {}, `${count(found.images, kind.noun)}. `), found ? [part, ...found.notes].filter(Boolean).join(" ") : message);
  fill($("#examples"), (found?.examples ?? []).map(([card, after]) =>
    h("div", {}, frame(card), h("div", {}, h("p.quiet.small.text", {}, card.key), h("p.text", {}, after ? difference(card.caption, after) : card.caption)))));
}

async function showPreview(error) {
  const mine = nextTurn();
  const [name, parameters] = kind.ask() || [];
  say($("#bulk-error"), error);
  draw(null, name ? "Counting…" : kind === KINDS.redo ? "Change the prompt to see a preview." : "");
  try {
    const found = name && (await call(name, { view, ...parameters }));
    if (found && mine()) draw(found);
  } catch ({ message }) {
    if (!mine()) return;
    draw(null);
    say($("#bulk-error"), message);
  }
}

// Word by word, through their longest common subsequence.
function difference(before, after) {
  const [a, b] = [before, after.slice(0, 2000)].map((text) => text.match(/[\p{L}\p{N}]+|[^]/gu) ?? []);
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] = a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const runs = [];
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    const tag = a[i] === b[j] ? "span" : j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1]) ? "del" : "ins";
    if (runs.at(-1)?.tag !== tag) runs.push({ tag, text: "" });
    runs.at(-1).text += tag === "ins" ? b[j] : a[i];
    if (tag !== "ins") i++;
    if (tag !== "del") j++;
  }
  const shortened = (text) => text.replace(/^([^]{50}\S*)\s[^]{30,}\s(\S*[^]{50})$/u, "$1 … $2");
  return runs.map(({ tag, text }) => h(tag, {}, tag === "span" ? shortened(text) : text));
}

const previewSoon = later(showPreview, 250);
form.addEventListener("input", ({ target }) => {
  if (target === fields.captioner) fields.prompt.value = basePrompt();
  nextTurn();
  preview = null; // it is of other values now
  $("#apply").disabled = true;
  previewSoon();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!preview?.images) return;
  const { plan, images } = preview;
  preview = null;
  $("#apply").disabled = true;
  $("#apply").textContent = `Saving ${number(images)}…`;
  const [what, isShown] = [`${kind.done} ${count(images, kind.noun)}`, nextOpening()];
  inTurn(async () => {
    try {
      await store("apply", { plan }, what);
    } catch (error) {
      if (isShown()) return showPreview(error.message);
      throw new Error(`Not saved. ${error.message}`);
    }
    if (isShown()) dialog.close();
    await grid.refresh();
  });
});
$("#cancel").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => {
  previewSoon.cancel();
  nextOpening();
});
