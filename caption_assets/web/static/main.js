// Joins the parts: the address, the keys, and keeping up with the server.

import * as address from "./address.js";
import * as bulk from "./bulk.js";
import * as changes from "./changes.js";
import { $, count, number, say } from "./dom.js";
import * as editor from "./editor.js";
import * as filter from "./filter.js";
import * as grid from "./grid.js";
import * as keys from "./keys.js";
import { call, project } from "./server.js";

const POLL_MILLISECONDS = 2000;
const { inTurn } = changes;
const variant = () => address.read().variant ?? "main";
const isOpen = () => editor.dialog.open;
const isEditing = () => document.activeElement === editor.box;
let loaded = null; // the filter that the grid was last asked for, as JSON

// Makes the page show what the address says.
async function follow({ reload = false } = {}) {
  const [view, { at, image }] = [address.filter(), address.read()];
  filter.show(view);
  if (!image) editor.close();
  if (reload || JSON.stringify(view) !== loaded) {
    loaded = JSON.stringify(view);
    await grid.load(view, image ?? at);
  } else if (grid.item(image ?? at)) grid.select(image ?? at);
  if (!image || image !== address.read().image) return;
  try {
    await editor.open(image, variant());
  } catch (error) {
    address.write({ image: editor.current()?.image_id });
    throw error;
  }
}

async function show(id) {
  if (!id || !(await editor.commit())) return;
  const push = !isOpen();
  if (grid.item(id)) grid.select(id);
  await editor.open(id, variant());
  address.write({ image: id }, { push });
}

async function step(forwards) {
  const [editing, from] = [isEditing(), editor.current().image_id];
  editor.box.readOnly = true; // or a paste meant for the next caption would go into this one
  try {
    if (!(await editor.commit())) return;
    await show(await grid.neighbour(from, forwards));
    if (editing && editor.current().picture) editor.edit();
    else editor.dialog.focus();
  } finally {
    editor.box.readOnly = false;
    if (editing && (!isEditing() || editor.current().image_id === from)) keys.dropWaiting();
  }
}

async function leave() {
  if (!isOpen() || !(await editor.commit())) return;
  address.write({ image: null }, { push: true });
  editor.close();
  grid.item(grid.list.selected)?.element.focus();
}

async function toggleExcluded() {
  if (isOpen()) return editor.toggleExcluded();
  const card = grid.item(grid.list.selected)?.card;
  if (!card) return;
  const exclude = card.state !== "excluded";
  const change = { image_id: card.image_id, variant: variant(), based_on: card.version, exclude };
  try {
    grid.update((await changes.store("save", change, `${exclude ? "excluded" : "included"} ${card.key}`)).cards[0]);
  } catch (error) {
    grid.refresh();
    throw new Error(`Not saved. ${error.message}`);
  }
}

async function undo() {
  if (!(await editor.commit())) return;
  const undone = await changes.undo();
  if (!undone) return;
  if (undone.id && isOpen()) await show(undone.id);
  else if (grid.item(undone.id)) grid.select(undone.id);
  await Promise.all([grid.refresh(), editor.refresh()]);
}

async function findSimilar() {
  const like = isOpen() ? editor.current().image_id : grid.list.selected;
  if (!like || !project.status.has_embeddings || !(await editor.commit())) return;
  const cleared = Object.fromEntries(address.FILTER.map((name) => [name, null]));
  address.write({ ...cleared, variant: address.read().variant, like, at: null, image: null }, { push: true });
  await follow();
}

function edit() {
  editor.edit();
  if (!isEditing()) keys.dropWaiting();
}

const move = (forwards) => () => (isOpen() ? step(forwards) : grid.move(forwards));
const moveByRow = (forwards) => () => (isOpen() ? $("#words").scrollBy(0, forwards ? 80 : -80) : grid.move(forwards, true));
const enter = () => (isOpen() ? edit() : show(grid.list.selected ?? grid.firstVisible()));
const COMMANDS = {
  ...{ ArrowRight: move(true), j: move(true), ArrowLeft: move(false), k: move(false) },
  ...{ ArrowDown: moveByRow(true), ArrowUp: moveByRow(false) },
  ...{ Enter: enter, e: enter, Escape: leave, x: toggleExcluded, u: undo, "Ctrl+z": undo, s: findSimilar, r: editor.revert },
  ...{ "/": search, "?": () => $("#keys").showModal() },
  ...Object.fromEntries([..."123456789"].map((key) => [key, () => editor.pick(key - 1)])),
};
const IN_EDITOR = { Enter: () => step(true), Escape: () => editor.dialog.focus() };

