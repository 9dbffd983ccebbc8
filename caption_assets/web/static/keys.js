// Keys may come faster than replies. Each then waits its turn, and means what it would have meant had they come at once:
// after `e` or Enter, letters are text for the editor, and never commands.

import { inTurn } from "./changes.js";
import { $ } from "./dom.js";

let waiting = 0; // keys and clicks whose turn has not ended
let round = 0;

// For when the editor that they were meant for has not come.
export const dropWaiting = () => round++;

export function act(action) {
  const mine = round;
  waiting++;
  return inTurn(async () => {
    try {
      if (mine === round) await action();
    } finally {
      waiting--;
    }
  });
}

const isCharacter = (name) => [...name].length === 1;
const EDITING = { Backspace: ["delete"], "Shift+Enter": ["insertLineBreak"], "Ctrl+a": ["selectAll"] };

function nameOf({ key, altKey, ctrlKey, metaKey, shiftKey }) {
  if (altKey) return isCharacter(key) ? key : `Alt+${key}`; // many layouts type letters with it
  if (ctrlKey || metaKey) return `Ctrl+${shiftKey ? "Shift+" : ""}${key}`;
  return shiftKey && key === "Enter" ? "Shift+Enter" : key;
}

// `commands` and `inEditor` have an action for each key's name.
export function listen(commands, inEditor, editor) {
  const isBlocked = () => $("#bulk").open || $("#keys").open;
  const actions = () => (document.activeElement === editor ? inEditor : document.activeElement.matches("input, select") ? {} : commands);
  const actionOf = (name) => Object.hasOwn(actions(), name) && actions()[name];

  function run(name, isCommand) {
    if (isBlocked()) return;
    if (isCommand && actionOf(name)) return actionOf(name)();
    if (!document.activeElement.matches("input, textarea")) return;
    if (isCharacter(name)) document.execCommand("insertText", false, name); // which the box's own undo knows of
    else if (Object.hasOwn(EDITING, name)) document.execCommand(...EDITING[name]);
  }

  addEventListener("keydown", (event) => {
    const { target, altKey, repeat } = event;
    if (!event.key || event.isComposing || isBlocked() || target.matches("input, select")) return;
    const name = nameOf(event);
    if (name === "Enter" && target.matches("button, summary")) return;
    const known = isCharacter(name) || [commands, EDITING].some((each) => Object.hasOwn(each, name));
    if (!(waiting ? known : !altKey && actionOf(name))) return;
    event.preventDefault();
    if (repeat && (waiting || !/^(Arrow|j$|k$)/.test(name))) return;
    act(() => run(name, !altKey));
  });
}
