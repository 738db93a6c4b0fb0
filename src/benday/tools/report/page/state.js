// What the reader has chosen. It is kept in the address, so it outlasts leaving the page.

const CHOICES = ["search", "fate", "filter", "order", "kind", "phase", "buffer", "kernel", "moment"];
const state = {};
const watchers = [];
let found = null;
let saving = 0;

/** `draw` runs at the start, and whenever one of these choices changes. */
const watch = (choices, draw) => watchers.push({ choices, draw });

function apply(changes) {
  const changed = Object.keys(changes).filter((name) => state[name] !== String(changes[name]));
  for (const name of changed) state[name] = String(changes[name]);
  if (changed.includes("search")) found = plain(state.search) ? search(state.search) : null;
  for (const { choices, draw } of watchers) if (choices.some((x) => changed.includes(x))) draw();
}

const address = () => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`;

function save() {
  clearTimeout(saving);
  saving = 0;
  history.replaceState(null, "", address());
}

/** Browsers refuse many changes of the address in a row, which a dragged slider would make. */
function choose(changes, { soon = false } = {}) {
  apply(changes);
  if (soon) saving ||= setTimeout(save, 400);
  else save();
}

/** As a link would: the browser's Back undoes it. */
function goTo(changes, target, view = target) {
  save();
  history.pushState(null, "", address());
  choose(changes);
  byId(view).scrollIntoView();
  byId(target).focus({ preventScroll: true });
}

function restore() {
  const saved = new URLSearchParams(location.hash.slice(1));
  apply(Object.fromEntries(CHOICES.map((name) => [name, saved.get(name) ?? ""])));
}

/** The item that a choice numbers. An address may be that of another report. */
const chosen = (name, items) => (/^\d+$/.test(state[name]) ? items[state[name]] : undefined);

const kernelLink = (index, ...label) =>
  link(() => goTo({ kernel: index }, "chosen", "kernel-section"), label.length ? label : index);

/** "kernels 1, 2 and 3". */
const kernelLinks = (indices) => [
  indices.length === 1 ? "kernel " : "kernels ",
  several(indices, (index) => kernelLink(index, indices.length > 3 ? index : titled(index))),
];
const titled = (index) => `${index} (${shortLabel(kernels[index])})`;

function shortLabel({ label }, most = 3) {
  const ops = label.split(" + ");
  return ops.length > most + 1 ? `${ops.slice(0, most).join(" + ")} + ${ops.length - most} more` : label;
}

/** The name of a node or a tensor, which leads to what became of it. */
function nameLink(item, isHit = false) {
  const name = nameText(item.name, isHit && found.query);
  return link(() => goTo({ search: item.name, fate: "" }, "search", "answer-section"), name);
}
