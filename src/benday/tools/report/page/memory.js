// The arena, and what is alive in it. A canvas stays quick with many thousands of buffers.

const canvas = byId("arena");
const MARGIN = { left: 62, right: 8, top: 22, bottom: 22 };
const LEAST_DRAG = 6;
const openBuffers = new Set();
let [start, end] = [0, kernels.length];
let ceiling = memory.arena_bytes;
let dragFrom = null;

const moment = () => chosen("moment", kernels)?.index ?? peak;

/** The model's tensor that a buffer holds during a kernel: the last that was written there. */
function resident(buffer, index) {
  const written = (tensor) => tensor.writers.findLast((writer) => writer <= index) ?? -1;
  const stored = buffer.held.filter((tensor) => tensor.fate === "stored" && written(tensor) >= 0);
  return stored.reduce((latest, tensor) => (written(tensor) > written(latest) ? tensor : latest), stored[0]);
}

/** Some words, and the tensor or node that they lead up to. The model names only some buffers. */
function purpose(buffer, index) {
  const tensor = resident(buffer, index);
  if (tensor) return ["", tensor];
  if (buffer.gradientOf) return ["for the gradient of ", buffer.gradientOf];
  const kernel = kernels[buffer.first];
  const what = kernel.phases[0] === "backward" ? "backward intermediate" : "intermediate";
  if (kernel.held.length) return [`${what} of `, kernel.held.findLast(isOwn) ?? kernel.held.at(-1)];
  return [`${what} of ${kernel.others.at(-1) ?? `kernel ${kernel.index}`}`];
}

function bufferName(buffer, index = buffer.first) {
  const [words, item] = purpose(buffer, index);
  return words + (item?.name ?? "");
}

function bufferRow(buffer, index, largestSize) {
  const tensor = resident(buffer, index);
  const [words, item] = purpose(buffer, index);
  const isChosen = buffer === chosen("buffer", buffers);
  const panel = element("div", "");
  const details = () => definitions({
    Size: `${buffer.size.toLocaleString("en")} bytes, at offset ${buffer.offset.toLocaleString("en")}`,
    Tensors: buffer.held.map((each) => element("div", "", nameLink(each), " ",
      element("span", "note", each.type, each.fate === "view" && ", a view"))),
  });
  const keep = (open) => (open ? openBuffers.add(buffer) : openBuffers.delete(buffer));
  const pick = button("quiet", () => choose({ buffer: state.buffer === `${buffer.index}` ? "" : buffer.index }), "Choose");
  pick.title = "List only the kernels during which it lives";
  pick.setAttribute("aria-pressed", isChosen);
  const row = element("li", isChosen ? "chosen" : "",
    element("div", "", element("b", "", bytes(buffer.size)), " ",
      words, item && nameLink(item)),
    element("span", "bar", bar(buffer.kind, buffer.size / largestSize)),
    element("p", "controls",
      element("span", "note", tensor && `${tensor.type}, `, "kernels ", kernelLink(buffer.first), " to ", kernelLink(buffer.last)),
      disclosure(buffer.held.length > 1 ? `${buffer.held.length} tensors` : "Details", panel, details, openBuffers.has(buffer), keep),
      pick),
    panel);
  return Object.assign(row, { buffer, pick });
}

function showAlive() {
  const index = moment();
  const alive = aliveAt(index).sort((a, b) => b.size - a.size);
  const where = index === peak ? `At the peak, kernel ${index}` : `At kernel ${index}`;
  const title = `${where}: ${bytes(live[index])} in ${counted(alive.length, "buffer")}`;
  byId("alive-title").textContent = title;
  byId("moment").value = index;
  byId("moment").setAttribute("aria-valuetext", title);
  byId("to-peak").setAttribute("aria-disabled", index === peak);
  fill(byId("alive"), alive.map((buffer) => bufferRow(buffer, index, alive[0].size)));
  if (index < start || index >= end) zoomAround(index, end - start);
}

function showChosenBuffer() {
  for (const row of byId("alive").children) {
    const isChosen = row.buffer === chosen("buffer", buffers);
    row.classList.toggle("chosen", isChosen);
    row.pick.setAttribute("aria-pressed", isChosen);
  }
}

const plotWidth = () => canvas.clientWidth - MARGIN.left - MARGIN.right;
const plotHeight = () => canvas.clientHeight - MARGIN.top - MARGIN.bottom;
const positionAt = (x) => start + ((x - MARGIN.left) / plotWidth()) * (end - start);
const kernelAt = (x) => Math.min(Math.max(Math.floor(positionAt(x)), start), end - 1);

