// The IR, the source and the assembly, side by side.

function irRows(kernel, stage) {
  return stage.rows.map((number, index) => ({ label: index + 1, text: kernel.lines[number][0], place: kernel.lines[number][1] }));
}

function deviceRows({ stage, rows }) {
  const address = (number) => (number < 0 ? "" : number.toString(16).padStart(4, "0"));
  return rows.map(([number, text, place]) => ({ label: stage === "sass" ? address(number) : number, text, place }));
}

/** The IR has the launches in order, and device code names each by its entry point. */
function scrollToLaunch(listing, kernel, index) {
  const entry = kernel.launches[index].resources?.name;
  const isStart = listing.language === "ir"
    ? (text) => /^\s*kernel /.test(text)
    : (text) => [...text.matchAll(/([\w$]+)[(:]/g)].some(([, name]) => name === entry);
  const starts = listing.rows.flatMap((row, at) => (isStart(row.text) ? [at] : []));
  const row = starts[listing.language === "ir" ? index : 0];
  if (row !== undefined) listing.scrollTo(row);
}

class CodePane {
  constructor(language, title, rows, { control = false, problem } = {}) {
    this.listing = new Listing(language);
    this.place = NO_PLACE;
    this.tally = h("span.quiet.end.tally");
    this.steps = [iconButton("↑", "Earlier rows of this line", () => this.listing.step(-1)),
      iconButton("↓", "Later rows of this line", () => this.listing.step(1))];
    const only = toggle("icon.only", "≡", "Only the rows of the chosen line", (pressed) => {
      this.isFiltered = pressed;
      this.show(this.rows);
    });
    const alone = toggle("icon", "⤢", "Fill the view", (pressed) => this.element.classList.toggle("alone", pressed));
    this.element = h("section.pane", { "data-stage": language },
      h("div.bar", h("h2", title), control, this.tally, this.steps, only, alone),
      problem ? h("div.problem", problem) : this.listing.element);
    this.show(rows);
  }

  show(rows) {
    this.rows = rows;
    if (!this.isFiltered) this.listing.show(rows);
    this.choose(this.place);
  }

  choose(place, clicked) {
    this.place = place;
    const isKept = this.listing.element.contains(clicked ?? null) && place === this.listing.place;
    if (this.isFiltered && !isKept) this.listing.show(this.rows.filter((row) => place === NO_PLACE || row.place === place));
    this.listing.choose(place, clicked);
    const [lit, all] = [this.listing.lit.length, this.rows.length];
    this.tally.textContent = place === NO_PLACE ? plural(all, "row") : `${count(lit)} of ${count(all)}`;
    for (const button of this.steps) button.disabled = !lit;
  }
}

function codeView(kernel) {
  const stages = kernel.stages.filter((stage) => stage.rows);
  const menu = h("select", { "aria-label": "The IR after this pass" }, stages.map((stage) => h("option", stage.name)));
  menu.selectedIndex = stages.length - 1;
  menu.onchange = () => panes[0].show(irRows(kernel, stages[menu.selectedIndex]));
  const panes = [
    new CodePane("ir", "IR", irRows(kernel, stages.at(-1)), { control: menu }),
    ...kernel.listings.map((each) => new CodePane(each.stage, each.title, deviceRows(each), { problem: each.problem })),
  ];
  return {
    element: h("div.quarters", panes.map((pane) => pane.element)),
    choose: (place, clicked) => panes.forEach((pane) => pane.choose(place, clicked)),
    showLaunch: (index) => panes.forEach((pane) => scrollToLaunch(pane.listing, kernel, index)),
  };
}
