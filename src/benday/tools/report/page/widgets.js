// Figures and small elements. Names come from the model, so they reach the page only as text nodes.

const byId = (id) => document.getElementById(id);

/** Children may be nested in arrays, and those that are false or absent are left out. */
function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) parent.append(child);
  return parent;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  return fill(made, children);
}

function scaled(value, step, units) {
  let index = 0;
  for (; value >= step && index < units.length - 1; index++) value /= step;
  return `${value >= 100 ? Math.round(value) : +value.toPrecision(3)}\u00a0${units[index]}`;
}
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB"]);
const duration = (value) => scaled(value * 1e6, 1000, ["µs", "ms", "s"]);
const giga = (value, unit) => scaled(value / 1e9, Infinity, [unit]);
const percent = (part, whole) =>
  (part > 0 && part < whole / 200 ? "<1%" : `${whole ? Math.round((100 * part) / whole) : 0}%`);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const tag = (text, strong) => element("span", strong ? "tag strong" : "tag", text);

/** "a, b and c". */
function listed(items) {
  const before = (index) => (index === 0 ? "" : index === items.length - 1 ? " and " : ", ");
  return items.map((item, index) => [before(index), item]);
}

function button(className, action, ...children) {
  const made = element("button", className, children);
  made.addEventListener("click", () => action(made));
  return made;
}

/** A link within the page. It has no `href`, which would keep a drag from selecting its text. */
function link(action, ...children) {
  const made = Object.assign(element("a", "", children), { tabIndex: 0 });
  made.setAttribute("role", "link");
  made.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    // The focus may move to a control, which would get this key too.
    event.preventDefault();
    action();
  });
  made.addEventListener("click", () => {
    const selection = getSelection();
    const endsDrag = !selection.isCollapsed && selection.containsNode(made, true);
    if (!endsDrag) action();
  });
  return made;
}

/** The first few, and a button that adds the rest. */
function several(items, show, most = 8) {
  if (items.length <= most + 1) return listed(items.map(show));
  const more = (some) => some.map((item) => [", ", show(item)]);
  const expand = (pressed) => {
    const rest = element("span", "", more(items.slice(most)));
    pressed.replaceWith(rest);
    rest.querySelector("a")?.focus({ preventScroll: true });
  };
  const label = `and ${items.length - most} more`;
  return [show(items[0]), more(items.slice(1, most)), button("quiet", expand, label)];
}

/** The text, with the part that a search has found marked. */
function marked(text, query) {
  if (!query) return text;
  const escaped = query.replace(/[\\^$.*?()[\]{}|]/g, "\\$&");
  const pattern = escaped.replace(/ /g, "\\s+").replace(/\+/g, "\\s*\\+\\s*");
  const found = new RegExp(pattern, "i").exec(text);
  if (!found) return text;
  const end = found.index + found[0].length;
  return [text.slice(0, found.index), element("mark", "", found[0]), text.slice(end)];
}

/** A name, which breaks after its slashes and dots if it must. What is copied of it is unchanged. */
function nameText(text, query) {
  const pieces = (part) => part.split(/(?<=.\/|\.(?=\D))/).map((piece, index) => [index > 0 && element("wbr"), piece]);
  const parts = [marked(text, query)].flat();
  return element("span", "name", parts.map((part) => (typeof part === "string" ? pieces(part) : part)));
}

function bar(className, share, ...children) {
  const made = element("span", className, children);
  made.style.width = `${100 * (share || 0)}%`;
  return made;
}

function timeBar({ seconds, needed }, longest) {
  return element("span", "bar", bar("taken", seconds / longest, bar("needed", needed / seconds)));
}

/** Pairs of a term and what is said of it. A term of which nothing is said is left out. */
function definitions(pairs) {
  const said = Object.entries(pairs).filter(([, value]) => value?.length);
  const rows = said.map(([term, value]) => [element("dt", "", term), element("dd", "", value)]);
  return element("dl", "facts", rows);
}

/** A button that shows and hides `panel`, which is filled when it is first shown. */
function disclosure(label, panel, contents, isOpen, onToggle) {
  const made = button("quiet", () => onToggle(show(panel.hidden)), label);
  function show(open) {
    if (open && !panel.firstChild) fill(panel, contents());
    panel.hidden = !open;
    made.setAttribute("aria-expanded", open);
    return open;
  }
  show(isOpen);
  return made;
}

/** Shows `items` in `list` a page at a time. More pages leave the earlier ones as they are. */
function paged(list, more, items, row, pageSize, onShown = () => {}) {
  function extend(count) {
    const start = list.children.length;
    for (const item of items.slice(start, start + count)) list.append(row(item));
    const isDone = list.children.length === items.length;
    if (isDone && document.activeElement === more) {
      list.children[start]?.querySelector("a, button")?.focus({ preventScroll: true });
    }
    more.hidden = isDone;
    onShown(list.children.length);
  }
  list.replaceChildren();
  more.onclick = () => extend(5 * pageSize);
  extend(pageSize);
}
