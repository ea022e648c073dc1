// The view of time: the timeline, the findings, each role's time by line, and the schedule.

const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

/** For each role that spends time on a line, one sentence that says how. */
function timeOn(kernel, place) {
  const { launches, sorts } = kernel.time ?? { launches: [] };
  return launches.flatMap((launch) => Object.entries(launch.shares)).flatMap(([role, parts]) => {
    const texts = parts.filter(([number]) => sorts[number].places.includes(place)).map(([number, share]) => {
      const { kind, places, cause } = sorts[number];
      const others = places.length > 1 ? ` with ${plural(places.length - 1, "other line")}` : "";
      return `${percent(share)} ${kind === "wait" ? `waiting for line ${lineOf(kernel, cause)}` : kind + others}`;
    });
    return texts.length ? [`${role}: ${texts.join(", ")}`] : [];
  });
}

function sharesTable(kernel, role, parts) {
  const records = parts.map(([number, share]) => ({ ...kernel.time.sorts[number], share }));
  return table({ [role]: 37, "": 63 }, records, ({ kind, share, places, cause, reason }) => [
    [swatch(kind), h("b", percent(share)), ` ${kind}`],
    [
      link(kernel, places[0]),
      kind === "wait" && h("div.quiet", `for line ${lineOf(kernel, cause)}${reason && ": "}`, prose(reason)),
      places.length > 1 && h("div.quiet", `with ${places.slice(1).map((place) => lineOf(kernel, place)).sort((a, b) => a - b).join(", ")}`),
    ],
  ]);
}

function findingsPart(kernel) {
  const { findings, prediction, problem } = kernel.time;
  if (!prediction) return h("p", prose(`No time is predicted: ${problem}. \`kernel.report(path, *args)\` takes a call's arguments, and \`glasstile report\` takes \`--size\`.`));
  const row = (each) => [
    [h("div", h("b.warn", each.code)), h("span.quiet", each.microseconds ? `about ${count(+each.microseconds.toPrecision(2))} us` : "cost not predicted")],
    [h("div", prose(each.message)), h("div.quiet", "fix: ", prose(each.fix))],
    each.places.map((place) => link(kernel, place)),
  ];
  return [
    h("h3", "Findings"), h("pre", prediction),
    findings.length ? h("div.findings", table({ Finding: 20, What: 48, Where: 32 }, findings, row)) : h("p", "The model finds nothing that costs much of the time."),
  ];
}

function schedulePart(kernel) {
  const loop = ({ place, traits, steps }) => {
    const stages = 1 + largest(steps.map((each) => each.stage));
    const row = (each) => [
      String(each.order), each.role,
      h("span.stages", { title: `stage ${each.stage}` }, sequence(stages).map((stage) => h(stage === each.stage ? "i.on" : "i")), ` ${each.stage}`),
      link(kernel, each.place),
    ];
    return h("div.schedule", link(kernel, place), h("div.quiet", [plural(stages, "stage"), ...traits].join(", ")), table({ Order: 9, Role: 14, Stage: 25, Line: 52 }, steps, row));
  };
  const legend = "The steps of one trip, in their order. A step of stage s works for the iteration s behind that of stage 0.";
  return [h("h3", "Schedule"), h("p", kernel.schedule.length ? legend : "No loop is pipelined."), kernel.schedule.map(loop)];
}

function timeView(kernel) {
  const { time } = kernel;
  const chart = time?.launches.some((launch) => launch.blocks.length) && new TimelineChart(kernel);
  const view = sheet(
    !time && h("p", prose("No time was predicted for this page. `kernel.report(path, *args)` does that for the variant that a call launches.")),
    time?.title && [h("p.headline", h("b", time.title)), chart && chart.element, time.notes.map((each) => h("p.note", prose(`Note: ${each}.`)))],
    time && findingsPart(kernel),
    time?.launches.map((launch, index) => [
      h("h3", `Each role's time, ${time.measured ? "measured" : "predicted"}${time.launches.length > 1 ? `, in launch ${index}: ${launch.name}` : ""}`),
      h("div.shares", Object.entries(launch.shares).map(([role, parts]) => sharesTable(kernel, role, parts))),
    ]),
    schedulePart(kernel));
  if (!chart) return view;
  return {
    element: view.element,
    choose(place, clicked) {
      if (!chart.widthPixels) chart.draw();
      chart.choose(place);
      chart.reveal(place);
      view.choose(place, chart.chart.querySelector(".chosen, .awaits") ? chart.element : clicked); // stay with the picture
      chart.choose(place);
    },
    step: (direction) => chart.move(chart.first + (direction * chart.cycles) / 2),
    showLaunch(index) {
      const found = chart.choices.findIndex((each) => each.index === index);
      if (found >= 0) chart.show(found);
      chart.element.scrollIntoView({ block: "nearest" });
    },
  };
}
