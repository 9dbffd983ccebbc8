// The address holds the view: the filter, the selected card (`at`) and the open image (`image`).

export const FILTER = ["variant", "captioner", "show", "flag", "label", "source", "words", "where", "meaning", "like", "nearest", "sort"];

export const read = () => Object.fromEntries([...new URLSearchParams(location.search)].filter(([, value]) => value));

export function filter() {
  return Object.fromEntries(Object.entries(read()).filter(([name]) => FILTER.includes(name)));
}

export const narrows = (view) => Object.keys(view).some((name) => !["variant", "sort", "nearest"].includes(name));

export function write(changes, { push = false } = {}) {
  const query = String(new URLSearchParams(Object.entries({ ...read(), ...changes }).filter(([, value]) => value)));
  if (query !== location.search.slice(1)) history[push ? "pushState" : "replaceState"](null, "", query ? `?${query}` : "/");
}
