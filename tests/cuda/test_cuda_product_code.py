"""What products compile to, at the sizes of real networks. Nothing here runs."""

import re

import pytest

import benday
from benday.compiler import prepare
from benday.cuda.kernels import generate
from benday.cuda.target import A100, H100, CudaTarget
from benday.ir.dimensions import example
from benday.memory.plan import Launch
from gpus import TARGETS, compiled
from kernel_cases import drafted
from real_layers import LAYERS, built

whole = pytest.mark.whole


def launches_of(ir, target, precision="float32"):
    """Those of its products and its attention."""
    steps = prepare(ir, benday.Options(precision=precision), target).steps
    kernels = [generate(step.group, target) for step in steps if isinstance(step, Launch)]
    return [launch for x in kernels if x.summary.operations != 0 for launch in x.launches]


def assert_fast_code(launches, target):
    sources = list({launch.source for launch in launches})
    assert any("tl.dot" in source.text for source in sources)
    for source, cubin in zip(sources, compiled(sources, target), strict=True):
        assert cubin.spills == 0, source.text
        assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", cubin.ptx)
        if "tl.dot" in source.text:
            assert re.search(r"\b(wgmma\.mma_async|mma\.sync)", cubin.ptx), source.text


def _product(n, rows, depth, columns):
    return [benday.ops.relu(n.input(rows, depth) @ n.weight(depth, columns) + n.weight(columns))]


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        (A100, "float32", r"mma\.sync\S*tf32"),
        (H100, "bfloat16", r"wgmma\S*bf16"),
        (CudaTarget(86, 99 << 10, 82), "tf32", r"mma\.sync\S*tf32"),
    ],
)
def test_a_large_product_streams_its_operands_to_matrix_instructions(
    target, precision, instruction
):
    (launch,) = launches_of(built(_product, 4096, 768, 768), target, precision)
    (cubin,) = compiled([launch.source], target)
    assert re.search(instruction, cubin.ptx) and cubin.spills == 0
    assert set(re.findall(r"cp\.async\.c[ag]\S* [^;]*\], (\w+)", cubin.ptx)) == {"0x10"}


@pytest.mark.parametrize("rows", [1, 16, 128, 512, 4096])
@pytest.mark.parametrize(("depth", "columns"), [(768, 3072), (3072, 768)])
def test_any_number_of_rows_keeps_most_multiprocessors_busy(rows, depth, columns):
    launches = launches_of(built(lambda n: _product(n, n.size(rows), depth, columns)), H100)
    first, *adding = (count for x in launches if (count := example(x.blocks)))
    assert first >= 0.7 * H100.multiprocessors and len(adding) <= 1


@pytest.mark.parametrize("target", TARGETS, ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(
            name, precision, marks=() if (name, precision) == ("int4_decoder", "float32") else whole
        )
        for precision, names in {
            "float32": LAYERS,
            "bfloat16": ["bert", "resnet", "int4_decoder", "attention_of_128"],
            "tf32": ["dense_gradients", "attention_of_128"],
        }.items()
        for name in names
    ],
)
def test_real_layers_use_matrix_instructions_and_spill_nothing(name, precision, target):
    assert_fast_code(launches_of(built(LAYERS[name]), target, precision), target)


@whole
@pytest.mark.parametrize("target", TARGETS, ids=["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "name",
    [
        "products",
        "attention",
        "convolutions",
        "byte_convolutions",
        "small_weights",
        "attention_in_place",
        "attention_and_its_gradient",
    ],
)
def test_ragged_sizes_compile_as_well(name, target):
    assert_fast_code(launches_of(drafted(name, 4).ir, target), target)
