"""`docs/architecture.md` shows what the compiler does. Running this file renews its listings."""

import re
from pathlib import Path

import numpy as np
import onnx

import benday
from benday import compiler
from benday.cpu import jit, kernels
from benday.cpu.target import CpuTarget
from benday.memory.plan import Launch

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "architecture.md"
LISTING = re.compile(r"(<!-- listing: (\w+) -->\n```\w*\n)(.*?)(?=^```$)", re.DOTALL | re.MULTILINE)
AVX2 = CpuTarget("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma", lanes=8, registers=16)


def shown():
    return {name: text for _, name, text in LISTING.findall(PAGE.read_text("utf-8"))}


def planned():
    """The page's model, and its listing after each stage."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + shown()["model"])
    random = np.random.default_rng(0)
    for name, shape in {"w": (40, 48), "b": (40,)}.items():
        value = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    source = benday.load(model)
    listings = {"import": str(source)}

    def observe(stage, state):
        listings[stage] = str(state.ir)
        if stage == "fuse":
            listings[stage] = "\n".join(
                f"{x.form.name}: {', '.join(op.type for op in x.ops)}"
                + "".join(f"; stores {tensor.name}" for tensor in x.results)
                for x in state.groups[state.ir.main]
            )

    compiler.observers.append(observe)
    try:
        plan = compiler.prepare(source, benday.Options(), AVX2)
    finally:
        compiler.observers.remove(observe)
    steps = [f"launch {step.group.form.name}" for step in plan.steps]
    buffers = [f"{x.name}: {at.size} bytes in {at.place}" for x, at in plan.buffers.items()]
    listings["assign_storage"] = "\n".join([*steps, *buffers])
    return plan, {name: text + "\n" for name, text in listings.items()}


def test_the_listings_are_those_of_the_compiler():
    listings, page = planned()[1], shown()
    assert page.keys() >= {"import", "simplify", "choose_layouts", "fuse", "assign_storage"}
    for name in page.keys() - {"model", "assembly"}:
        assert page[name] == listings[name], name
    assert listings["simplify"] == listings["lower"] == listings["widen_on_load"]
    assert [
        stage
        for stage in listings
        if stage != "import" and f"`{stage}`" not in PAGE.read_text("utf-8")
    ] == []


def forms(assembly):
    """Without registers' numbers and addresses, which another LLVM may choose otherwise."""
    lines = (" ".join(line.split()) for line in assembly.splitlines())
    return {re.sub(r"-?\d*\(.*\)|(?<=%ymm)\d+", "", line) for line in lines}


def test_the_instructions_are_those_of_the_kernel():
    (step,) = (step for step in planned()[0].steps if isinstance(step, Launch))
    routines = kernels.generate(step.group, AVX2).routine.needs
    assert forms(shown()["assembly"]) <= forms("".join(jit.assembly(x, AVX2) for x in routines))


if __name__ == "__main__":
    made = planned()[1]
    renewed = LISTING.sub(lambda x: x[1] + made.get(x[2], x[3]), PAGE.read_text("utf-8"))
    PAGE.write_text(renewed, "utf-8")
