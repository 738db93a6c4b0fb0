"""PopXL's ops on images and their gradients, and PyTorch's tensors as host data."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import popxl
from popxl import ops

IMAGE, LINE, VOLUME = (2, 4, 6, 7), (2, 4, 9), (1, 2, 4, 4, 5)
CASES = {
    "conv": (ops.conv, functional.conv2d, IMAGE, (3, 4, 3, 2)),
    "conv with all settings": (
        lambda x, w: ops.conv(x, w, (2, 1), (1, 0, 2, 1), (1, 2), 2, "not_set", [0.5], ["half"]),
        lambda x, w: functional.conv2d(
            functional.pad(x, (0, 1, 1, 2)), w, None, (2, 1), 0, (1, 2), 2
        ),
        IMAGE,
        (6, 2, 3, 2),
    ),
    "conv on a line": (
        lambda x, w: ops.conv(x, w, pad_type="same_lower"),
        lambda x, w: functional.conv1d(functional.pad(x, (2, 1)), w),
        LINE,
        (3, 4, 4),
    ),
    "conv on a volume": (ops.conv, functional.conv3d, VOLUME, (3, 2, 2, 3, 2)),
    "conv_transpose": (
        lambda x, w: ops.conv_transpose(
            x, w, (2, 2), (1, 0, 1, 0), groups=2, output_padding=(1, 0)
        ),
        lambda x, w: functional.conv_transpose2d(x, w, None, 2, (1, 0), (1, 0), 2),
        IMAGE,
        (4, 3, 3, 2),
    ),
    "conv_transpose to a shape": (
        lambda x, w: ops.conv_transpose(x, w, [2], output_shape=[18]),
        lambda x, w: functional.conv_transpose1d(x, w, None, 2, 1),
        LINE,
        (4, 3, 4),
    ),
    "average_pool": (
        lambda x: ops.average_pool(x, (3, 2), padding=(1, 1, 1, 1)),
        lambda x: functional.avg_pool2d(x, (3, 2), 1, 1, count_include_pad=False),
        IMAGE,
    ),
    "average_pool with spacing and a border": (
        lambda x: ops.average_pool(x, [2], [2], out_pads=[1, 0], in_dilations=[2]),
        lambda x: functional.pad(x[..., :-1] / 2, (1, 0)),
        LINE,
    ),
    "max_pool": (
        lambda x: ops.max_pool(x, (2, 2), (2, 2), None, None, (2, 1), None, "not_set", True, "row"),
        lambda x: functional.max_pool2d(x, 2, 2, 0, (2, 1), ceil_mode=True),
        IMAGE,
    ),
    "nearest": (
        lambda x: ops.interpolate(x, (1, 1, 2, 3)),
        lambda x: functional.interpolate(x, scale_factor=(2, 3)),
        IMAGE,
    ),
    "linear": (
        lambda x: ops.interpolate(x, (1, 1, 0.5, 2), "linear"),
        lambda x: functional.interpolate(x, scale_factor=(0.5, 2), mode="bilinear"),
        IMAGE,
    ),
    "group_norm": (
        lambda x, w, b: ops.group_norm(x, w, b, 2),
        lambda x, w, b: functional.group_norm(x, 2, w, b),
        IMAGE,
        (4,),
        (4,),
    ),
}
for samples in (0, 2):
    # Each bin is two pixels wide, and its samples fall on the pixels' centres.
    CASES[f"roi_align with {samples} samples"] = (
        lambda x, samples=samples: ops.roi_align(
            x, popxl.constant([[3.0, 1, 11, 9]]), popxl.constant([1]), (2, 2), 0.5, samples
        ),
        lambda x: functional.avg_pool2d(x[1:, :, 1:5, 2:6], 2),
        IMAGE,
    )


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name):
    ours, theirs, *shapes = CASES[name]
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in shapes]
    result = theirs(*given)
    seed = torch.randn_like(result)
    expected = [result, *torch.autograd.grad(result, given, seed)]
    ir = popxl.Ir()
    with ir.main_graph:
        source = popxl.h2d_stream(seed.shape, popxl.dtype.as_dtype(seed))
        tensors = list(map(popxl.variable, given))
        graph = ir.create_graph(lambda *ts: ours(*ts), *tensors)
        site, info = ops.call_with_info(graph, tensors), popxl.transforms.autodiff(graph)
        gradients = ops.call(info.graph, ops.host_load(source), inputs_dict=info.inputs_dict(site))
        sinks = [popxl.d2h_stream(x.shape, popxl.float32) for x in expected]
        for sink, t in zip(sinks, [site.outputs[0], *gradients], strict=True):
            ops.host_store(sink, t)
    outputs = {sink: torch.zeros(sink.shape) for sink in sinks}
    with popxl.Session(ir) as session:
        session.run_with_outputs({source: seed}, outputs)
    torch.testing.assert_close([*outputs.values()], expected, rtol=1e-4, atol=1e-4)


def test_types_and_tensors_of_pytorch():
    for name in ("bool", "uint8", "int64", "float16", "float64", "complex64"):
        assert getattr(popxl, name).as_torch() is getattr(torch, name)
        assert popxl.dtype.as_dtype(getattr(torch, name)) is getattr(popxl, name)
    with pytest.raises(ValueError, match="no element type"):
        popxl.dtype.as_dtype(torch.bfloat16)
    with popxl.Ir().main_graph as main:
        w = popxl.variable(torch.arange(3))
        ops.add_(w, (torch.ones(3) + w)[torch.tensor([2, 1, 0])])
    with popxl.Session(main.ir) as session:
        session.write_variable_data(w, torch.tensor([1, 2, 4], dtype=torch.int32))
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(w), np.int32([6, 5, 6]), strict=True)


@pytest.mark.parametrize("dtype", [popxl.float8_143, popxl.float8_152])
def test_float8_tensors_are_host_data(dtype):
    data, ir = torch.tensor([[1.5, -2], [0.25, 8]]).to(dtype.as_torch()).T, popxl.Ir()
    with ir.main_graph:
        variable = popxl.variable(data)
    held = popxl.Session(ir).get_tensor_data(variable)
    found = popxl.fp8_utils.host_pow2scale_cast_from_fp8(held, popxl.float32)
    assert variable.dtype is dtype and found.tolist() == data.float().tolist()
