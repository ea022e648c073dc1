// Barriers, resources, remarks and traffic.

/** `columns` maps each heading to its width in percent. */
function table(columns, records, cellsOf) {
  return h("table",
    h("tr", Object.entries(columns).map(([heading, width]) => h("th", { style: `width:${width}%` }, heading))),
    records.map((each) => h("tr", { "data-place": each.place ?? each.places[0] ?? NO_PLACE }, cellsOf(each).map((cell) => h("td", [cell])))));
}

function meter(used, limit, wasted = 0) {
  const part = (selector, amount) => h(selector, { style: `width:${(100 * amount) / limit}%` });
  return h("div.meter", part("i", used), part("i.waste", wasted));
}

function barriersView(kernel) {
  const side = (word, places) => places.map((place) => h("div.side", h("span.quiet", word), link(kernel, place)));
  const row = (each) => [
    [h("div", prose(each.what)), h("span.quiet", kernel.places[each.place]?.label ?? "")],
    prose(each.reason),
    each.after.some((place) => place !== each.place) || each.before.some((place) => place !== each.place)
      ? [side("after", each.after), side("before", each.before)]
      : side("at", [each.place]),
  ];
  return sheet(kernel.launches.map((launch, index) => [
    launchHeading(kernel, launch, index),
    launch.barriers.length ? table({ Barrier: 26, Why: 28, Where: 46 }, launch.barriers, row) : h("p", "This launch has no barriers."),
  ]));
}

function resourceCards({ grid, threads, resources, budgets }) {
  const { chip } = FACTS;
  const card = (title, figure, ...rest) => h("div.card", h("span.quiet", title), h("b", figure), rest);
  const share = (used, limit, text) => [meter(used, limit), h("small.quiet", text)];
  const cards = [card("Threads", count(threads), share(threads, chip.threads_per_block, `grid ${grid.join(" × ")}`))];
  if (resources) {
    const { registers, spill_bytes: spilled, local_bytes: local, shared_bytes: shared, blocks_per_sm: blocks } = resources;
    cards.push(
      card("Registers", count(registers), share(registers, chip.registers_per_thread, budgets.length ? "per thread, at launch" : `of ${chip.registers_per_thread} per thread`)),
      budgets.length > 0 && card("Register budgets", budgets.join(", "), share(budgets[0], chip.registers_per_thread, "per thread, by warpgroup")),
      card("Spilled", h(spilled ? "span.warn" : "span", size(spilled)), h("small.quiet", local ? `per thread, with ${size(local)} of local memory` : "per thread")),
      card("Shared memory", size(shared), share(shared, chip.shared_bytes_per_block, `of ${size(chip.shared_bytes_per_block)} per block`)),
      card("Resident blocks", count(blocks), share(blocks * threads, chip.threads_per_sm, `${count(blocks * threads)} of ${count(chip.threads_per_sm)} threads`)));
  }
  return h("div.cards", cards);
}

function remarksView(kernel) {
  const spilled = spills(kernel);
  const remarks = [...kernel.remarks].sort((a, b) => b.slow - a.slow);
  const row = (each) => [
    each.slow ? h("b.warn", `slow: ${each.topic}`) : h("span.quiet", each.topic),
    prose(each.message),
    each.places.map((place) => link(kernel, place)),
  ];
  return sheet(
    kernel.launches.map((launch, index) => [launchHeading(kernel, launch, index) || h("h3", "Resources"), resourceCards(launch)]),
    spilled.length > 0 && [
      h("h3", "Spills and arrays in local memory"),
      table({ Line: 55, Instructions: 45 }, spilled, (each) => [link(kernel, each.place) || h("span.quiet", "no line"), spillText(each)]),
    ],
    h("h3", "What the compiler chose"),
    kernel.problem && h("div.problem", kernel.problem),
    remarks.length ? table({ Topic: 14, Remark: 48, Where: 38 }, remarks, row) : h("p", "The compiler left no remarks."));
}

function conflicts({ bank_conflicts: extra, shared_passes: passes, worst_conflict: ways }) {
  const verdict = extra ? h("b.warn", `${plural(extra, "bank conflict")}, up to ${ways}-way,`) : h("span.good", "no conflicts");
  return [verdict, ` in ${plural(passes, "pass")}`];
}

function sectors({ global_sectors: touched, ideal_sectors: ideal }) {
  const verdict = touched > ideal ? h("b.warn", `${+(touched / ideal).toFixed(2)} × the ideal ${count(ideal)}`) : h("span.good", "ideal");
  return [`${plural(touched, "sector")}, `, verdict];
}

function trafficView(kernel) {
  if (!kernel.trafficBasis) {
    return sheet(h("p", prose("Nothing was simulated for this page. `kernel.report(path, *args)` counts the traffic of the variant that a call launches.")));
  }
  const [mostPasses, mostSectors] = ["shared_passes", "global_sectors"].map((field) => largest(kernel.traffic.map((each) => each[field])));
  const buffersOf = ({ buffers, by_buffer: parts }) => buffers.map((name, index) =>
    [index > 0 && ", ", buffers.length > 1 && wastes(parts[name]) ? h("b.warn", { title: "The waste is in this one" }, name) : name]);
  const row = (each) => [
    [link(kernel, each.place), h("small.quiet", buffersOf(each))],
    each.shared_passes > 0
      ? [conflicts(each), meter(each.shared_passes - each.bank_conflicts, mostPasses, each.bank_conflicts)]
      : !each.global_sectors && h("span.quiet", "no passes by threads"),
    each.global_sectors > 0 && [sectors(each), meter(each.ideal_sectors, mostSectors, each.global_sectors - each.ideal_sectors)],
  ];
  return sheet(
    kernel.trafficIsPartial && h("p", h("b.warn", "These counts are incomplete: the simulation ended early.")),
    kernel.stopped && h("div.problem", kernel.stopped.text),
    h("p", prose(`Counted by simulating ${kernel.trafficBasis}. A conflict is a pass over the banks beyond one for each phase of a ` +
      "warp's access. A sector is 32 bytes. TMA and wgmma make no passes of their own. Red is waste. Races are not looked for here.")),
    kernel.launches.map((launch, index) => [
      launchHeading(kernel, launch, index),
      table({ Line: 44, "Shared memory": 28, "Global memory": 28 }, kernel.traffic.filter((each) => each.launch === index), row),
    ]));
}
