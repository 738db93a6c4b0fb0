// What became of a node or a tensor, in sentences.

const ANSWERS_AT_ONCE = 6;
const NODE_FATES = {
  computed: "computed", view: "made a view", folded: "folded", shape: "known from shapes",
  merged: "merged", removed: "removed", host: "on the host", probed: "in a probe",
  skipped: "not reached", unused: "unused",
};
const PROBED = "Computed only by a probe: a program that runs before the step, to find sizes that depend on data.";
const SKIPPED = "Not reached: it lies in a branch or a body that these inputs do not enter.";
const PLACES = {
  arena: "the arena", input: "an input's storage", output: "an output's storage",
  variable: "a weight's storage", weight: "a weight",
};

const tensorLinks = (indices) => several(indices, (index) => nameLink(tensors[index]));
const readBy = ({ readers }) => readers.length > 0 && [" Read by ", kernelLinks(readers), "."];

function causes(names) {
  const cause = (name) => (name === "import" ? "the importer" : element("span", "name", name));
  const rewrites = names.filter((name) => name !== "import").length;
  const article = rewrites === names.length && (rewrites > 1 ? "the rewrites " : "the rewrite ");
  return [article, listed(names.map(cause))];
}

/** In a training step, each phase apart. */
function kernelsByPhase(indices) {
  if (!kernels[indices[0]].phases.length) return kernelLinks(indices);
  return listed(PHASES.flatMap((phase) => {
    const own = indices.filter((index) => kernels[index].phases[0] === phase);
    return own.length ? [[`${phase} `, kernelLinks(own)]] : [];
  }));
}

function nodeAnswer(node) {
  const results = node.outputs.map((index) => tensors[index]);
  const [result] = results;
  const where = node.kernels.length > 0 && kernelsByPhase(node.kernels);
  const gradient = where && [" Its gradient is computed in ", where, "."];
  const changed = node.rewrites.length > 0 && [" Changed by ", causes(node.rewrites), "."];
  const heir = nodes[node.heir];
  switch (node.fate) {
    case "computed":
      return [where ? ["Computed in ", where, "."] : "Control flow whose bodies need no kernel.", changed];
    case "view":
      return ["Became a view", result?.view_of != null && [" of ", tensorLinks([result.view_of])],
        ": it moves no data and needs no kernel.", changed, result && readBy(result), gradient];
    case "folded":
      return [node.operator === "Constant" ? "A constant." : "Folded into a constant when the model was compiled.",
        result && constantUse(result)];
    case "shape":
      return "Known from the inputs' shapes before any kernel runs.";
    case "merged":
      return ["Merged with the equal node ", nameLink(heir), ", whose result serves for both.", result && readBy(result)];
    case "removed":
      return ["Removed", node.rewrites.length > 0 && [" by ", causes(node.rewrites)], ".",
        heir && [" Its work has gone into ", nameLink(heir), "."],
        where && [" That work is done in ", where, "."],
        result?.same_as != null && [" Its result is ", tensorLinks([result.same_as]), "."]];
    case "probed":
      return PROBED;
    case "host":
      return ["Run by Python on the host, outside the native code", where && [": see ", where], "."];
    case "skipped":
      return SKIPPED;
    default:
      return "Removed as unused: nothing that this run computes needs its values.";
  }
}

function constantUse({ readers, packed }) {
  if (!readers.length) return " No kernel reads it: the compiler has taken what it needs, such as a shape or an axis.";
  return [packed ? " Packed into a weight that is read by " : " Read by ", kernelLinks(readers), "."];
}

