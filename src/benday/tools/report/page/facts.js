"use strict";
// The report's facts, and what follows from them.

const report = JSON.parse(document.getElementById("data").textContent);
const { kernels, buffers, nodes, tensors, memory, limits } = report;

const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
const largest = (items, field) => items.reduce((most, item) => Math.max(most, item[field]), 0);

/** Text as a search compares it: "matmul+add " finds "MatMul + Add". */
const plain = (text) => text.toLowerCase().replace(/\s*\+\s*/g, "+").replace(/\s+/g, " ").trim();

const nodeNames = new Set(nodes.map((node) => node.name));
kernels.forEach((kernel, index) => {
  const [arithmetic, traffic] = [kernel.flops / limits.flops, kernel.bytes / limits.bandwidth];
  Object.assign(kernel, { index, held: [], reads: [], writes: [] });
  kernel.label = kernel.ops.map((op) => op.replace(/Inplace$/, "")).join(" + ");
  // Such as "loss": work that no node of the model asks for.
  kernel.others = kernel.nodes.filter((name) => !nodeNames.has(name));
  kernel.words = [kernel.label, ...kernel.others].map(plain);
  kernel.isArithmetic = arithmetic >= traffic;
  kernel.beatsLimit = Math.max(arithmetic, traffic) > kernel.seconds;
  kernel.needed = Math.min(Math.max(arithmetic, traffic), kernel.seconds);
});
buffers.forEach((buffer, index) => {
  const uses = buffer.tensors.map(([, how]) => how);
  const kind = ["inplace", "view"].find((how) => uses.includes(how)) ?? "owner";
  Object.assign(buffer, { index, kind, held: [] });
});
for (const tensor of tensors) {
  Object.assign(tensor, { plain: plain(tensor.name), consumers: [] });
  buffers[tensor.buffer]?.held.push(tensor);
  if (tensor.gradient_buffer !== null) buffers[tensor.gradient_buffer].gradientOf = tensor;
  for (const index of tensor.writers) kernels[index].writes.push(tensor);
  for (const index of tensor.readers) kernels[index].reads.push(tensor);
}
for (const node of nodes) {
  node.plain = plain(node.name);
  for (const index of node.kernels) kernels[index].held.push(node);
  for (const index of node.inputs) tensors[index].consumers.push(node);
  for (const index of node.outputs) tensors[index].producer = node;
}
// A kernel is known by its own nodes, not by the Loop around it or by one that it has absorbed.
const isOwn = (node) => node.fate === "computed" && !["If", "Loop", "Scan"].includes(node.operator);
for (const kernel of kernels) kernel.held.sort((a, b) => isOwn(b) - isOwn(a));
const totalSeconds = sum(kernels, "seconds");

/** The arena's live bytes during each kernel. */
const live = new Array(kernels.length + 1).fill(0);
for (const buffer of buffers) {
  live[buffer.first] += buffer.size;
  live[buffer.last + 1] -= buffer.size;
}
for (let index = 1; index < live.length; index++) live[index] += live[index - 1];
const peak = live.reduce((best, size, index) => (size > live[best] ? index : best), 0);

const aliveAt = (index) => buffers.filter(({ first, last }) => first <= index && index <= last);

/** The nodes, tensors and kernels that some text asks for. A whole name asks for nothing else. */
function search(text) {
  const query = plain(text);
  const named = [...nodes, ...tensors].filter((item) => item.plain.includes(query));
  const spelled = named.filter((item) => item.name === text.trim());
  const exact = spelled.length ? spelled : named.filter((item) => item.plain === query);
  const ofOperator = nodes.filter((node) => plain(node.operator) === query);
  const wanted = new Set([...(exact.length ? exact : named), ...ofOperator]);
  const hits = new Set();
  for (const item of wanted) {
    for (const index of item.kernels ?? [...item.writers, ...item.readers]) hits.add(index);
  }
  const hasWords = ({ words }) => words.some((word) => word.includes(query));
  for (const kernel of exact.length ? [] : kernels) {
    if (hasWords(kernel) || query === `#${kernel.index}`) hits.add(kernel.index);
  }
  return { query, exact, wanted, hits, items: [...new Set([...exact, ...ofOperator, ...named])] };
}
