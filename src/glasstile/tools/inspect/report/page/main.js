// The header, the tabs, and the one chosen line that all parts of the page share.

const sumOverLaunches = (kernel, field) => kernel.launches.reduce((total, launch) => total + launch[field].length, 0);

// A view has `element` and `choose(place, clicked)`, and may have `step(direction)` and `showLaunch(index)`.
// Each is built when first shown.
const VIEWS = {
  code: { title: "Code", build: codeView },
  time: { title: "Time", build: timeView },
  passes: { title: "Passes", build: passesView, tally: (kernel) => kernel.stages.length - 1 },
  layouts: { title: "Layouts", build: layoutsView, tally: (kernel) => sumOverLaunches(kernel, "tiles") },
  memory: { title: "Shared memory", build: memoryView },
  barriers: { title: "Barriers", build: barriersView, tally: (kernel) => sumOverLaunches(kernel, "barriers") },
  remarks: { title: "Resources, remarks", build: remarksView, tally: (kernel) => kernel.remarks.length },
  traffic: { title: "Traffic", build: trafficView },
};

const byId = (id) => document.getElementById(id);
const state = { kernel: null, python: null, views: {}, view: "code", place: NO_PLACE };

/** The address keeps the view and the line, so that a link can point at them. A notebook's frame has no address. */
function remember() {
  if (location.protocol === "about:") return;
  const wanted = { variant: FACTS.variants.length > 1 && String(byId("variant").selectedIndex), view: state.view, line: state.kernel.places[state.place]?.label };
  history.replaceState(null, "", `#${new URLSearchParams(Object.entries(wanted).filter(([, value]) => value))}`);
}

function choose(place, clicked) {
  state.place = place;
  state.python.choose(place, clicked);
  state.views[state.view].choose(place, clicked);
  remember();
}

function showView(name) {
  state.view = name;
  if (!state.views[name]) {
    const view = (state.views[name] = VIEWS[name].build(state.kernel, byId("views").clientWidth));
    byId("views").append(h("div.view", { "data-view": name, role: "tabpanel" }, [view.element]));
  }
  for (const each of byId("views").children) each.hidden = each.dataset.view !== name;
  for (const each of byId("tabs").children) each.setAttribute("aria-selected", each.dataset.tab === name);
  choose(state.place);
}

function figures({ threads, resources, budgets }) {
  const figure = (value, noun, selector = "span") => h(selector, h("b", value), ` ${noun}`);
  if (!resources) return [figure(count(threads), "threads")];
  return [
    figure(count(threads), "threads"),
    budgets.length ? figure(count(budgets[0]), `registers (${resources.registers} at launch)`) : figure(count(resources.registers), "registers"),
    figure(size(resources.spill_bytes), "spilled", resources.spill_bytes ? "span.warn" : "span"),
    figure(size(resources.shared_bytes), "shared"),
    figure(count(resources.blocks_per_sm), "per multiprocessor"),
  ];
}

function showLaunch(index) {
  const launch = state.kernel.launches[index];
  if (!launch) return;
  byId("launch").selectedIndex = index;
  byId("figures").replaceChildren(...figures(launch));
  choose(launch.place);
  state.views[state.view].showLaunch?.(index);
}

function showStop(kernel) {
  const { stopped } = kernel;
  byId("stopped").hidden = !stopped;
  byId("stopped").replaceChildren(
    ...(stopped ? [h("span", h("b.bad", "The simulation stopped early: "), prose(stopped.message)), ...stopped.places.map((place) => link(kernel, place))] : []));
}

function showVariant(index, line) {
  const kernel = FACTS.variants[index];
  const place = kernel.places.findIndex((each) => each.label === line);
  Object.assign(state, { kernel, python: pythonPanes(kernel), views: {}, place });
  byId("variant").selectedIndex = index;
  byId("name").textContent = kernel.name;
  byId("launch").replaceChildren(...kernel.launches.map((each, number) => h("option", `launch ${number}: ${each.name}`)));
  byId("launch").hidden = kernel.launches.length < 2;
  byId("figures").replaceChildren(...kernel.launches.slice(0, 1).flatMap(figures));
  showStop(kernel);
  byId("tabs").replaceChildren(...Object.entries(VIEWS).map(([name, { title, tally }]) =>
    h("button", { role: "tab", "data-tab": name, onclick: () => showView(name) }, title, tally && h("small", count(tally(kernel))))));
  byId("views").replaceChildren();
  showView(state.view);
}

function onKey(event) {
  if (event.target.matches("select, input") || (hasModifier(event) && !event.getModifierState("AltGraph"))) return;
  const { order } = state.python;
  const down = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  const right = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const onwards = { "[": -1, "]": 1 }[event.key];
  if (event.key === "Escape") choose(NO_PLACE);
  else if (onwards) showLaunch(clamp(byId("launch").selectedIndex + onwards, 0, state.kernel.launches.length - 1));
  else if (down && order.length) choose(order[clamp(order.indexOf(state.place) + down, 0, order.length - 1)]);
  else if (right && state.views[state.view].step) state.views[state.view].step(right);
  else return;
  event.preventDefault();
}

function followAddress() {
  const [{ variants }, wanted] = [FACTS, new URLSearchParams(location.hash.slice(1))];
  const simulated = Math.max(variants.findIndex((each) => each.time?.title), variants.findIndex((each) => each.trafficBasis), 0);
  state.view = Object.hasOwn(VIEWS, wanted.get("view")) ? wanted.get("view") : "code";
  showVariant(variants[wanted.get("variant")] ? +wanted.get("variant") : simulated, wanted.get("line"));
}

function start() {
  const { dataset } = document.documentElement;
  dataset.theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  byId("theme").onclick = () => (dataset.theme = dataset.theme === "dark" ? "light" : "dark");

  const { target, chip, variants, version } = FACTS;
  byId("target").textContent = target.includes(":") ? target : `${target}, shown for ${chip.name}`;
  byId("target").title = `glasstile ${version}`;
  byId("variant").append(...variants.map((each, index) => h("option", `variant ${index}: ${each.limits || "the rest"}`)));
  byId("variant").hidden = variants.length < 2;
  byId("variant").onchange = (event) => showVariant(event.target.selectedIndex, state.kernel.places[state.place]?.label);
  byId("launch").onchange = (event) => showLaunch(event.target.selectedIndex);

  document.onkeydown = onKey;
  document.onclick = ({ target: clicked }) => {
    const marked = clicked.closest("[data-place]");
    const isCopying = marked?.matches(".row") && !getSelection().isCollapsed;
    if (marked && !isCopying) choose(+marked.dataset.place, marked);
  };

  window.onhashchange = followAddress;
  followAddress();
}

start();
