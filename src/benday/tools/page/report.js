"use strict";
// Names come from the model, so they reach the page only as text nodes.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const { kernels, buffers, memory, limits } = report;
const ROWS_AT_ONCE = 100;
const LINES_IN_TIP = 12;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function scaled(value, step, units) {
  let index = 0;
  for (; value >= step && index < units.length - 1; index++) value /= step;
  return `${value >= 100 ? Math.round(value) : +value.toPrecision(3)} ${units[index]}`;
}
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB"]);
const duration = (value) => scaled(value * 1e6, 1000, ["µs", "ms", "s"]);
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "");
const giga = (value, unit) => scaled(value / 1e9, Infinity, [unit]);
const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
const largest = (items, field) => items.reduce((most, item) => Math.max(most, item[field]), 0);

kernels.forEach((kernel, index) => {
  kernel.index = index;
  kernel.arithmetic = kernel.flops / limits.flops >= kernel.bytes / limits.bandwidth;
  kernel.needed = kernel.arithmetic ? kernel.flops / limits.flops : kernel.bytes / limits.bandwidth;
  kernel.words = [...kernel.ops, ...kernel.nodes];
});
for (const buffer of buffers) {
  const uses = buffer.tensors.map(([, how]) => how);
  buffer.kind = ["inplace", "view"].find((how) => uses.includes(how)) ?? "owner";
  for (const [name] of buffer.tensors) kernels[buffer.first]?.words.push(name);
}
const totalSeconds = sum(kernels, "seconds");

function showSummary() {
  document.title = `${report.model} · Benday report`;
  byId("model").textContent = report.model;
  byId("setting").textContent = report.setting;
  byId("limits").textContent =
    `Measured limits: ${giga(limits.flops, "GFLOP/s")}, and ${giga(limits.bandwidth, "GB/s")} ` +
    "for reading as much data as the model has. Data that stays in a cache can beat that.";
  const facts = {
    "One run": duration(report.seconds),
    "Of the machine's limit": percent(sum(kernels, "needed"), totalSeconds),
    Kernels: kernels.length,
    ...(report.segments > 1 && { Segments: report.segments }),
    Copies: kernels.filter((kernel) => kernel.copy).length,
    "Arena / lower bound": `${bytes(memory.arena_bytes)} / ${bytes(memory.lower_bound_bytes)}`,
    Weights: bytes(memory.weight_bytes),
  };
  for (const [term, value] of Object.entries(facts)) {
    byId("summary").append(element("div", "", element("dt", "", term), element("dd", "", value)));
  }
}

// The tables.

function timeRow(leading, figures, { seconds, needed }, longest) {
  const inner = element("div", "needed");
  inner.style.width = percent(Math.min(needed, seconds), seconds);
  const outer = element("div", "taken", inner);
  outer.style.width = `${(100 * seconds) / longest}%`;
  const cells = [...figures, percent(needed, seconds)].map((text) => element("td", "number", text));
  return element("tr", "", ...leading, ...cells, element("td", "bars", outer));
}

function showKinds() {
  const members = new Map();
  for (const kernel of kernels) {
    if (!members.has(kernel.kind)) members.set(kernel.kind, []);
    members.get(kernel.kind).push(kernel);
  }
  const kinds = [...members]
    .map(([name, group]) => {
      return { name, count: group.length, seconds: sum(group, "seconds"), needed: sum(group, "needed") };
    })
    .sort((a, b) => b.seconds - a.seconds);
  for (const kind of kinds) {
    const figures = [kind.count, duration(kind.seconds), percent(kind.seconds, totalSeconds)];
    byId("kinds").append(timeRow([element("td", "", kind.name)], figures, kind, kinds[0].seconds));
  }
}

function kernelRow(kernel, longest) {
  const [first = "", ...others] = kernel.nodes;
  const nodes = others.length
    ? element("details", "nodes", element("summary", "", `${first} and ${others.length} more`),
      ...others.map((name) => element("div", "", name)))
    : element("div", "nodes", first);
  const ops = kernel.ops.map((op) => op.replace(/Inplace$/, "")).join(" + ");
  const about = element("td", "", element("b", "", ops), nodes, element("div", "note", kernel.why));
  const [work, unit] = kernel.arithmetic ? [kernel.flops, "GFLOP/s"] : [kernel.bytes, "GB/s"];
  const figures = [duration(kernel.seconds), kernel.seconds ? giga(work / kernel.seconds, unit) : ""];
  return timeRow([element("td", "number", kernel.index), about], figures, kernel, longest);
}

