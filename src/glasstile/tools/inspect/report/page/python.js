// The user's Python, with what each line costs in its margin, and all that is known about the chosen line.

const MOST_OPCODES = 6;

const wastes = (record) => record.bank_conflicts > 0 || record.global_sectors > record.ideal_sectors;

/** The instructions of each place, in the last listing that could be made. */
function machineCode(kernel) {
  const listing = kernel.listings.findLast((each) => each.rows.length && each.stage !== "source");
  const byPlace = kernel.places.map(() => []);
  for (const [, text, place] of listing?.rows ?? []) byPlace[place]?.push(text.match(/(?:@\S+ +)?([^\s.;{]+|$)/)[1]);
  return { title: listing?.title, byPlace };
}

/** For each line that has any, the instructions that store to local memory and load from it. */
function spills(kernel) {
  const byPlace = new Map();
  for (const [, text, place] of kernel.listings.at(-1)?.rows ?? []) {
    const found = text.match(/^\s*(?:@\S+ +)?(?:(STL|scratch_store|buffer_store.*Spill)|LDL|scratch_load|buffer_load.*Reload)/);
    if (!found) continue;
    if (!byPlace.has(place)) byPlace.set(place, { place, stores: 0, loads: 0 });
    byPlace.get(place)[found[1] ? "stores" : "loads"]++;
  }
  return [...byPlace.values()].sort((a, b) => b.stores + b.loads - a.stores - a.loads);
}

const spillText = ({ stores, loads }) =>
  [stores && `${plural(stores, "store")} to`, loads && `${plural(loads, "load")} from`].filter(Boolean).join(" and ") + " local memory";

function notesOn(kernel, place) {
  return {
    spilled: (kernel.spills ??= spills(kernel)).find((each) => each.place === place),
    remarks: kernel.remarks.filter((each) => each.places.includes(place)),
    barriers: kernel.launches.flatMap((launch) => launch.barriers).filter((each) => each.place === place),
    findings: kernel.time?.findings.filter((each) => each.places.includes(place)) ?? [],
    traffic: kernel.traffic.filter((each) => each.place === place),
  };
}

function margin(kernel, place, share) {
  const { spilled, remarks, barriers, findings, traffic } = notesOn(kernel, place);
  const isSlow = spilled || findings.length > 0 || remarks.some((each) => each.slow) || traffic.some(wastes);
  return h("span.margin",
    share > 0 && h("span.weight", { style: `width:${Math.max(Math.sqrt(share) * 24, 2)}px` }),
    barriers.length > 0 && h("i.dot.barrier"),
    isSlow ? h("i.dot.warn") : remarks.length > 0 && h("i.dot.remark"));
}

function pythonRows(kernel, code) {
  const most = largest(code.byPlace.map((each) => each.length));
  const gap = (text) => ({ label: "", text, place: NO_PLACE, kind: "gap" });
  return kernel.python.flatMap((file) => [
    ...(kernel.python.length > 1 ? [gap(file.name)] : []),
    ...file.rows.flatMap(([line, text, place], index) => {
      const isFirst = kernel.places[place]?.line === line;
      const row = { label: line, text, place, margin: isFirst ? margin(kernel, place, code.byPlace[place].length / most) : h("span.margin") };
      return index && file.rows[index - 1][0] < line - 1 ? [gap("…"), row] : [row];
    }),
  ]);
}

function opcodes(names) {
  const counts = new Map();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  const ranked = [...counts].sort((a, b) => b[1] * salience(b[0]) - a[1] * salience(a[0]));
  const shown = ranked.slice(0, MOST_OPCODES).map(([name, times]) => h("span.opcode", h("span.call", name), ` ×${times}`));
  return [shown, ranked.length > MOST_OPCODES && h("span.quiet", "…")];
}

function inspection(kernel, code, place) {
  if (place === NO_PLACE) {
    const hint = "Click a line, in Python or in any listing, to see it everywhere. ↑ and ↓ move, through the rows of a listing once Tab or a click " +
      `has entered it. ${kernel.launches.length > 1 ? "[ and ] go from launch to launch. " : ""}Esc clears.`;
    return [h("div.bar", h("h2", "No line chosen")), h("div.sheet", h("p", hint))];
  }
  const { spilled, remarks, barriers, findings, traffic } = notesOn(kernel, place);
  const item = (kind, ...content) => h("li", h("span", kind), h("span", ...content));
  const names = code.byPlace[place];
  const tiles = kernel.launches.flatMap((launch) => launch.tiles).filter((tile) => tile.place === place);
  return [
    h("div.bar", h("h2", kernel.places[place].label), code.title && h("span.quiet", plural(names.length, `${code.title} instruction`))),
    h("ul",
      names.length > 0 && item(code.title, opcodes(names)),
      timeOn(kernel, place).map((text) => item(kernel.time.measured ? "measured" : "predicted", text)),
      findings.map((each) => item(h("span.warn", "finding"), prose(each.message))),
      spilled && item(h("span.warn", "spills"), spillText(spilled)),
      kernel.stopped?.places.includes(place) && item(h("span.bad", "stopped"), prose(kernel.stopped.message)),
      tiles.map((tile) => item(tile.scope, h("code", tile.name), ` ${modelOf(tile).summary}`)),
      remarks.map((each) => item(each.slow ? h("span.warn", "slow") : "remark", prose(each.message))),
      barriers.map((each) => item("barrier", prose(`${each.what}: ${each.reason}`))),
      traffic.filter((each) => each.shared_passes).map((each) => item("shared", conflicts(each))),
      traffic.filter((each) => each.global_sectors).map((each) => item("global", sectors(each)))),
  ];
}

function pythonPanes(kernel) {
  const code = machineCode(kernel);
  const listing = new Listing("python");
  const key = (mark, text) => h("span.key.quiet", mark, text);
  document.getElementById("python").replaceChildren(
    h("div.bar", h("h2", "Python"), h("span.quiet", kernel.python.map((file) => file.name).join(", ")), h("span.end"),
      key(h("i.weight", { style: "width:12px" }), "code"), key(h("i.dot.barrier"), "barrier"),
      key(h("i.dot.remark"), "remark"), key(h("i.dot.warn"), "slow")),
    listing.element);
  listing.show(pythonRows(kernel, code));
  return {
    order: [...new Set(listing.rows.map((row) => row.place))].filter((place) => place !== NO_PLACE),
    choose(place, clicked) {
      listing.choose(place, clicked);
      document.getElementById("inspector").replaceChildren(...inspection(kernel, code, place));
    },
  };
}