function bufferAt({ offsetX, offsetY }) {
  const offset = (1 - (offsetY - MARGIN.top) / plotHeight()) * ceiling;
  // A small buffer is thinner than the pointer, so the nearest within three pixels counts.
  let [nearest, distance] = [null, (3 * ceiling) / plotHeight()];
  for (const buffer of aliveAt(kernelAt(offsetX))) {
    const gap = Math.max(buffer.offset - offset, offset - buffer.offset - buffer.size);
    if (gap < distance) [nearest, distance] = [buffer, gap];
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

  pen.font = "11px system-ui, sans-serif";
  pen.fillStyle = colour("faint");
  pen.textAlign = "right";
  for (const part of [0, 0.25, 0.5, 0.75, 1]) {
    pen.fillText(bytes(Math.floor(part * ceiling)), MARGIN.left - 6, toY(part * ceiling) + 4);
  }
  pen.fillText("kernel", MARGIN.left - 14, toY(0) + 17);
  pen.textAlign = "center";
  const tick = roundedUp((end - start) / (width / 60));
  for (let index = Math.ceil(start / tick) * tick; index < end; index += tick) {
    pen.fillText(index, Math.min(toX(index + 0.5), canvas.clientWidth - 14), toY(0) + 17);
  }
  if (start <= peak && peak < end) {
    const x = toX(peak + 0.5);
    const isLeft = x < MARGIN.left + width / 2;
    pen.font = "bold 12px system-ui, sans-serif";
    pen.fillStyle = colour("peak");
    pen.fillText("▼", x, MARGIN.top - 5);
    pen.textAlign = isLeft ? "left" : "right";
    pen.fillText(`peak, ${bytes(live[peak])}`, x + (isLeft ? 10 : -10), MARGIN.top - 6);
  }

  pen.beginPath();
  pen.rect(MARGIN.left, MARGIN.top - 1, width, height + 1);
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
  for (const buffer of [pointed, chosen("buffer", buffers)]) if (buffer) pen.strokeRect(...box(buffer));
  pen.fillStyle = colour(moment() === peak ? "peak" : "accent");
  pen.fillRect(toX(moment() + 0.5) - 1, MARGIN.top, 2, height);
  if (dragTo !== null) {
    pen.fillStyle = "#8885";
    pen.fillRect(dragFrom, MARGIN.top, dragTo - dragFrom, height);
  }
}

/** To 1, 2, 5, 10, 20 and so on. */
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= value);
}

function showTip(buffer, { offsetX, clientX, clientY }) {
  const tip = byId("tip");
  tip.hidden = !buffer;
  if (!buffer) return;
  fill(tip,
    element("b", "", `${bytes(buffer.size)}, kernels ${buffer.first} to ${buffer.last}`),
    element("div", "name", bufferName(buffer, kernelAt(offsetX))));
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(0, Math.min(clientY + 14, innerHeight - tip.offsetHeight))}px`;
}

function zoom(from, to) {
  start = Math.min(Math.max(0, Math.floor(from)), kernels.length - 1);
  end = Math.max(Math.min(kernels.length, Math.ceil(to)), start + 1);
  ceiling = buffers
    .filter(({ first, last }) => first < end && last >= start)
    .reduce((top, { offset, size }) => Math.max(top, offset + size), 0) || memory.arena_bytes;
  byId("unzoom").setAttribute("aria-disabled", end - start === kernels.length);
  canvas.setAttribute("aria-label",
    `Buffers by lifetime and offset, for kernels ${start} to ${end - 1}. The list that follows has them all.`);
  drawArena();
}

function zoomAround(index, span) {
  const from = Math.max(0, Math.min(index - Math.floor(span / 2), kernels.length - span));
  zoom(from, from + span);
}

function pickAt(event) {
  const buffer = bufferAt(event);
  choose({ moment: kernelAt(event.offsetX), ...(buffer && { buffer: buffer.index }) });
  const row = [...byId("alive").children].find((each) => each.buffer === buffer);
  if (row) byId("alive").scrollTop = row.offsetTop;
}

function listenToArena() {
  canvas.addEventListener("pointerdown", (event) => {
    // On a Mac, a click with Control is a right-click.
    if (event.button !== 0 || event.ctrlKey) return;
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
    if (to - from < LEAST_DRAG) pickAt(event);
    else zoom(positionAt(from), positionAt(to));
  });
  canvas.addEventListener("pointerleave", (event) => {
    dragFrom = null;
    drawArena();
    showTip(null, event);
  });
  byId("moment").addEventListener("input", ({ target }) => choose({ moment: target.value }, { soon: true }));
  byId("moment").addEventListener("blur", save);
  byId("to-peak").addEventListener("click", () => choose({ moment: "" }));
  byId("zoom-in").addEventListener("click", () => zoomAround(moment(), Math.ceil((end - start) / 3)));
  byId("unzoom").addEventListener("click", () => zoom(0, kernels.length));
  addEventListener("resize", () => drawArena());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawArena());
}

function showMemory() {
  if (!memory.arena_bytes) {
    byId("memory").hidden = true;
    byId("memory-lead").textContent =
      "This model needs no arena: its kernels write nothing but its outputs and its weights.";
    return;
  }
  const [kernel, alive] = [kernels[peak], aliveAt(peak)];
  fill(byId("memory-lead"),
    "The peak is ", element("b", "", bytes(live[peak])), ` in ${counted(alive.length, "buffer")}, during `,
    kernelLinks([peak]), kernel.phases.length > 0 && ` of the ${kernel.phases[0]} phase`,
    kernel.held.length > 0 && [", for ", nameLink(kernel.held[0])], ".");
  byId("moment").max = kernels.length - 1;
  listenToArena();
  zoom(0, kernels.length);
  watch(["moment"], showAlive);
  watch(["buffer"], showChosenBuffer);
  watch(["moment", "buffer"], drawArena);
}
