// One block's timeline: a lane for each role, in a window that can be moved and zoomed. A bar is `[start, cycles, sort]`.

const TIMELINE = { barsAtFirst: 36, leastCycles: 50, tickPixels: 110, thinPixels: 3, letterPixels: 7, dragPixels: 4 };
const KINDS = ["load", "product", "math", "store", "wait"];

const swatch = (kind) => h(`i.swatch.kind-${kind}`);
const lineOf = (kernel, place) => kernel.places[place]?.line ?? "?";

/** The index of the first bar that ends after `cycle`. */
function firstBarAfter(bars, cycle) {
  let [low, high] = [0, bars.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (bars[middle][0] + bars[middle][1] > cycle) high = middle;
    else low = middle + 1;
  }
  return low;
}

function ticks(first, cycles, widthPixels) {
  const rough = Math.max((cycles * TIMELINE.tickPixels) / widthPixels, 1);
  const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  return sequence(Math.floor(cycles / step) + 1, Math.ceil(first / step)).map((index) => index * step).filter((each) => each < first + cycles - rough / 2);
}

function describeBar(kernel, lane, [start, cycles, number]) {
  const { kind, places, cause, reason } = kernel.time.sorts[number];
  const where = `${places.length > 1 ? "lines" : "line"} ${places.map((place) => lineOf(kernel, place)).join(", ")}`;
  const quoted = h("code", kernel.places[kind === "wait" ? cause : places[0]]?.text ?? "");
  return [
    h("div", swatch(kind), h("b", `${lane.role}: ${kind}${lane.engine ? " in flight" : ""}`), ` at ${where}, ${plural(cycles, "cycle")} from cycle ${count(start)}`),
    h("div.quiet", kind === "wait" ? [`for line ${lineOf(kernel, cause)}: `, reason ? prose(reason) : quoted] : quoted),
  ];
}

class TimelineChart {
  constructor(kernel) {
    const hint = "Point at a bar to read it. Drag or press ← and → to move, and turn the wheel with Ctrl to zoom.";
    Object.assign(this, { kernel, place: NO_PLACE, hint: h("span.quiet", hint) });
    this.choices = kernel.time.launches.flatMap((launch, index) => launch.blocks.map((block) => ({ launch, index, block })));
    const named = ({ launch, index, block }) => `${kernel.time.launches.length > 1 ? `launch ${index}: ${launch.name}, ` : ""}block ${block.block}`;
    this.select = h("select", { "aria-label": "Block", onchange: () => this.show(this.select.selectedIndex) }, this.choices.map((each) => h("option", named(each))));
    this.chart = h("div.chart");
    this.readout = h("div.readout", this.hint);
    this.element = h("div.timeline",
      h("div.controls", this.select, iconButton("+", "Zoom in", () => this.zoom(0.5)), iconButton("−", "Zoom out", () => this.zoom(2)),
        h("button.choice", { onclick: () => this.move(0, Infinity) }, "Whole block"), h("span.end"),
        KINDS.map((kind) => h("span.key.quiet", swatch(kind), kind))),
      this.chart, this.readout);
    this.listen();
    this.show(0);
    new ResizeObserver(() => this.widthPixels !== this.axis.clientWidth && this.draw()).observe(this.chart);
  }

  /** A long block opens on a few iterations from its middle. */
  show(index) {
    const { lanes, dropped } = this.choices[index].block;
    this.select.selectedIndex = index;
    this.lanes = lanes.map((lane) => ({
      ...lane, element: h(`div.lane${lane.engine && ".engine"}`, { "data-role": lane.role }),
      dropped: dropped.filter((each) => each.role === lane.role && !lane.engine),
    }));
    this.start = Math.min(...lanes.map(({ bars }) => bars[0][0]));
    this.end = Math.max(this.start + 1, ...lanes.map(({ bars }) => bars.at(-1)[0] + bars.at(-1)[1]), ...dropped.map((each) => each.end));
    [this.axis, this.whole] = [h("div.axis"), h("div.whole", h("i"))];
    const engine = (lane) => (this.kernel.time.measured ? "in flight" : lane.engine); // a clock sees a product's wait end, not the product
    const label = (lane, at) => (lane.engine && lanes[at - 1]?.role === lane.role ? h("span.engine", lanes[at - 1].engine === lane.engine ? "" : engine(lane)) : h("span", lane.role));
    this.chart.replaceChildren(h("span.quiet", "whole block"), this.whole, ...this.lanes.flatMap((lane, at) => [label(lane, at), lane.element]), h("span.quiet.engine", "cycles"), this.axis);
    const { bars } = lanes.reduce((a, b) => (b.bars.length > a.bars.length ? b : a));
    const middle = Math.floor(bars.length * 0.45);
    if (bars.length < 3 * TIMELINE.barsAtFirst) this.move(0, Infinity);
    else this.move(bars[middle][0], bars[middle + TIMELINE.barsAtFirst][0] - bars[middle][0]);
  }

