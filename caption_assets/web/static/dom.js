// Builds elements. Text only ever becomes text nodes: the page's policy refuses HTML from strings.

export const $ = (selector) => document.querySelector(selector);
export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

// As in h("p.quiet.small", { title: "Why" }, "Some text"). Children that are null or false are left out.
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes.filter(Boolean));
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child || child === 0));
  return element;
}

// Shows an element with this text, or hides it if there is none.
export function say(element, text) {
  element.textContent = text || "";
  element.hidden = !text;
}

export function later(action, milliseconds) {
  let timer;
  const start = () => {
    clearTimeout(timer);
    timer = setTimeout(action, milliseconds);
  };
  return Object.assign(start, { cancel: () => clearTimeout(timer) });
}

export const pictureUrl = (card, small) => `/picture/${card.image_id}?v=${card.picture}${small ? "&small" : ""}`;

export function frame(card, small = true) {
  const box = h("div.frame", {});
  if (!card.picture) return fill(box, card.state === "rejected" ? "Cannot be read" : "Not resized yet");
  const onerror = () => fill(box, "No picture");
  return fill(box, h("img", { loading: small ? "lazy" : "eager", src: pictureUrl(card, small), alt: "", onerror }));
}

export const flags = (names) => names.map((name) => h("span.flag", {}, name));
export const score = (value, title = "SigLIP score") => value !== null && h("span.score", { title }, value.toFixed(3));
