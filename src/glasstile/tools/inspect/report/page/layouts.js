// Each tile as a picture: who holds each element of a fragment, and in which bank each element of a shared tile lies.

const PICTURE_PIXELS = { width: 640, height: 290 };
const LENS = { rows: 16, columnPixels: 28 };
const GOLDEN_DEGREES = 137.508; // hues this far apart stay distinct for the longest

const hsl = (hue, lightness) => `hsl(${hue % 360} 68% ${lightness}%)`;
const unravel = (index, shape) =>
  shape.map((extent, axis) => Math.floor(index / shape.slice(axis + 1).reduce((a, b) => a * b, 1)) % extent);
const elementName = (tile, row, column) =>
  `${tile.name}[${tile.shape.length ? [...unravel(row, tile.shape.slice(0, -1)), column].join(", ") : ""}]`;

/** A mode gives each element a `value`, and each value a `colour`. */
function fragmentModel(tile) {
  const { warp_size: lanes, vendor } = FACTS.chip;
  const sum = ([byRow, byColumn]) => (row, column) => byRow[row] + byColumn[column];
  const [thread, register] = [sum(tile.thread), sum(tile.register)];
  const warpName = vendor === "amd" ? "wave" : "warp";
  const warpHue = (warp) => 215 + warp * GOLDEN_DEGREES;
  const laneColour = (each) => hsl(warpHue(Math.floor(each / lanes)) + (40 * (each % lanes)) / lanes, 84 - (each % 4) * 6 - (Math.floor(each / 4) % 2) * 5);
  return {
    rows: tile.thread[0].length,
    columns: tile.thread[1].length,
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
  const address = (row, column) => tile.startBytes + tile.offsets[row][column] * tile.itemBytes;
  const bank = (...at) => Math.floor(address(...at) / tile.bankBytes) % tile.banks;
  return {
    rows: tile.offsets.length,
    columns: tile.offsets[0].length,
    modes: { bank: { value: bank, colour: (each) => hsl(215 + Math.floor(each / 4) * 45, 80 - (each % 4) * 5) } },
    summary: `starts at byte ${count(tile.startBytes)}`,
    describe: (...at) => `byte ${count(address(...at))}, bank ${bank(...at)}`,
  };
}

const modelOf = (tile) => (tile.scope === "fragment" ? fragmentModel(tile) : sharedModel(tile));

/** One pixel for each element. */
function painted(model, mode) {
  const canvas = h("canvas", { width: model.columns, height: model.rows });
  const pen = canvas.getContext("2d");
  const paths = new Map();
  for (let row = 0; row < model.rows; row++) {
    for (let column = 0; column < model.columns; column++) {
      const value = mode.value(row, column);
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

/** The whole tile, and below it the part under the pointer with a number in each element. */
function tilePictures(tile, model, mode, modeName, widthPixels) {
  const fit = (pixels, extent) => clamp(Math.floor(pixels / extent), 1, 22);
  const across = fit(Math.min(PICTURE_PIXELS.width, widthPixels), model.columns);
  const down = fit(PICTURE_PIXELS.height, model.rows);
  const lens = { rows: Math.min(LENS.rows, model.rows), columns: clamp(Math.floor(widthPixels / LENS.columnPixels / 4) * 4 - 4, 1, model.columns) };
  const [canvas, frame, readout] = [painted(model, mode), h("div.lens"), h("p.readout")];
  const cells = h("div.cells", { style: `grid-template-columns:repeat(${lens.columns + 1},${LENS.columnPixels - 1}px)` });
  canvas.style.cssText = `width:${model.columns * across}px;height:${model.rows * down}px`;

  function point(row, column) {
    readout.replaceChildren(h("code", elementName(tile, row, column)), `  ${model.describe(row, column)}`);
    for (const cell of cells.querySelectorAll(".cell")) cell.classList.toggle("akin", +cell.textContent === mode.value(row, column));
  }

  function magnify(row, column) {
    const top = Math.min(row - (row % lens.rows), model.rows - lens.rows);
    const left = clamp(column - (column % 4) - Math.floor(lens.columns / 8) * 4, 0, model.columns - lens.columns);
    const label = (index) => h("span.quiet", String(index));
    const cell = (...at) => h("span.cell", { style: `background:${mode.colour(mode.value(...at))}`, onmouseenter: () => point(...at) }, String(mode.value(...at)));
    const columns = sequence(lens.columns, left);
    frame.style.cssText = `left:${left * across}px;top:${top * down}px;width:${lens.columns * across}px;height:${lens.rows * down}px`;
    cells.replaceChildren(label(""), ...columns.map(label), ...sequence(lens.rows, top).flatMap((each) => [label(each), ...columns.map((other) => cell(each, other))]));
    point(row, column);
  }

  canvas.onmousemove = ({ offsetX, offsetY }) =>
    magnify(clamp(Math.floor(offsetY / down), 0, model.rows - 1), clamp(Math.floor(offsetX / across), 0, model.columns - 1));
  magnify(0, 0);
  const isWhole = model.rows * model.columns === tile.shape.reduce((a, b) => a * b, 1);
  const extent = isWhole ? "The whole tile" : `The first ${plural(model.rows, "row")} and ${plural(model.columns, "column")}`;
  return [
    readout,
    h("div.pictures",
      h("figure", h("figcaption", `${extent}, coloured by ${modeName}. Point at it.`), h("div.picture", canvas, frame)),
      h("figure", h("figcaption", `The ${modeName} of each element in the frame`), cells)),
  ];
}

function layoutsView(kernel) {
  const tiles = kernel.launches.flatMap((launch) => launch.tiles);
  if (!tiles.length) return sheet(h("p", "This kernel has no fragments and no shared tiles."));
  const [bar, body] = [h("div.bar"), h("div.sheet")];
  const typeOf = (tile) => `${tile.dtype}[${tile.shape.join(", ")}]`;
  let [shown, preferred] = [null, "thread"];

  function show(tile) {
    const model = modelOf((shown = tile));
    const names = Object.keys(model.modes);
    const name = names.includes(preferred) ? preferred : names[0];
    const choice = (each) => h("button.choice", { "aria-pressed": each === name, "data-mode": each, onclick: () => { preferred = each; show(tile); } }, each);
    pressOnly(buttons.values(), buttons.get(tile));
    bar.replaceChildren(h("h2", tile.name), h("span.quiet", `${tile.scope} ${typeOf(tile)}`), h("span.end"), ...names.map(choice));
    body.replaceChildren(h("p", h("code", tile.layout), h("br"), `It ${model.summary}.`), ...tilePictures(tile, model, model.modes[name], name, body.clientWidth - 40));
  }

  const buttons = new Map(tiles.map((tile) => {
    const model = modelOf(tile);
    return [tile, h("button", { "data-tile": tile.name, "data-place": tile.place, onclick: () => show(tile) },
      painted(model, Object.values(model.modes)[0]), h("span", tile.name, h("small", typeOf(tile))))];
  }));
  const groups = kernel.launches.flatMap((launch) => ["fragment", "shared"].map((scope) => {
    const members = launch.tiles.filter((tile) => tile.scope === scope).map((tile) => buttons.get(tile));
    const title = { fragment: "In registers", shared: "In shared memory" }[scope];
    return members.length > 0 && [h("h2", kernel.launches.length > 1 ? `${title}: ${launch.name}` : title), members];
  }));
  return {
    element: [h("div.pane.menu", groups), h("section.pane.grow", bar, body)],
    step: (direction) => show(tiles[clamp(tiles.indexOf(shown) + direction, 0, tiles.length - 1)]),
    choose(place) {
      const names = kernel.places[place]?.text.match(/\w+/g) ?? [];
      const concerned = tiles.filter((tile) => place !== NO_PLACE && (tile.place === place || names.includes(tile.name)));
      for (const [tile, button] of buttons) button.classList.toggle("touched", concerned.includes(tile));
      show(concerned.includes(shown) ? shown : concerned[0] ?? shown ?? tiles[0]);
    },
  };
}