  move(first, cycles = this.cycles) {
    this.cycles = Math.min(Math.max(cycles, TIMELINE.leastCycles), this.end - this.start);
    this.first = clamp(first, this.start, this.end - this.cycles);
    this.draw();
  }

  zoom(factor, fixed = 0.5) {
    const cycles = Math.max(this.cycles * factor, TIMELINE.leastCycles);
    this.move(this.first + (this.cycles - cycles) * fixed, cycles);
  }

  listen() {
    const across = (event) => (event.clientX - this.axis.getBoundingClientRect().left) / this.widthPixels;
    this.chart.onwheel = (event) => {
      if (event.ctrlKey || event.metaKey) this.zoom(Math.exp(clamp(event.deltaY, -60, 60) / 150), across(event));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.move(this.first + (event.deltaX / this.widthPixels) * this.cycles);
      else return;
      event.preventDefault();
    };
    this.chart.onpointerdown = (down) => {
      const [from, isWhole] = [this.first, this.whole.contains(down.target)];
      const follow = (event) => {
        if (!isWhole && Math.abs(event.clientX - down.clientX) < TIMELINE.dragPixels) return;
        this.chart.setPointerCapture(down.pointerId); // so that no bar takes the end of a drag for a click
        this.move(isWhole ? this.start + across(event) * (this.end - this.start) - this.cycles / 2 : from - (across(event) - across(down)) * this.cycles);
      };
      this.chart.onpointermove = (event) => event.buttons && follow(event);
      this.chart.onpointerup = () => (this.chart.onpointermove = null);
      follow(down);
    };
    this.chart.onpointerover = ({ target }) => target.describe && this.readout.replaceChildren(...target.describe());
  }

  /** A bar is drawn if it covers the middle of a pixel, so that a crowd of short ones shows in its true shares. */
  draw() {
    this.widthPixels = this.axis.clientWidth;
    if (!this.widthPixels) return;
    const x = (cycle) => Math.round(clamp(((cycle - this.first) / this.cycles) * this.widthPixels, 0, this.widthPixels));
    const bar = (kind, start, end, text) => {
      const width = x(end) - x(start);
      const style = `left:${x(start)}px;width:${width}px`;
      return h(`div.event.kind-${kind}${width < TIMELINE.thinPixels ? ".thin" : ""}`, { style }, width >= text.length * TIMELINE.letterPixels + 2 && text);
    };
    for (const lane of this.lanes) {
      const visible = lane.bars.slice(firstBarAfter(lane.bars, this.first), firstBarAfter(lane.bars, this.first + this.cycles) + 1);
      const drawn = visible.filter(([start, cycles]) => x(start + cycles) > x(start)).map((each) => {
        const sort = this.kernel.time.sorts[each[2]];
        const text = sort.kind === "wait" ? `for ${lineOf(this.kernel, sort.cause)}` : `${lineOf(this.kernel, sort.places[0])}${sort.places.length > 1 ? "+" : ""}`;
        const element = bar(sort.kind, each[0], each[0] + each[1], text);
        if (sort.places.length) element.dataset.place = sort.places[0];
        return Object.assign(element, { sort, describe: () => describeBar(this.kernel, lane, each) });
      });
      lane.element.replaceChildren(...drawn, ...lane.dropped.map(({ start, end, events }) => bar("dropped", start, end, `${plural(events, "event")} dropped`)));
    }
    this.axis.replaceChildren(...ticks(this.first, this.cycles, this.widthPixels).map((each) => h("span", { style: `left:${x(each)}px` }, count(each))));
    const part = (cycles) => `${(100 * cycles) / (this.end - this.start)}%`;
    Object.assign(this.whole.firstChild.style, { left: part(this.first - this.start), width: part(this.cycles) });
    this.choose(this.place);
  }

  /** Outline the chosen line's work, and underline the waits for it. */
  choose(place) {
    this.place = place;
    for (const each of this.chart.querySelectorAll(".event[data-place]")) {
      each.classList.toggle("chosen", each.sort.places.includes(place));
      each.classList.toggle("awaits", place !== NO_PLACE && each.sort.cause === place);
    }
  }

  /** Bring the line's nearest work into the window, if none is there. */
  reveal(place) {
    if (this.chart.querySelector(".event.chosen, .event.awaits")) return;
    const own = this.lanes.flatMap((lane) => lane.bars).filter((each) => this.kernel.time.sorts[each[2]].places.includes(place));
    const distance = ([start]) => Math.abs(start - this.first - this.cycles / 2);
    if (own.length) this.move(own.reduce((a, b) => (distance(b) < distance(a) ? b : a))[0] - this.cycles / 3);
  }
}