const FILTERS = {
  all: () => true,
  fused: (kernel) => kernel.ops.length > 1,
  copies: (kernel) => kernel.copy,
};
let chosenBuffer = null;
let shownRows = 0;

function showKernels(rows = ROWS_AT_ONCE) {
  const query = byId("search").value.toLowerCase();
  const { first = 0, last = Infinity } = chosenBuffer ?? {};
  const matches = kernels
    .slice(first, last + 1)
    .filter(FILTERS[byId("filter").value])
    .filter((kernel) => kernel.words.some((word) => word.toLowerCase().includes(query)));
  if (byId("order").value === "time") matches.sort((a, b) => b.seconds - a.seconds);
  const longest = largest(kernels, "seconds");
  shownRows = Math.min(rows, matches.length);
  byId("kernels").replaceChildren(...matches.slice(0, rows).map((one) => kernelRow(one, longest)));
  const scope = chosenBuffer ? ` while ${chosenBuffer.tensors[0]?.[0] ?? "the buffer"} lives` : "";
  byId("count").textContent = `${shownRows} of ${matches.length}${scope}`;
  byId("more").hidden = shownRows === matches.length;
}

for (const id of ["search", "filter", "order"]) {
  byId(id).addEventListener("input", () => {
    chosenBuffer = null;
    showKernels();
  });
}
byId("more").addEventListener("click", () => showKernels(shownRows + 5 * ROWS_AT_ONCE));

// The arena. A canvas stays quick with many thousands of buffers.

const canvas = byId("arena");
const MARGIN = { left: 76, right: 8, top: 12, bottom: 24 };
const wholeRun = [0, Math.max(1, kernels.length)];
let ceiling = Math.max(1, memory.arena_bytes);
let [start, end] = wholeRun;
let dragFrom = null;

const live = new Array(wholeRun[1] + 1).fill(0);
for (const buffer of buffers) {
  live[buffer.first] += buffer.size;
  live[buffer.last + 1] -= buffer.size;
}
for (let index = 1; index < live.length; index++) live[index] += live[index - 1];

const plotWidth = () => canvas.clientWidth - MARGIN.left - MARGIN.right;
const plotHeight = () => canvas.clientHeight - MARGIN.top - MARGIN.bottom;
const positionAt = (x) => start + ((x - MARGIN.left) / plotWidth()) * (end - start);

function bufferAt({ offsetX, offsetY }) {
  const position = Math.floor(positionAt(offsetX));
  const offset = (1 - (offsetY - MARGIN.top) / plotHeight()) * ceiling;
  // A small buffer is thinner than the pointer, so the nearest within two pixels counts.
  let [nearest, distance] = [null, (2 * ceiling) / plotHeight()];
  for (const buffer of buffers) {
    const gap = Math.max(buffer.offset - offset, offset - buffer.offset - buffer.size);
    if (buffer.first <= position && position <= buffer.last && gap < distance) {
      [nearest, distance] = [buffer, gap];
    }
  }
  return nearest;
}

