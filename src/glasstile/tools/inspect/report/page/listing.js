// A scrolling list of code rows, of which those of the chosen Python line are lit.

const ROW_PIXELS = 18;
const CHUNK_ROWS = 32; // a chunk is plain text, which the browser's search finds, until it comes into view

function grammar({ comment, keyword, call = /\b[A-Za-z_][\w.]*(?=\()/, register = /$^/ }) {
  const string = /"(?:\\.|[^"\\])*"|(?<!\w)'(?:\\.|[^'\\])*'/;
  const number = /(?<![\w'])(?:0[xfd][\da-fA-F]+|\d+\.?\d*(?:e[-+]?\d+)?)\w*/;
  const kinds = Object.entries({ comment, string, keyword, call, register, number });
  return new RegExp(kinds.map(([kind, pattern]) => `(?<${kind}>${pattern.source})`).join("|"), "g");
}

const words = (text) => new RegExp(`\\b(?:${text.replaceAll(" ", "|")})\\b`);
const PYTHON_WORDS = "def for in if elif else while with as return and or not is break continue assert lambda True False None";
const GRAMMARS = {
  python: grammar({ comment: /#.*/, keyword: words(PYTHON_WORDS) }),
  ir: grammar({ comment: /$^/, keyword: words(`${PYTHON_WORDS} kernel role global shared fragment local`) }),
  source: grammar({
    comment: /\/\/.*/,
    keyword: words("if else for while return break continue const asm volatile extern void int unsigned long short char float double bool struct template typename __\\w+__"),
  }),
  ptx: grammar({ comment: /\/\/.*/, keyword: /(?<!\S)(?:\.\w+|@!?%?\w+)/, call: /(?<=(?:^|[;{:] )\s*(?:@\S+ )?)[a-z][\w.:]*/, register: /%[\w.]+/ }),
  sass: grammar({ comment: /\.L_\w+/, keyword: /@!?\w+/, call: /(?<=^\s*(?:@\S+ )?)[A-Z][\w.]*/, register: /\bU?[RP](?:\d+|Z|T)\b/ }),
  amdgcn: grammar({ comment: /;.*/, keyword: /(?<!\S)\.\w+/, call: /(?<=^\s+)[a-z]\w*/, register: /\b[vsa](?:\d+|\[\d+:\d+\])/ }),
};

function coloured(text, language) {
  const parts = [];
  let reached = 0;
  for (const found of text.matchAll(GRAMMARS[language])) {
    const kind = Object.keys(found.groups).find((each) => found.groups[each] !== undefined);
    parts.push(text.slice(reached, found.index), h(`span.${kind}`, found[0]));
    reached = found.index + found[0].length;
  }
  return [...parts, text.slice(reached)];
}

/** How much an instruction says about its line: products and accesses much, and moves little. */
const salience = (text) =>
  /mma(?!\.[fcw])|mfma|tma[.ls]|cp\.async|\b(?:ld|st)[.gsm]|\b(?:ds|global)_|MUFU|shfl|atom/i.test(text) ? 8 : /\b(?:U|[sv]_)?mov/i.test(text) ? 0.2 : 1;

/** A row is `{label, text, place}`, and may have a `kind`, a `margin` element, and a `changed` stretch of its text. */
class Listing {
  constructor(language) {
    this.language = language;
    this.place = NO_PLACE;
    this.scroller = h("div.scroller", { tabindex: 0, onkeydown: (event) => this.onKey(event) });
    this.scroller.addEventListener("click", ({ target }) => this.moveCursor(this.elements.indexOf(target.closest(".row"))));
    this.overview = h("canvas.overview", { width: 1, height: 240, onclick: (event) => this.jump(event) });
    this.element = h("div.listing", this.scroller, this.overview);
    this.watcher = new IntersectionObserver((entries) => this.fill(entries), { root: this.scroller, rootMargin: "200px" });
    this.show([]);
  }

  show(rows) {
    this.watcher.disconnect();
    this.rows = rows;
    this.lit = [];
    this.cursor = -1; // the row that the keys last picked, or that was last clicked
    this.elements = [];
    const chunks = sequence(Math.ceil(rows.length / CHUNK_ROWS)).map((index) => {
      const texts = rows.slice(index * CHUNK_ROWS, (index + 1) * CHUNK_ROWS).map((row) => row.text);
      const chunk = h("div.chunk", { "data-first": index * CHUNK_ROWS, style: `height:${texts.length * ROW_PIXELS}px` }, texts.join("\n"));
      this.watcher.observe(chunk);
      return chunk;
    });
    const label = largest(rows.map((row) => String(row.label).length)) + 2.5;
    const width = label + largest(rows.map((row) => row.text.length + (row.margin ? 7 : 0))) + 2;
    this.scroller.replaceChildren(h("div.rows", { style: `--label:${label}ch;width:${width}ch` }, chunks));
    this.scroller.scrollTo(0, 0);
  }

  fill(entries) {
    for (const { target } of entries.filter((entry) => entry.isIntersecting && entry.target.isConnected)) {
      const first = +target.dataset.first;
      this.watcher.unobserve(target);
      target.replaceChildren(...this.rows.slice(first, first + CHUNK_ROWS).map((row, index) => (this.elements[first + index] = this.rowElement(row))));
      this.moveCursor(this.cursor);
    }
  }

  rowElement({ label, text, place, kind, changed, margin }) {
    const part = (...ends) => (kind === "gap" ? text : coloured(text.slice(...ends), this.language));
    const classes = ["div.row", kind, place === this.place && place !== NO_PLACE && "chosen"].filter(Boolean);
    const parts = changed ? [part(0, changed[0]), h("mark", part(...changed)), part(changed[1])] : part(0);
    return h(classes.join("."), { "data-label": label, "data-place": place, title: text.length > 60 ? text.trim() : "" }, margin, parts);
  }

  moveCursor(index) {
    this.elements[this.cursor]?.classList.remove("cursor");
    this.elements[(this.cursor = index)]?.classList.add("cursor");
  }

  /** ↑ and ↓ pick the next row that has a line, and Enter the row at the cursor. The Python pane moves by statements. */
  onKey(event) {
    const direction = { ArrowUp: -1, ArrowDown: 1, Enter: 0 }[event.key];
    if (direction === undefined || this.language === "python" || hasModifier(event)) return;
    event.preventDefault();
    event.stopPropagation();
    const top = Math.ceil(this.scroller.scrollTop / ROW_PIXELS);
    const isShown = (index) => index >= top && index < top + this.screenRows;
    let index = isShown(this.cursor) ? this.cursor + direction : this.lit.find(isShown) ?? top;
    while (this.rows[index]?.place === NO_PLACE) index += direction || 1;
    if (!this.rows[index]) return;
    if (!isShown(index)) this.scroller.scrollTop = (index < top ? index : index + 1 - this.screenRows) * ROW_PIXELS;
    this.moveCursor(index);
    choose(this.rows[index].place, this.scroller);
  }

  scrollTo(row) {
    this.scroller.scrollTop = row * ROW_PIXELS;
  }

  /** Lights the rows of `place`. Unless they were clicked here, it scrolls to them. */
  choose(place, clicked) {
    for (const index of this.lit) this.elements[index]?.classList.remove("chosen");
    this.place = place;
    this.lit = place === NO_PLACE ? [] : this.rows.flatMap((row, index) => (row.place === place ? [index] : []));
    for (const index of this.lit) this.elements[index]?.classList.add("chosen");
    this.drawOverview();
    if (this.element.contains(clicked ?? null)) return;
    this.moveCursor(-1);
    if (this.lit.length) this.reveal();
  }

  get screenRows() {
    return Math.max(Math.floor(this.scroller.clientHeight / ROW_PIXELS), 1);
  }

  /** Scrolls to the screenful that says most about the line, since an assembler scatters a line's instructions. */
  reveal() {
    const { lit, screenRows } = this;
    const top = this.scroller.scrollTop / ROW_PIXELS;
    if (lit[0] >= top && lit.at(-1) < top + screenRows) return;
    let best = { weight: 0 };
    for (let first = 0, end = 0, weight = 0; first < lit.length; weight -= salience(this.rows[lit[first++]].text)) {
      while (end < lit.length && lit[end] - lit[first] <= Math.max(screenRows - 3, 0)) weight += salience(this.rows[lit[end++]].text);
      if (weight > best.weight + 0.01) best = { weight, middle: (lit[first] + lit[end - 1]) / 2 };
    }
    this.centre(best.middle);
  }

  centre(row) {
    this.scroller.scrollTop = Math.round(row - (this.screenRows - 1) / 2) * ROW_PIXELS;
  }

  /** Goes to the nearest lit row beyond the screen, forwards for 1 and backwards for -1, and round at the end. */
  step(direction) {
    const top = Math.round(this.scroller.scrollTop / ROW_PIXELS);
    const next = direction > 0
      ? this.lit.find((index) => index >= top + this.screenRows) ?? this.lit[0]
      : this.lit.findLast((index) => index < top) ?? this.lit.at(-1);
    if (next !== undefined) this.centre(next + direction * Math.max(this.screenRows / 2 - 3, 0));
  }

  jump(event) {
    this.centre((event.offsetY / this.overview.clientHeight) * this.rows.length);
  }

  drawOverview() {
    const pen = this.overview.getContext("2d");
    const scale = this.overview.height / Math.max(this.rows.length, this.screenRows);
    pen.clearRect(0, 0, 1, this.overview.height);
    pen.fillStyle = "#f0ac12";
    for (const index of this.lit) pen.fillRect(0, Math.floor(index * scale), 1, Math.ceil(scale));
  }
}