async function search() {
  await leave();
  if (isOpen()) keys.dropWaiting();
  else $("[name=words]").select();
}

function showStatus(status, error) {
  say($("#problem"), error?.message ?? (status.tables && status.problem));
  if (!status) return;
  const { ok, excluded, filter: filtered, rejected, pending } = status.counts;
  const parts = Object.entries({ excluded, "filtered out": filtered, rejected, pending }).filter(([, images]) => images);
  const all = parts.reduce((sum, [, images]) => sum + images, ok);
  $("#counts").textContent = status.tables ? [count(all, "image"), ...parts.map(([name, images]) => `${number(images)} ${name}`)].join(" · ") : "";
  $("#title").textContent = status.title || "Review";
  document.title = `Review of ${status.title}`;
  const { captioner, state, message } = status.redo ?? {};
  const redo = { running: `${captioner} is running. ${message}`, done: `${captioner} is done`, failed: `${captioner} has failed: ${message}` }[state];
  say($("#activity"), status.running && state !== "running" ? "A run is at work" : redo);
  $("#activity").classList.toggle("failed", state === "failed" && !status.running);
}

let offline = false;
async function poll() {
  try {
    const status = await call("status");
    const old = project.status;
    if (old && old.project !== status.project) return location.reload(); // another one has this port now
    project.status = status;
    showStatus(status);
    if (old?.tables !== status.tables) filter.showChoices();
    if (!old) {
      changes.restore();
      keys.listen(COMMANDS, IN_EDITOR, editor.box);
      await keys.act(follow);
    } else if (old.tables !== status.tables || (offline && !grid.list.view)) {
      // A list that someone is working through keeps its order until they ask.
      const idle = !$("dialog[open]") && !grid.list.selected && scrollY === 0 && !address.read().at;
      if (idle || (!grid.list.total && !isOpen())) await grid.load(address.filter());
      else {
        $("#newer").hidden = false;
        await Promise.all([grid.refresh(), inTurn(editor.refresh)]);
      }
    } else if (offline || status.edits > old.edits) await Promise.all([grid.resume(), inTurn(editor.refresh)]);
    offline = false;
  } catch (error) {
    offline = true;
    showStatus(null, error);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

addEventListener("popstate", () => inTurn(async () => {
  if (await editor.commit()) return follow();
  address.write({ image: editor.current().image_id }, { push: true }); // it stays until it is saved or discarded
}));
addEventListener("beforeunload", (event) => (editor.isUnsaved() || $(".saved[data-state=saving]")) && event.preventDefault());
editor.dialog.addEventListener("cancel", (event) => {
  event.preventDefault();
  inTurn(leave);
});
for (const area of [$("#grid"), $("#copies")]) {
  area.addEventListener("click", ({ target }) => {
    const id = target.closest("[data-id]")?.dataset.id;
    if (id && getSelection().isCollapsed) keys.act(() => show(id));
  });
}
const BUTTONS = {
  "#close": leave, "#previous": () => step(false), "#next": () => step(true), "#exclude": toggleExcluded,
  "#revert": editor.revert, "#similar": findSimilar, ".undo": undo, "#newer": () => follow({ reload: true }),
  "#save": () => (editor.isDirty() || isEditing() ? step(true) : edit()),
};
for (const [selector, action] of Object.entries(BUTTONS)) {
  for (const button of document.querySelectorAll(selector)) button.addEventListener("click", () => keys.act(action));
}
// A click leaves the focus where it is, so that Enter goes on meaning what the page says.
for (const area of [editor.dialog, $("#top .undo")]) {
  area.addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
}
for (const button of document.querySelectorAll("[data-bulk]")) button.addEventListener("click", () => bulk.open(button.dataset.bulk));
for (const dialog of [$("#bulk"), $("#keys")]) dialog.addEventListener("close", () => document.activeElement.closest("#top button")?.blur());
$("#show-keys").addEventListener("click", () => $("#keys").showModal());
history.scrollRestoration = "manual";
filter.listen(follow);
poll();
