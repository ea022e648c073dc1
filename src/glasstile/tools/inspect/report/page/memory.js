// Shared memory as a map: bytes down, and the statements that touch them across.

const MAP = { axis: 70, span: 23, labels: 24, height: 400, leastBand: 36, leastStep: 30, mostStep: 110 };

/** From byte offsets to pixels. Each stretch between two buffers' ends is tall enough to be labelled. */
function byteScale(tiles) {
  const edges = [...new Set(tiles.flatMap((each) => [each.startBytes, each.startBytes + each.bytes]))].sort((a, b) => a - b);
  const pixels = new Map([[edges[0], 0]]);
  edges.slice(1).forEach((edge, index) => {
    const start = edges[index];
    const isUsed = tiles.some((each) => each.startBytes <= start && edge <= each.startBytes + each.bytes);
    const share = ((edge - start) / edges.at(-1)) * Math.min(MAP.height, 110 * edges.length);
    pixels.set(edge, pixels.get(start) + Math.max(share, isUsed ? MAP.leastBand : 14));
  });
  return pixels;
}

/** Spans are listed innermost first, so a span lies one level below each later one that covers it. */
const spanDepth = (spans, index) =>
  spans.slice(index + 1).filter((outer) => outer.first <= spans[index].first && spans[index].last <= outer.last).length;

function memoryMap(kernel, { steps, spans, buffers }, widthPixels) {
  const tiles = buffers.filter((each) => !each.mbarrier);
  const columns = Math.max(steps.length, 1);
  const pitch = clamp((widthPixels - MAP.axis) / columns, MAP.leastStep, columns > 3 ? MAP.mostStep : Infinity);
  const scale = byteScale(tiles);
  const top = largest(spans.map((_, index) => spanDepth(spans, index) + 1)) * MAP.span + 8;
  const height = largest([...scale.values()]);
  const [x, y] = [(step) => MAP.axis + step * pitch, (byte) => top + scale.get(byte)];
  const parts = [
    [...scale.keys()].map((byte) => [
      h("span.tick", { style: `top:${y(byte)}px` }, byte % 512 ? count(byte) : size(byte)),
      h("span.rule", { style: box(x(0), y(byte), columns * pitch, 0) }),
    ]),
    h("span.tick", { style: `top:${top + height + MAP.labels - 4}px` }, "line"),
    steps.map(({ place, barrier }, index) => [
      h("button.step", { "data-place": place, title: barrier ?? kernel.places[place]?.text ?? "", style: box(x(index), top, pitch, height + MAP.labels + 6) },
        String(kernel.places[place]?.line ?? "")),
      barrier !== undefined && h("span.fence", { style: box(x(index + 0.5) - 1, top, 0, height) }),
    ]),
    spans.map(({ kind, label, first, last, place }, index) =>
      h(`button.span.${kind}`, { "data-place": place, title: label, style: box(x(first) + 1, spanDepth(spans, index) * MAP.span, (last - first + 1) * pitch - 2, 20) }, label)),
    tiles.map((tile, index) => {
      const [start, end] = [y(tile.startBytes), y(tile.startBytes + tile.bytes)];
      const hue = `--hue:${215 + index * GOLDEN_DEGREES};`;
      const use = ([step, letters]) => h(letters.includes("w") ? "span.use.writes" : "span.use",
        { style: `${hue}left:${x(step + 0.5)}px;top:${Math.max((start + end) / 2 - 7, start + 18)}px` }, letters.toUpperCase());
      return [
        h("span.block", { style: hue + box(x(tile.first) + 2, start + 1, (tile.last - tile.first + 1) * pitch - 4, end - start - 1) },
          tile.name, h("small", size(tile.bytes))),
        tile.uses.map(use),
      ];
    }),
  ];
  return h("div.map", { style: `width:${x(columns)}px;height:${top + height + MAP.labels + 20}px` }, parts);
}

function bufferTable(kernel, buffers) {
  const overlap = (a, b) => a !== b && a.startBytes < b.startBytes + b.bytes && b.startBytes < a.startBytes + a.bytes;
  return table({ Buffer: 16, Type: 22, Bytes: 22, "Shares them with": 16, Declared: 24 }, buffers, (each) => [
    h("code", each.name),
    each.mbarrier ? plural(each.bytes / 8, "mbarrier") : each.type,
    `${count(each.startBytes)} to ${count(each.startBytes + each.bytes)}`,
    buffers.filter((other) => overlap(each, other)).map((other) => other.name).join(", "),
    link(kernel, each.place),
  ]);
}

function memoryView(kernel, widthPixels) {
  return sheet(
    h("p", "Bytes run down, and the statements that touch them run across, in program order. W writes, R reads, and a dashed " +
      "line is a barrier. Groups of threads that are drawn one after the other run side by side."),
    kernel.launches.map((launch, index) => [
      launchHeading(kernel, launch, index),
      launch.memory?.buffers.length
        ? [launch.memory.buffers.some((each) => !each.mbarrier) && memoryMap(kernel, launch.memory, widthPixels - 56), bufferTable(kernel, launch.memory.buffers)]
        : h("p", launch.memory ? "This launch uses no shared memory." : "Shared memory was not allocated."),
    ]));
}
