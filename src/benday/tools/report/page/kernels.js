// The list of kernels, and its filters.

const ROWS_AT_ONCE = 50;
const OPS_IN_ROW = 8;
const SELECTIONS = { fused: (kernel) => kernel.ops.length > 1, copies: (kernel) => kernel.copy };
const longestKernel = largest(kernels, "seconds");
const openKernels = new Set();

/** Each filter that is set: the choice that holds it, what it is called, and its test. */
function activeFilters() {
  const buffer = chosen("buffer", buffers);
  return [
    found && ["search", `Search: ${state.search.trim()}`, ({ index }) => found.hits.has(index)],
    Object.hasOwn(SELECTIONS, state.filter) && ["filter", `Only ${state.filter}`, SELECTIONS[state.filter]],
    state.kind && ["kind", `Kind: ${state.kind}`, ({ kind }) => kind === state.kind],
    state.phase && ["phase", `Phase: ${state.phase}`, ({ phases }) => phases[0] === state.phase],
    buffer && ["buffer", `While alive: ${bufferName(buffer)}`, ({ index }) => buffer.first <= index && index <= buffer.last],
  ].filter(Boolean);
}

function kernelDetails(kernel) {
  const line = (item, note) => element("div", "", nameLink(item), " ", element("span", "note", note));
  const lines = (items) => items.map((item) => line(item, item.type));
  const isFused = (tensor) => tensor.fate === "fused";
  const other = (name) => element("div", "", nameText(name));
  const work = [kernel.flops > 0 && scaled(kernel.flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP"]),
    `${bytes(kernel.bytes)} read and written`, kernel.launches !== 1 && `launched ${kernel.launches} times`];
  return definitions({
    Ops: shortLabel(kernel, OPS_IN_ROW) !== kernel.label && kernel.label,
    Why: kernel.why,
    Nodes: [...kernel.held.map((node) => line(node, node.operator)), ...kernel.others.map(other)],
    Reads: lines(kernel.reads.filter((tensor) => !kernel.writes.includes(tensor) || !isFused(tensor))),
    Writes: lines(kernel.writes.filter((tensor) => !isFused(tensor))),
    "Never stored": lines(kernel.writes.filter(isFused)),
    Work: work.filter(Boolean).join(", "),
  });
}

function kernelFigures(kernel) {
  if (!kernel.launches) return element("span", "figures", "not run");
  const [work, unit] = kernel.isArithmetic ? [kernel.flops, "GFLOP/s"] : [kernel.bytes, "GB/s"];
  const isRated = work > 0 && kernel.seconds > 0;
  const share = kernel.beatsLimit ? "above" : percent(kernel.needed, kernel.seconds);
  return element("span", "figures",
    element("b", "", duration(kernel.seconds)),
    element("span", "", isRated && giga(work / kernel.seconds, unit)),
    element("span", "", isRated && [share, element("span", "unit", kernel.beatsLimit ? " the limit" : " of the limit")]));
}

/** What the search has found in a kernel, beyond its ops and the name that its row shows anyway. */
function kernelHits(kernel) {
  const hit = (role, name) => element("div", "hit", element("span", "note", `${role} `), name);
  const among = (role, items) => items.filter((item) => found.wanted.has(item)).map((item) => hit(role, nameLink(item, true)));
  const others = kernel.others.slice(kernel.held.length ? 0 : 1).filter((name) => plain(name).includes(found.query));
  return [
    among("holds", kernel.held.slice(1)),
    others.map((name) => hit("holds", nameText(name, found.query))),
    among("writes", kernel.writes.filter((tensor) => tensor.fate !== "fused")),
    among("never stores", kernel.writes.filter((tensor) => tensor.fate === "fused")),
    among("reads", kernel.reads.filter((tensor) => !kernel.writes.includes(tensor))),
  ];
}

function kernelRow(kernel, isPinned = false) {
  // The chosen kernel is not drawn again when the search changes.
  const query = !isPinned && found?.query;
  const [first] = kernel.held;
  const label = query && kernel.words[0].includes(query) ? kernel.label : shortLabel(kernel, OPS_IN_ROW);
  const count = kernel.held.length + kernel.others.length;
  const panel = element("div", "details");
  const keep = (open) => (open ? openKernels.add(kernel) : openKernels.delete(kernel));
  const isOpen = isPinned || openKernels.has(kernel);
  return element(isPinned ? "div" : "li", "kernel",
    element("span", "", `#${kernel.index}`),
    element("div", "",
      element("p", "controls", element("b", "", marked(label, query)), tag(kernel.kind),
        kernel.phases.map((phase) => tag(phase)), kernel.index === peak && live[peak] > 0 && tag("peak of memory", true)),
      element("div", "controls",
        first ? nameLink(first, query && found.wanted.has(first)) : nameText(kernel.others[0] ?? "", query),
        disclosure(count > 1 ? `and ${count - 1} more` : "Details", panel, () => kernelDetails(kernel), isOpen, keep)),
      query && kernelHits(kernel)),
    kernelFigures(kernel), timeBar(kernel, longestKernel), panel);
}

function whyNoKernels(filters) {
  if (filters.length > 1) return "No kernel passes all of these filters. Clear one to see more.";
  if (found?.wanted.size) return "No kernel holds, reads or writes that. The answer above says what became of it.";
  return found ? "No kernel has such ops." : "There is no such kernel.";
}

function showKernels() {
  const filters = activeFilters();
  const matches = kernels.filter((kernel) => filters.every(([, , test]) => test(kernel)));
  if (state.order !== "run") matches.sort((a, b) => b.seconds - a.seconds);
  fill(byId("filters"), filters.map(([choice, label]) => {
    const clear = () => {
      choose({ [choice]: "" });
      (byId("filters").firstChild ?? byId("order")).focus({ preventScroll: true });
    };
    const chip = button("", clear, `${label} ✕`);
    chip.setAttribute("aria-label", `Clear the filter. ${label}`);
    return chip;
  }));
  fill(byId("no-kernels"), whyNoKernels(filters)).hidden = matches.length > 0;
  const share = `${percent(sum(matches, "seconds"), totalSeconds)} of the time`;
  paged(byId("kernels"), byId("more"), matches, (kernel) => kernelRow(kernel), ROWS_AT_ONCE, (shown) => {
    const some = filters.length ? `${matches.length} of ${counted(kernels.length, "kernel")}, ${share}` : counted(kernels.length, "kernel");
    byId("count").textContent = shown < matches.length ? `${some}; ${shown} shown` : some;
  });
}

/** It stands above the list, so that no filter hides it and none has to be dropped. */
function showChosenKernel() {
  const kernel = chosen("kernel", kernels);
  const close = () => {
    choose({ kernel: "" });
    byId("kernel-title").focus({ preventScroll: true });
  };
  fill(byId("chosen"), kernel && [kernelRow(kernel, true), element("p", "controls",
    memory.arena_bytes > 0 && button("", () => goTo({ moment: kernel.index }, "alive"), "What is alive here"),
    button("", close, "Close"))]).hidden = !kernel;
}
