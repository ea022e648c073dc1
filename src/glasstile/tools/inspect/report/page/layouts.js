// Each tile as a picture: who holds each element of a fragment, and in which bank each element of a shared tile lies.

const PICTURE_PIXELS = { width: 640, height: 290 };
const MOST_DRAWN = { fragment: { rows: 256, columns: 512 }, shared: { rows: 32, columns: 256 } };
const LENS = { rows: 16, columnPixels: 28 };
const GOLDEN_DEGREES = 137.508; // hues this far apart stay distinct for the longest

const hsl = (hue, lightness) => `hsl(${hue % 360} 68% ${lightness}%)`;
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const unravel = (index, shape) => shape.map((extent, axis) => Math.floor(index / product(shape.slice(axis + 1))) % extent);
const extentsOf = ({ shape }) => ({ rows: product(shape.slice(0, -1)), columns: shape.at(-1) ?? 1 });
const indicesOf = ({ shape }, row, column) => (shape.length ? [...unravel(row, shape.slice(0, -1)), column] : []);
const elementName = (tile, row, column) => `${tile.name}[${indicesOf(tile, row, column).join(", ")}]`;

/** The row and column of an element that is typed as `3, 700` or `tile[3, 700]`, or null if there is none. */
function typedElement({ shape }, text) {
  const parts = text.replace(/^.*\[|\]\s*$/g, "").trim().split(/\s*,\s*|\s+/);
  if (parts.length !== shape.length || !parts.every((each, axis) => /^\d+$/.test(each) && +each < shape[axis])) return null;
  return [parts.slice(0, -1).reduce((row, each, axis) => row * shape[axis] + +each, 0), +parts.at(-1)];
}

/** A function of an element that adds up its digits, each times `weightOf(digit)`. A digit is `[extent, step]`. */
function digitSum(tile, weightOf) {
  const along = (axis, index) => {
    const values = unravel(index, tile.digits[axis].map(([extent]) => extent));
    return tile.digits[axis].reduce((sum, digit, position) => sum + values[position] * weightOf(digit), 0);
  };
  const [byRow, byColumn, last] = [[], [], tile.shape.length - 1];
  if (last < 0) return () => 0;
  return (row, column) =>
    (byRow[row] ??= unravel(row, tile.shape.slice(0, -1)).reduce((sum, index, axis) => sum + along(axis, index), 0)) +
    (byColumn[column] ??= along(last, column));
}

/** A mode gives each element a `value`, and each value a `colour`. */
function fragmentModel(tile) {
  const { warp_size: lanes, vendor } = FACTS.chip;
  const slots = tile.digits.flat().filter(([, step]) => step === null);
  const threadOffset = digitSum(tile, ([, step]) => step ?? 0);
  const thread = (...at) => tile.firstThread + threadOffset(...at);
  const register = digitSum(tile, (digit) => (digit[1] === null ? product(slots.slice(slots.indexOf(digit) + 1).map(([extent]) => extent)) : 0));
  const warpName = vendor === "amd" ? "wave" : "warp";
  const warpHue = (warp) => 215 + warp * GOLDEN_DEGREES;
  const laneColour = (each) => hsl(warpHue(Math.floor(each / lanes)) + (40 * (each % lanes)) / lanes, 84 - (each % 4) * 6 - (Math.floor(each / 4) % 2) * 5);
  return {
    ...extentsOf(tile),
    modes: {
      thread: { value: thread, colour: laneColour },
      [warpName]: { value: (...at) => Math.floor(thread(...at) / lanes), colour: (warp) => hsl(warpHue(warp), 72) },
      register: { value: register, colour: (each) => hsl(215 + (300 * each) / tile.registers, each % 2 ? 68 : 78) },
    },
    summary: `lies in ${plural(tile.threads, "thread")}, ${plural(tile.registers, "element")} in each` +
      (tile.replicas.length > 1 ? `, and each element has ${tile.replicas.length} holders` : ""),
    describe(...at) {
      const [first, ...others] = tile.replicas.map((offset) => thread(...at) + offset);
      const copies = others.length ? `; also threads ${others.slice(0, 7).join(", ")}${others.length > 7 ? ", …" : ""}` : "";
      return `thread ${first} (${warpName} ${Math.floor(first / lanes)}, lane ${first % lanes}), register ${register(...at)}${copies}`;
    },
  };
}

function sharedModel(tile) {
  const [starts, offsets] = tile.runs;
  function address(row, column) {
    const index = row * (tile.shape.at(-1) ?? 1) + column;
    let [run, end] = [0, starts.length];
    while (end - run > 1) {
      const middle = (run + end) >> 1;
      [run, end] = starts[middle] <= index ? [middle, end] : [run, middle];
    }
    return tile.startBytes + (offsets[run] + index - starts[run]) * tile.itemBytes;
  }
  const bank = (...at) => Math.floor(address(...at) / tile.bankBytes) % tile.banks;
  return {
    ...extentsOf(tile),
    modes: { bank: { value: bank, colour: (each) => hsl(215 + Math.floor(each / 4) * 45, 80 - (each % 4) * 5) } },
    summary: `starts at byte ${count(tile.startBytes)}`,
    describe: (...at) => `byte ${count(address(...at))}, bank ${bank(...at)}`,
  };
}