function tensorAnswer(tensor) {
  const { writers, producer } = tensor;
  const same = tensor.same_as !== null && ["The same tensor as ", tensorLinks([tensor.same_as]), ". "];
  const place = PLACES[tensor.place];
  switch (tensor.fate) {
    case "stored":
      return [same, writers.length ? ["Written by ", kernelLinks(writers)] : "Held", place && ` in ${place}`,
        tensor.overwrites !== null && [", in place over ", tensorLinks([tensor.overwrites])], ".", readBy(tensor)];
    case "view":
      return [same, "A view", tensor.view_of !== null && [" of ", tensorLinks([tensor.view_of])],
        writers.length > 0 && [", which is written by ", kernelLinks(writers)], ".",
        tensor.packed ? constantUse(tensor) : readBy(tensor)];
    case "fused":
      return [same, "Fused and never stored: it exists only inside ", kernelLinks(writers), "."];
    case "host":
      return ["Made by Python on the host", writers.length > 0 && [", in ", kernelLinks(writers)], ".", readBy(tensor)];
    case "probed":
      return PROBED;
    case "input":
      return [same, "An input.", readBy(tensor) || " No kernel reads its values."];
    case "variable":
      return [same, "A weight that the step may change.", readBy(tensor)];
    case "constant":
      return [producer && producer.operator !== "Constant" ? "Folded into a constant." : "A constant.", constantUse(tensor)];
    case "shape":
      return ["Known from the inputs' shapes before any kernel runs.", readBy(tensor)];
    case "removed":
      return ["Never made in this form", producer?.rewrites.length > 0 && [", because of ", causes(producer.rewrites)], ".",
        producer?.kernels.length > 0 && [" Its node's work is done in ", kernelsByPhase(producer.kernels), "."]];
    case "skipped":
      return SKIPPED;
    default:
      return "Unused: nothing that this run computes needs its values.";
  }
}

function bufferLink(buffer, moment = buffer?.first) {
  const show = () => goTo({ buffer: buffer.index, moment }, "alive");
  return buffer && [link(show, `${bytes(buffer.size)}, alive from kernel ${buffer.first} to ${buffer.last}`)];
}

function answerRow(item) {
  const isNode = "operator" in item;
  const name = nameText(item.name, found?.query);
  const size = item.bytes > 0 && `, ${bytes(item.bytes)}`;
  const facts = isNode ? { Reads: tensorLinks(item.inputs), Gives: tensorLinks(item.outputs) } : {
    "From node": item.producer && [nameLink(item.producer)],
    "To nodes": several(item.consumers, (node) => nameLink(node)),
    Buffer: bufferLink(buffers[item.buffer], item.writers[0]),
    Gradient: bufferLink(buffers[item.gradient_buffer]),
  };
  return element("li", "",
    element("p", "controls", name, tag(item.fate, true), element("span", "note",
      isNode ? `${item.operator} node` : ["tensor", item.type && `, ${item.type}`, size],
      item.graph && `, in ${item.graph}`)),
    element("p", "answer", isNode ? nodeAnswer(item) : tensorAnswer(item)),
    definitions(facts));
}

function foundText(items) {
  if (!found && !state.fate) {
    return nodes.length ? `Search ${counted(nodes.length, "node")} and ${counted(tensors.length, "tensor")}, or choose a fate.` : "";
  }
  const nodeCount = items.filter((item) => "operator" in item).length;
  if (state.fate) {
    return `${counted(nodeCount, "node")} of the fate “${NODE_FATES[state.fate] ?? state.fate}”${found ? " and of that name" : ""}.`;
  }
  const counts = [[nodeCount, "node"], [items.length - nodeCount, "tensor"]].filter(([count]) => count);
  const isMixed = found.exact.length > 0 && found.exact.length < items.length;
  if (items.length) {
    return `Found ${counts.map((each) => counted(...each)).join(" and ")}${isMixed ? ", the exact name first" : ""}.`;
  }
  return `The model has no node or tensor of that name${found.hits.size ? ", but see the kernels below" : ""}.`;
}

function showAnswers() {
  const candidates = found?.items ?? (state.fate ? nodes : []);
  const items = candidates.filter((item) => !state.fate || ("operator" in item && item.fate === state.fate));
  byId("found").textContent = foundText(items);
  for (const each of byId("fates").children) each.setAttribute("aria-pressed", each.value === state.fate);
  const exact = items.filter((item) => found?.exact.includes(item)).length;
  paged(byId("answers"), byId("more-answers"), items, answerRow, Math.min(exact || Infinity, ANSWERS_AT_ONCE));
}

function showFates() {
  fill(byId("fates"), Object.entries(NODE_FATES).map(([fate, label]) => {
    const count = nodes.filter((node) => node.fate === fate).length;
    const toggle = () => choose({ fate: state.fate === fate ? "" : fate });
    return count > 0 && Object.assign(button("", toggle, element("b", "", count), ` ${label}`), { value: fate });
  }));
  watch(["search", "fate"], showAnswers);
}
