// Says whether a change was stored, and keeps this tab's changes for undoing.

import { count, number } from "./dom.js";
import { call, project } from "./server.js";

let queue = Promise.resolve();

// Each action works on what the ones before it have left.
export function inTurn(action) {
  queue = queue.then(action).catch((error) => report("failed", error.message));
  return queue;
}

export function report(state, text) {
  for (const element of document.querySelectorAll(".saved")) {
    element.dataset.state = state;
    element.textContent = text;
  }
}

const storageKey = () => `caption-assets/undo/${project.status.project}`;
let done = []; // {number, what, id}, the newest last

export function restore() {
  try {
    done = JSON.parse(sessionStorage.getItem(storageKey())) ?? [];
  } catch {} // a browser may refuse storage; they then last as long as the page
  showUndo();
}

function showUndo() {
  try {
    sessionStorage.setItem(storageKey(), JSON.stringify(done));
  } catch {}
  for (const button of document.querySelectorAll(".undo")) {
    button.disabled = !done.length;
    button.title = done.length ? `Undo: ${done.at(-1).what}` : "";
  }
}

// Calls `save` or `apply`. It says "Saved" only once the server has the change in the store.
export async function store(name, parameters, what) {
  report("saving", "Saving…");
  let change;
  try {
    change = await call(name, parameters);
  } catch (error) {
    report("failed", "Not saved");
    throw error;
  }
  if (change.number) {
    if (change.number === project.status.edits + 1) project.status.edits++; // it is no news
    done.push({ number: change.number, what, id: parameters.image_id });
    showUndo();
  }
  report("saved", change.number || change.captioner ? `Saved: ${what}` : "Nothing to change");
  return change;
}

// Returns what was undone, if anything was.
export async function undo() {
  const last = done.at(-1);
  if (!last) return report("", "Nothing to undo");
  report("saving", "Undoing…");
  try {
    const change = await call("undo", { number: last.number });
    const left = change.left ? `; ${number(change.left)} of ${count(change.left + change.images, "image")} had changed again, and stay` : "";
    report("saved", `Undone: ${last.what}${left}`);
    done.pop();
    return last;
  } catch (error) {
    if (["Conflict", "UsageError"].includes(error.type)) done.pop(); // it never will be
    throw error;
  } finally {
    showUndo();
  }
}