const modelOf = (tile) => (tile.scope === "fragment" ? fragmentModel(tile) : sharedModel(tile));

/** The part of a tile that is drawn. A large tile is cut into pages, and this is the one that holds an element. */
function pageAt(tile, [row, column] = [0, 0], widthPixels = Infinity) {
  const [whole, most] = [extentsOf(tile), MOST_DRAWN[tile.scope]];
  const [rows, columns] = [Math.min(whole.rows, most.rows), Math.min(whole.columns, widthPixels < most.columns ? most.columns / 2 : most.columns)];
  return { rows, columns, top: Math.min(row - (row % rows), whole.rows - rows), left: Math.min(column - (column % columns), whole.columns - columns) };
}

/** One pixel for each element. */
function painted(page, mode) {
  const canvas = h("canvas", { width: page.columns, height: page.rows });
  const pen = canvas.getContext("2d");
  const paths = new Map();
  for (let row = 0; row < page.rows; row++) {
    for (let column = 0; column < page.columns; column++) {
      const value = mode.value(page.top + row, page.left + column);
      if (!paths.has(value)) paths.set(value, new Path2D());
      paths.get(value).rect(column, row, 1, 1);
    }
  }
  for (const [value, path] of paths) {
    pen.fillStyle = mode.colour(value);
    pen.fill(path);
  }
  return canvas;
}

/**
 * A page of the tile, and below it the part under the pointer with a number in each element. While `focus.isPinned`,
 * the pointer moves nothing. `refocus` draws it all again at another element.
 */
function tilePictures(tile, model, modeName, widthPixels, focus, refocus) {
  const [mode, page] = [model.modes[modeName], pageAt(tile, focus.at, widthPixels)];
  const fit = (pixels, extent) => clamp(Math.floor(pixels / extent), 1, 22);
  const across = fit(Math.min(PICTURE_PIXELS.width, widthPixels), page.columns);
  const down = fit(PICTURE_PIXELS.height, page.rows);
  const pitch = Math.max(LENS.columnPixels, 7 * String(page.left + page.columns).length + 2);
  const lens = { rows: Math.min(LENS.rows, page.rows), columns: clamp(Math.floor(widthPixels / pitch / 4) * 4 - 4, 1, page.columns) };
  const [canvas, frame, readout] = [painted(page, mode), h("div.lens"), h("p.readout")];
  const cells = h("div.cells", { style: `grid-template-columns:repeat(${lens.columns + 1},${pitch - 1}px)` });
  const isPin = (row, column) => focus.isPinned && row === focus.at[0] && column === focus.at[1];
  const pin = (...at) => refocus({ at, isPinned: !isPin(...at) });
  canvas.style.cssText = `width:${page.columns * across}px;height:${page.rows * down}px`;

  function point(row, column) {
    const unpin = focus.isPinned ? [h("button.choice.unpin", { "aria-pressed": true, onclick: () => pin(row, column) }, "pinned ✕")] : [];
    readout.replaceChildren(h("code", elementName(tile, row, column)), `  ${model.describe(row, column)}`, ...unpin);
    for (const cell of cells.querySelectorAll(".cell")) cell.classList.toggle("akin", +cell.textContent === mode.value(row, column));
  }

  function magnify(row, column) {
    const top = clamp(row - (row % lens.rows), page.top, page.top + page.rows - lens.rows);
    const left = clamp(column - (column % 4) - Math.floor(lens.columns / 8) * 4, page.left, page.left + page.columns - lens.columns);
    const label = (index) => h("span.quiet", String(index));
    const cell = (...at) => h(isPin(...at) ? "span.cell.pin" : "span.cell",
      { style: `background:${mode.colour(mode.value(...at))}`, onmouseenter: () => { if (!focus.isPinned) point(...at); }, onclick: () => pin(...at) },
      String(mode.value(...at)));
    const columns = sequence(lens.columns, left);
    frame.style.cssText = box((left - page.left) * across, (top - page.top) * down, lens.columns * across, lens.rows * down);
    cells.replaceChildren(label(""), ...columns.map(label), ...sequence(lens.rows, top).flatMap((each) => [label(each), ...columns.map((other) => cell(each, other))]));
    point(row, column);
  }

  const under = ({ offsetX, offsetY }) =>
    [page.top + clamp(Math.floor(offsetY / down), 0, page.rows - 1), page.left + clamp(Math.floor(offsetX / across), 0, page.columns - 1)];
  canvas.onmousemove = (event) => { if (!focus.isPinned) magnify(...under(event)); };
  canvas.onclick = (event) => pin(...under(event));
  magnify(...focus.at);

  function turner(symbol, title, rows, columns) {
    const at = [clamp(page.top + rows * page.rows, 0, model.rows - 1), clamp(page.left + columns * page.columns, 0, model.columns - 1)];
    const [button, next] = [iconButton(symbol, title, () => refocus({ at, isPinned: false })), pageAt(tile, at, widthPixels)];
    button.disabled = next.top === page.top && next.left === page.left;
    return button;
  }

  const range = (noun, first, length, whole) => length < whole && `${noun} ${count(first)} to ${count(first + length - 1)} of ${count(whole)}`;
  const [rows, columns] = [range("rows", page.top, page.rows, model.rows), range("columns", page.left, page.columns, model.columns)];
  const extent = [rows, columns].filter(Boolean).join(" and ").replace(/^./, (letter) => letter.toUpperCase()) || "The whole tile";
  const turners = [rows && [turner("↑", "Earlier rows", -1, 0), turner("↓", "Later rows", 1, 0)],
    columns && [turner("←", "Earlier columns", 0, -1), turner("→", "Later columns", 0, 1)]];
  return [
    readout,
    h("div.pictures",
      h("figure", h("figcaption", turners, `${extent}, by ${modeName}. Point, and click to pin.`), h("div.picture", canvas, frame)),
      h("figure", h("figcaption", `The ${modeName} of each element in the frame`), cells)),
  ];
}

