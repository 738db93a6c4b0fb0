// The header, and where the time goes.

const SUBJECTS = { run: "One run", step: "One training step", token: "One token" };
const PHASES = ["forward", "backward", "update"];
const SLOWEST = 5;
/** Two measurements of a limit on a quiet machine differ by less. */
const STEADY_SPREAD = 0.15;

function showHeader() {
  document.title = `${report.model} · Benday report`;
  byId("subject").textContent = `Benday report · ${SUBJECTS[report.subject]}`;
  byId("model").textContent = report.model;
  byId("setting").textContent = report.setting;
  const copies = kernels.filter((kernel) => kernel.copy).length;
  const segments = report.segments > 1 ? `, ${report.segments} segments` : "";
  const used = percent(sum(kernels, "needed"), totalSeconds);
  const tiles = [
    [SUBJECTS[report.subject], duration(report.seconds), `${duration(totalSeconds)} in kernels`],
    ["Of the machine's limit", used, doubt() ? "in doubt: see below" : "arithmetic or memory"],
    ["Kernels", kernels.length, `${copies} ${copies === 1 ? "copy" : "copies"}${segments}`],
    ["Arena", bytes(memory.arena_bytes), `lower bound ${bytes(memory.lower_bound_bytes)}`],
    ["Weights", bytes(memory.weight_bytes), report.subject === "step" ? "with optimizer state" : "as loaded"],
  ];
  fill(byId("summary"), tiles.map(([term, value, note]) =>
    element("div", "", element("dt", "", term), element("dd", "", value, element("small", "", note)))));
  fill(byId("doubt"), doubt()).hidden = !doubt();
}

/** Why the shares of the limit are not to be trusted, if they are not. */
function doubt() {
  if (report.limits_spread > STEADY_SPREAD) {
    return `The limit was measured badly: two attempts differ by ${percent(report.limits_spread, 1)}. ` +
      "Make the report again on a quiet machine.";
  }
  const beating = kernels.filter((kernel) => kernel.beatsLimit);
  return sum(beating, "seconds") > totalSeconds / 2 ? aboveLimit(beating) : "";
}

function aboveLimit(beating) {
  return `${counted(beating.length, "kernel")} ran above the limit, which counts as 100%. Either the ` +
    "limit was measured badly, on a busy machine, or a cache, Winograd's method or 8-bit " +
    "products save some of the work that the model states.";
}

function groupedBy(key) {
  const groups = new Map();
  for (const kernel of kernels) {
    if (!groups.has(key(kernel))) groups.set(key(kernel), []);
    groups.get(key(kernel)).push(kernel);
  }
  return [...groups].map(([name, members]) =>
    ({ name, count: members.length, seconds: sum(members, "seconds"), needed: sum(members, "needed") }));
}

function timeRow(label, item, longest) {
  const figures = `${duration(item.seconds)} · ${percent(item.seconds, totalSeconds)}`;
  return element("li", "", element("span", "", label), element("span", "note", figures), timeBar(item, longest));
}

function groupRows(choice, groups) {
  return groups.map((group) => {
    const show = () => goTo({ [choice]: group.name }, "kernel-title");
    const label = [link(show, group.name), " ", element("span", "note", counted(group.count, "kernel"))];
    return timeRow(label, group, largest(groups, "seconds"));
  });
}

function showTime() {
  const slowestFirst = (a, b) => b.seconds - a.seconds;
  const kinds = groupedBy((kernel) => kernel.kind).sort(slowestFirst);
  const slowest = [...kernels].sort(slowestFirst).slice(0, SLOWEST);
  const phases = groupedBy((kernel) => kernel.phases[0])
    .filter((phase) => phase.name)
    .sort((a, b) => PHASES.indexOf(a.name) - PHASES.indexOf(b.name));
  const share = (item) => element("b", "", percent(item.seconds, totalSeconds));
  fill(byId("time-lead"), !kernels.length ? "The model runs no kernel." : [
    totalSeconds < report.seconds / 2 && [
      "Only ", element("b", "", percent(totalSeconds, report.seconds)),
      ` of the ${report.subject}'s time is in kernels: the rest is Python's, unless the machine was busy. Among the kernels: `,
    ],
    phases.length > 0 && [listed(phases.map((x) => [share(x), ` ${x.name}`])), ". "],
    share(kinds[0]), ` of the time is in ${counted(kinds[0].count, "kernel")} of the kind `,
    element("b", "", kinds[0].name), ". The slowest kernel takes ", share(slowest[0]), ".",
  ]);
  fill(byId("phases"), groupRows("phase", phases));
  byId("by-phase").hidden = !phases.length;
  fill(byId("kinds"), groupRows("kind", kinds));
  fill(byId("slowest"), slowest.map((kernel) => {
    const name = nameText(kernel.held[0]?.name ?? kernel.others[0] ?? "");
    const label = [kernelLink(kernel.index, `#${kernel.index} ${shortLabel(kernel, 2)}`), " ", name];
    return timeRow(label, kernel, slowest[0].seconds);
  }));
  const beating = kernels.filter((kernel) => kernel.beatsLimit);
  byId("limits").textContent =
    `Measured limits: ${giga(limits.flops, "GFLOP/s")}, and ${giga(limits.bandwidth, "GB/s")} for ` +
    `as much data as the model has. ${beating.length && doubt() !== aboveLimit(beating) ? aboveLimit(beating) : ""}`;
}
