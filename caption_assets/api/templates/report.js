const [kind, flag, search, shown, download, elsewhere, list] =
  ["kind", "flag", "search", "shown", "download", "elsewhere", "cards"].map((id) => document.getElementById(id));
const texts = (element, selector) => [...element.querySelectorAll(selector)].map((e) => e.textContent);
const prefix = `caption-assets/${list.dataset.project}/`;
const cards = [...list.children].map((element, index) => ({
  element,
  index,
  name: `${prefix}${element.dataset.id}/${element.dataset.hash}`,
  places: JSON.parse(element.dataset.places),
  flags: texts(element, ".flag"),
  words: texts(element, ".searched").join(" ").toLowerCase(),
  caption: element.querySelector("textarea"),
  exclude: element.querySelector("input"),
}));

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  const place = (card) => (kind.value ? card.places[kind.value] : (card.places.worst ?? 1e3 + card.index));
  const chosen = cards.filter(
    (card) =>
      place(card) !== undefined &&
      (!flag.value || card.flags.includes(flag.value)) &&
      words.every((word) => card.words.includes(word)),
  );
  list.replaceChildren(...chosen.sort((a, b) => place(a) - place(b)).map((card) => card.element));
  shown.textContent = `${chosen.length} of ${cards.length}`;
}

// By the name of their image: {id, key, hash, caption, exclude, downloaded}.
const drafts = new Map();

// A browser may refuse storage. Drafts then last as long as the page, which warns before it goes.
function withStorage(action) {
  try {
    action(localStorage);
  } catch {}
}

function keep(name, draft) {
  if (draft) drafts.set(name, draft);
  else drafts.delete(name);
  withStorage((storage) => (draft ? storage.setItem(name, JSON.stringify(draft)) : storage.removeItem(name)));
}

function restore() {
  withStorage((storage) => {
    drafts.clear();
    for (const [name, text] of Object.entries(storage)) if (name.startsWith(prefix)) drafts.set(name, JSON.parse(text));
  });
  for (const { name, caption, exclude } of cards) {
    caption.value = drafts.get(name)?.caption ?? "";
    exclude.checked = drafts.get(name)?.exclude ?? false;
  }
  count();
}

const names = new Set(cards.map((card) => card.name));
// Those of this page, and those of an earlier report that were never downloaded.
const corrections = () => [...drafts].filter(([name, draft]) => names.has(name) || !draft.downloaded);

function count() {
  const total = corrections().length;
  download.disabled = !total;
  download.textContent = `Download ${total} correction${total === 1 ? "" : "s"}`;
  const others = corrections().filter(([name]) => !names.has(name)).map(([, draft]) => draft.key);
  elsewhere.hidden = !others.length;
  elsewhere.textContent = `The download also has your drafts for images that are not on this page: ${others.join(", ")}`;
}

for (const { element, name, caption, exclude } of cards) {
  element.addEventListener("input", () => {
    const { id, key, hash } = element.dataset;
    const blank = !caption.value.trim() && !exclude.checked;
    keep(name, blank ? null : { id, key, hash, caption: caption.value, exclude: exclude.checked });
    count();
  });
}

// A quote keeps a spreadsheet from running the text. `edit` takes it off again.
const cell = (text) => `"${(/^'*\s*[=+\-@]/.test(text) ? `'${text}` : text).replaceAll('"', '""')}"`;

download.addEventListener("click", () => {
  const rows = corrections().map(([, d]) => [d.id, d.key, d.hash, d.caption.trim(), `${d.exclude}`].map(cell));
  const csv = ["\ufeffimage_id,key,content_hash,caption,exclude", ...rows, ""].join("\r\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
  link.download = "corrections.csv";
  link.click();
  for (const [name, draft] of corrections()) keep(name, { ...draft, downloaded: true });
  count();
});
addEventListener("beforeunload", (event) => {
  if (corrections().some(([, draft]) => !draft.downloaded)) event.preventDefault();
});
addEventListener("storage", restore); // another tab has changed one
addEventListener("pageshow", (event) => event.persisted && restore());
for (const control of [kind, flag, search]) control.addEventListener("input", filter);
filter();
restore();
// A downloaded draft whose image has left the report was imported. It must not come back later.
for (const [name, draft] of drafts) if (draft.downloaded && !names.has(name)) keep(name, null);