function layoutsView(kernel) {
  const tiles = kernel.launches.flatMap((launch) => launch.tiles);
  if (!tiles.length) return sheet(h("p", "This kernel has no fragments and no shared tiles."));
  const [bar, body] = [h("div.bar"), h("div.sheet")];
  const typeOf = (tile) => `${tile.dtype}[${tile.shape.join(", ")}]`;
  const focuses = new Map(); // for each tile, the element that its picture opens at, and whether that is pinned
  let [shown, preferred] = [null, "thread"];

  function elementField(tile) {
    const example = tile.shape.map((extent) => extent - 1).join(", ");
    const field = h("input.element", { "aria-label": "Go to an element", placeholder: `go to ${example}`, title: `Type an element, up to ${example}, and press Enter` });
    field.onchange = () => {
      const at = typedElement(tile, field.value);
      field.setAttribute("aria-invalid", !at && field.value !== "");
      if (at || !field.value) draw(tile, at ? { at, isPinned: true } : { ...focuses.get(tile), isPinned: false });
    };
    return field;
  }

  function draw(tile, focus = focuses.get(tile) ?? { at: [0, 0], isPinned: false }) {
    const model = modelOf(tile);
    const name = preferred in model.modes ? preferred : Object.keys(model.modes)[0];
    focuses.set(tile, focus);
    body.replaceChildren(h("p", h("code", tile.layout), h("br"), `It ${model.summary}.`),
      ...tilePictures(tile, model, name, body.clientWidth - 40, focus, (wanted) => draw(tile, wanted)));
  }

  function show(tile) {
    const model = modelOf((shown = tile));
    const names = Object.keys(model.modes);
    const name = names.includes(preferred) ? preferred : names[0];
    const choice = (each) => h("button.choice", { "aria-pressed": each === name, "data-mode": each, onclick: () => { preferred = each; show(tile); } }, each);
    pressOnly(buttons.values(), buttons.get(tile));
    bar.replaceChildren(h("h2", tile.name), h("span.quiet", `${tile.scope} ${typeOf(tile)}`), h("span.end"), ...(tile.shape.length ? [elementField(tile)] : []), ...names.map(choice));
    draw(tile);
  }

  const buttons = new Map(tiles.map((tile) => {
    const model = modelOf(tile);
    return [tile, h("button", { "data-tile": tile.name, "data-place": tile.place, onclick: () => show(tile) },
      painted(pageAt(tile), Object.values(model.modes)[0]), h("span", tile.name, h("small", typeOf(tile))))];
  }));
  const groups = kernel.launches.flatMap((launch) => ["fragment", "shared"].map((scope) => {
    const members = launch.tiles.filter((tile) => tile.scope === scope).map((tile) => buttons.get(tile));
    const title = { fragment: "In registers", shared: "In shared memory" }[scope];
    return members.length > 0 && [h("h2", kernel.launches.length > 1 ? `${title}: ${launch.name}` : title), members];
  }));
  return {
    element: [h("div.pane.menu", groups), h("section.pane.grow", bar, body)],
    step: (direction) => show(tiles[clamp(tiles.indexOf(shown) + direction, 0, tiles.length - 1)]),
    showLaunch(index) {
      const [first] = kernel.launches[index].tiles;
      if (first) show(first);
      buttons.get(first)?.scrollIntoView({ block: "center" });
    },
    choose(place) {
      const names = kernel.places[place]?.text.match(/\w+/g) ?? [];
      const concerned = tiles.filter((tile) => place !== NO_PLACE && (tile.place === place || names.includes(tile.name)));
      for (const [tile, button] of buttons) button.classList.toggle("touched", concerned.includes(tile));
      show(concerned.includes(shown) ? shown : concerned[0] ?? shown ?? tiles[0]);
    },
  };
}