function drawArena(pointed = null, dragTo = null) {
  const [width, height] = [plotWidth(), plotHeight()];
  const toX = (position) => MARGIN.left + ((position - start) / (end - start)) * width;
  const toY = (offset) => MARGIN.top + (1 - offset / ceiling) * height;
  const box = ({ first, last, offset, size }) => [
    toX(first), toY(offset + size),
    Math.max(1, toX(last + 1) - toX(first)), Math.max(1, toY(offset) - toY(offset + size)),
  ];
  const style = getComputedStyle(canvas);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);

  pen.font = "12px system-ui, sans-serif";
  pen.fillStyle = colour("faint");
  pen.textAlign = "right";
  for (const part of [0, 0.25, 0.5, 0.75, 1]) {
    pen.fillText(bytes(Math.floor(part * ceiling)), MARGIN.left - 8, toY(part * ceiling) + 4);
  }
  pen.fillText("kernel", MARGIN.left - 14, toY(0) + 18);
  pen.textAlign = "center";
  const tick = Math.ceil((end - start) / (width / 90));
  for (let index = start; index < end; index += tick) pen.fillText(index, toX(index + 0.5), toY(0) + 18);

  pen.beginPath();
  pen.rect(MARGIN.left, MARGIN.top - 2, width, height + 2);
  pen.clip();
  pen.fillStyle = colour("panel");
  pen.fill();
  pen.strokeStyle = colour("paper");
  const fills = { owner: colour("owner"), view: colour("view"), inplace: colour("inplace") };
  for (const buffer of buffers) {
    const rectangle = box(buffer);
    pen.fillStyle = fills[buffer.kind];
    pen.fillRect(...rectangle);
    if (rectangle[2] > 3 && rectangle[3] > 3) pen.strokeRect(...rectangle);
  }

  pen.strokeStyle = colour("ink");
  pen.beginPath();
  for (let index = start; index < end; index++) {
    pen.lineTo(toX(index), toY(live[index]));
    pen.lineTo(toX(index + 1), toY(live[index]));
  }
  pen.stroke();
  pen.lineWidth = 2;
  for (const buffer of [pointed, chosenBuffer]) if (buffer) pen.strokeRect(...box(buffer));

  pen.strokeStyle = colour("bound");
  pen.setLineDash([6, 4]);
  pen.beginPath();
  pen.moveTo(toX(start), toY(memory.lower_bound_bytes));
  pen.lineTo(toX(end), toY(memory.lower_bound_bytes));
  pen.stroke();

  if (dragTo !== null) {
    pen.fillStyle = "#8885";
    pen.fillRect(dragFrom, MARGIN.top, dragTo - dragFrom, height);
  }
}

function showTip(buffer, { clientX, clientY }) {
  const tip = byId("tip");
  tip.hidden = !buffer;
  if (!buffer) return;
  const { size, offset, first, last, tensors } = buffer;
  const roles = { owner: "", view: "view: ", inplace: "in place: " };
  const lines = tensors.slice(0, LINES_IN_TIP).map(([name, how]) => roles[how] + name);
  if (tensors.length > LINES_IN_TIP) lines.push(`and ${tensors.length - LINES_IN_TIP} more`);
  const writer = kernels[first]?.nodes.at(-1);
  tip.replaceChildren(
    element("b", "", `${bytes(size)} at ${bytes(offset)}, kernels ${first} to ${last}`),
    element("div", "", writer ? `Lives from ${writer}` : ""),
    ...lines.map((line) => element("div", "nodes", line)),
  );
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(0, Math.min(clientY + 14, innerHeight - tip.offsetHeight))}px`;
}

function zoom(from, to) {
  start = Math.min(Math.max(0, Math.floor(from)), wholeRun[1] - 1);
  end = Math.max(Math.min(wholeRun[1], Math.ceil(to)), start + 1);
  ceiling = buffers
    .filter(({ first, last }) => first < end && last >= start)
    .reduce((top, { offset, size }) => Math.max(top, offset + size), 1);
  byId("unzoom").hidden = end - start === wholeRun[1];
  drawArena();
}

canvas.addEventListener("pointerdown", (event) => {
  dragFrom = event.offsetX;
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("pointermove", (event) => {
  const pointed = dragFrom === null ? bufferAt(event) : null;
  drawArena(pointed, dragFrom === null ? null : event.offsetX);
  showTip(pointed, event);
});
canvas.addEventListener("pointerup", (event) => {
  if (dragFrom === null) return;
  const [from, to] = [dragFrom, event.offsetX].sort((a, b) => a - b);
  dragFrom = null;
  if (to - from > 5) return zoom(positionAt(from), positionAt(to));
  chosenBuffer = bufferAt(event);
  drawArena();
  showKernels();
  if (chosenBuffer) byId("kernel-section").scrollIntoView();
});
canvas.addEventListener("pointerleave", (event) => {
  dragFrom = null;
  drawArena();
  showTip(null, event);
});
byId("unzoom").addEventListener("click", () => zoom(...wholeRun));
addEventListener("resize", () => drawArena());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawArena());

showSummary();
showKinds();
showKernels();
drawArena();
