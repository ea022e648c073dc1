// Each pass as a diff against the one before it.

/** Marks what differs between a removed line and the one that replaced it, if the two have much in common. */
function markChange(removed, added) {
  const [a, b] = [removed, added].map((row) => row.text.trimStart().match(/\w+|\W/g) ?? []);
  const most = Math.min(a.length, b.length);
  let [head, tail] = [0, 0];
  while (head < most && a[head] === b[head]) head++;
  while (head + tail < most && a.at(-1 - tail) === b.at(-1 - tail)) tail++;
  if (head + tail < most / 2) return;
  for (const [row, tokens] of [[removed, a], [added, b]]) {
    const from = (token) => row.text.length - tokens.slice(token).join("").length;
    row.changed = [from(head), from(tokens.length - tail)];
  }
}

/** Every row of a stage and of the one before it, in order. */
function diffRows(kernel, stage) {
  const previous = kernel.stages.slice(0, kernel.stages.indexOf(stage)).findLast((each) => each.rows);
  if (!previous) return irRows(kernel, stage);
  const rows = stage.diff.map(([before, after]) => {
    const [text, place] = kernel.lines[after === null ? previous.rows[before] : stage.rows[after]];
    if (after === null) return { label: "−", text, place, kind: "removed" };
    return before === null ? { label: `${after + 1} +`, text, place, kind: "added" } : { label: `${after + 1}  `, text, place };
  });
  const signs = rows.map((row) => row.kind?.[0] ?? " ").join("");
  for (const { index, 1: removed, 2: added } of signs.matchAll(/(r+)(a+)/g)) {
    if (removed.length !== added.length) continue;
    for (const at of sequence(removed.length, index)) markChange(rows[at], rows[at + removed.length]);
  }
  return rows;
}

function hunkRows(rows, hunks) {
  const gap = (skipped) => (skipped ? [{ label: "", text: `… ${plural(skipped, "unchanged line")}`, place: NO_PLACE, kind: "gap" }] : []);
  const shown = hunks.flatMap(([start, stop], index) => [...gap(start - (hunks[index - 1]?.[1] ?? 0)), ...rows.slice(start, stop)]);
  return [...shown, ...gap(rows.length - (hunks.at(-1)?.[1] ?? 0))];
}

function passesView(kernel) {
  const listing = new Listing("ir");
  const [title, summary, note] = [h("h2"), h("span.quiet"), h("p.purpose")];
  const diffs = kernel.stages.map((stage) => (stage.rows ? diffRows(kernel, stage) : []));
  const changes = diffs.map((rows) => rows.filter((row) => row.kind));
  let [shown, isWhole, chosen] = [0, false, NO_PLACE];

  function show(index) {
    const { name, purpose, milliseconds, hunks } = kernel.stages[(shown = index)];
    const rows = diffs.slice(0, index + 1).findLast((each) => each.length);
    const same = () => rows.filter((row) => row.kind !== "removed").map(({ text, place }, at) => ({ label: at + 1, text, place }));
    pressOnly(buttons, buttons[index]);
    buttons[index].scrollIntoView({ block: "nearest" });
    title.textContent = name;
    summary.textContent = index ? `${changes[index].length ? "" : "changed nothing, "}${milliseconds.toFixed(1)} ms` : "";
    note.replaceChildren(...prose(purpose));
    note.hidden = !purpose;
    listing.show(!hunks ? same() : isWhole ? rows : hunkRows(rows, hunks));
    listing.choose(chosen);
  }

  function step(direction) {
    const stops = sequence(buttons.length).filter((index) => !index || changes[index].length);
    show((direction > 0 ? stops.find((index) => index > shown) : stops.findLast((index) => index < shown)) ?? shown);
  }

  const buttons = kernel.stages.map((stage, index) => {
    const tally = (kind) => changes[index].filter((row) => row.kind === kind).length;
    return h(index && !changes[index].length ? "button.idle" : "button", { "data-pass": stage.name, onclick: () => show(index) },
      h("span.grow", stage.name),
      tally("added") > 0 && h("small.plus", `+${tally("added")}`),
      tally("removed") > 0 && h("small.minus", `−${tally("removed")}`));
  });
  const whole = toggle("choice", "Whole program", "Show the unchanged lines too", (pressed) => {
    isWhole = pressed;
    show(shown);
  });
  const detail = h("section.pane.grow",
    h("div.bar", title, summary, h("span.end"), whole,
      iconButton("←", "Previous pass", () => step(-1)), iconButton("→", "Next pass", () => step(1))),
    note, listing.element);
  show(0);
  return {
    element: [h("div.pane.menu", buttons), detail],
    step,
    showLaunch: (index) => scrollToLaunch(listing, kernel, index),
    choose(place, clicked) {
      listing.choose((chosen = place), clicked);
      buttons.forEach((button, index) =>
        button.classList.toggle("touched", place !== NO_PLACE && changes[index].some((row) => row.place === place)));
    },
  };
}
