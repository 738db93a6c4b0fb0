"""Programs pass arguments by name, so each parameter has PopXL's name and place."""

import inspect

import numpy as np
import pytest
from popxl_runs import assert_close, evaluate, floats, store

import popxl
from popxl import ops

HINT = "available_memory_proportion"
POOL = "t kernel_size stride padding out_pads dilation in_dilations auto_pad ceil_mode"
BRANCHES = "cond then_branch else_branch then_inputs else_inputs then_inputs_dict else_inputs_dict"
UPDATER = "acc_first_order acc_second_order weight time_step weight_decay beta1"
PARAMETERS = {
    "add add_ sub mul div fmod equal logical_and logical_or": "lhs rhs",
    "sum mean prod max min median l1 l2 sumsquare logsum logsumexp": "t axis keepdims",
    "argmax argmin": "t dim keepdim",
    "greater": "input other",
    "pow": "t e",
    "where": "condition lhs rhs",
    "clip": "t min max",
    "cast": "t data_type",
    "increment_mod increment_mod_": "t increment modulus",
    "scaled_add scaled_add_": "X Y a b",
    "identity": "t output_name",
    "init": "shape dtype name init_type meta_shape",
    "matmul": f"lhs rhs {HINT} output_type partials_type",
    "transpose transpose_": "t permutation",
    "split": "t splits axis",
    "slice slice_": "t start stop step axis",
    "dynamic_slice": "t index axes sizes no_overlap",
    "dynamic_update dynamic_update_": "t index t_update axes sizes no_overlap",
    "gather tied_gather": f"t indices axis {HINT} zero_OOR",
    "groupedgather": f"t indices axis group_size {HINT} zero_OOR",
    "scatter": f"t indices values axis {HINT}",
    "scatter_reduce": "data indices reduction initial_values axis axis_size "
    f"enable_index_broadcast {HINT}",
    "onehot": "t num_classes values axis",
    "topk": f"t k axis largest sorted {HINT}",
    "histogram": "t levels absolute_of_input",
    "group_norm": "t weight bias num_groups eps",
    "batch_norm_inference": "t scale bias mean var epsilon momentum",
    "nll_loss": "probs labels ignore_index reduction log_prob",
    "nll_loss_with_softmax_grad": "probs labels loss_grad ignore_index reduction",
    "average_pool": POOL,
    "max_pool": f"{POOL} storage_order",
    "interpolate": "t scale_factor mode nearest_mode coordinate_transformation_mode",
    "roi_align": "t rois batch_index output_size spatial_scale sampling_ratio",
    "ipu_copy": "t destination source",
    "dropout": "t seed_tensor p",
    "shaped_dropout": "t seed_tensor shape ratio",
    "random_uniform": "seed_tensor shape low high dtype",
    "random_normal": "seed_tensor shape mean std dtype",
    "repeat_with_info": "graph repeat_count inputs inputs_dict check_inputs",
    "conditional": BRANCHES,
    "conditional_with_info": f"{BRANCHES} check_inputs",
    "pow2scale_cast_to_fp8 pow2scale_cast_from_fp8": "t log2_scale data_type",
    "adam_updater lamb_updater": f"{UPDATER} beta2 epsilon",
    "adamax_updater": f"{UPDATER} epsilon",
    "adam_var_update": "t x r1 r2 learning_rate max_weight_norm",
    "sparse_accumulate_": "t X indices axis f W",
    "replicated_reduce_scatter": "t op group configure_output_for_replicated_tensor_sharding",
    "all_reduce all_reduce_identical_inputs all_reduce_identical_grad_inputs": "ts ipus op",
    "create_seeds": "seed offset batches_per_step gradient_accumulation_factor replicas",
}


def test_names_of_parameters():
    known = vars(popxl) | vars(ops.collectives) | vars(ops.var_updates) | vars(ops)
    for names, parameters in PARAMETERS.items():
        for name in names.split():
            assert [*inspect.signature(known[name]).parameters] == parameters.split(), name


@pytest.mark.parametrize("op", [ops.conv, ops.conv_transpose])
def test_keywords_of_convolutions(op):
    x, settings = floats(1, 2, 3, 3), {"stride": (1, 1), "dilation": (2, 2), "padding": (0,) * 4}
    settings |= {"available_memory_proportions": [0.2], "partials_types": ["float"]}
    settings |= {"enable_conv_dithering": [1], "pad_type": "valid", "groups": 2}
    doubling = np.full((2, 1, 1, 1), 2, np.float32)
    assert_close(evaluate(lambda t, w: op(t=t, weight=w, **settings), x, doubling), 2 * x)


def test_keywords_of_remote_variables(ir):
    ir.replication_factor, buffer = 2, popxl.remote_buffer((2,), popxl.float16, 2)
    settings = {"dtype": popxl.float16, "downcast": False, "retrieval_mode": "one_per_group"}
    handles = [
        popxl.remote_variable([1, 2], remote_buffer=buffer, offset=1, name="a", **settings),
        popxl.remote_replica_sharded_variable([3, 4, 5], buffer, name="b", **settings),
        popxl.replica_sharded_variable([6], name="c", shard_over=1, **settings)[0],
    ]
    with popxl.Session(ir, device_desc="cpu") as session:
        found = {t.name: x.tolist() for t, x in session.get_tensors_data(handles).items()}
    assert found == {"a": [1, 2], "b": [3, 4, 5], "c": [6]}


def test_keywords_of_prints(capfd):
    style = {"summarise_threshold": 5, "edge_items": 1, "max_line_width": 99, "close_bracket": ")"}
    evaluate(lambda t: ops.print_tensor(t, title="x", print_gradient=True, **style), np.arange(9))
    assert capfd.readouterr().err == "x: [0 ... 8)\n"


def test_output_padding():
    def spread(t, weight):
        return ops.conv_transpose(t, weight, stride=(2,), output_padding=(1,))

    assert_close(evaluate(spread, np.float32([[[1, 2]]]), np.float32([[[3]]])), [[[3, 0, 6, 0]]])


def test_float8_is_not_rounded_twice():
    once = popxl.fp8_utils.host_pow2scale_cast_to_fp8(src=[1.0], dtype=popxl.float8_143)
    assert once.dtype == popxl.dtypes.np_dtype_float8_143
    for function in (
        popxl.fp8_utils.host_pow2scale_cast_to_fp8,
        popxl.fp8_utils.host_fp8_mse_scale,
    ):
        with pytest.raises(TypeError, match="float8 already"):
            function(once, popxl.float8_152)


def test_keywords_of_sites_and_hints(ir):
    x = popxl.variable(1, popxl.uint64)
    graph = ir.create_graph(lambda t: ops.add_(t, 2), x)
    with popxl.transforms.io_tile_exchange(verify_overlap=False), popxl.in_sequence():
        site = ops.call_with_info(graph, x)
        stream = store(x)
    site.set_parent_input_modified(parent_tensor=x, infer_modified_regions=True)
    assert isinstance(graph, popxl.Graph) and isinstance(site, ops.CallSiteInfo)
    assert isinstance(stream, popxl.DeviceToHostStream)
    with popxl.Session(ir) as session:
        assert session.run()[stream] == 3
