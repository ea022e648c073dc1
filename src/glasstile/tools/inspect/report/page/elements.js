// Small builders. The user's text only ever becomes text nodes, never markup.

const FACTS = JSON.parse(document.getElementById("facts").textContent);
const NO_PLACE = -1;

/** `h("div.a.b", {title: "x", onclick: f}, child, ...)`. The attributes are optional, and false children are dropped. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name !== "data-place" || value !== NO_PLACE) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child !== false && child != null) element.append(child);
  return element;
}

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
const size = (bytes) => (bytes < 1024 ? `${bytes} B` : `${+(bytes / 1024).toFixed(1)} KiB`);
const clamp = (number, low, high) => Math.max(low, Math.min(number, high));
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const sequence = (length, first = 0) => Array.from({ length }, (_, index) => first + index);
const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;
const box = (left, top, width, height) => `left:${left}px;top:${top}px;width:${width}px;height:${height}px`;

/** A message in which `names` stand between backticks. */
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

const iconButton = (symbol, title, onclick) => h("button.icon", { title, "aria-label": title, onclick }, symbol);

function pressOnly(buttons, pressed) {
  for (const button of buttons) button.setAttribute("aria-pressed", button === pressed);
}

/** A button that stays down until it is clicked again. */
function toggle(selector, text, title, onchange) {
  const button = h(`button.${selector}`, { title, "aria-pressed": false }, text);
  button.onclick = () => {
    const pressed = button.getAttribute("aria-pressed") !== "true";
    button.setAttribute("aria-pressed", pressed);
    onchange(pressed);
  };
  return button;
}

/** Quotes a Python line. A click on anything with `data-place` chooses that line. */
function link(kernel, place) {
  const found = kernel.places[place];
  if (!found) return false;
  const label = kernel.python.length > 1 ? found.label : String(found.line);
  return h("button.link", { "data-place": place, title: found.text }, h("b", label), found.text);
}

function markChosen(root, place) {
  for (const each of root.querySelectorAll("[data-place]")) each.classList.toggle("chosen", +each.dataset.place === place);
}

/** A view that is one scrolling page. It scrolls to the chosen line, unless that was clicked in it. */
function sheet(...children) {
  const element = h("section.pane.grow", h("div.sheet", ...children));
  return {
    element,
    choose(place, clicked) {
      markChosen(element, place);
      if (element.contains(clicked ?? null)) return;
      const [marked, frame] = [[...element.querySelectorAll(".chosen")], element.getBoundingClientRect()];
      const isInView = (each) => each.getBoundingClientRect().top >= frame.top && each.getBoundingClientRect().bottom <= frame.bottom;
      if (!marked.some(isInView)) (marked.find((each) => each.matches("tr")) ?? marked[0])?.scrollIntoView({ block: "center" });
    },
    showLaunch: (index) => element.querySelector(`[data-launch="${index}"]`)?.scrollIntoView({ block: "start" }),
  };
}

const launchHeading = (kernel, launch, index) => kernel.launches.length > 1 && h("h3", { "data-launch": index }, `Launch ${index}: ${launch.name}`);
