"""What an opened model must give: for each row, what ONNX Runtime gives it in the fixed file."""

import numpy as np

import benday
from against_runtime import peer_of


def opened(model, axes=None):
    builder = benday.Builder(model)
    builder.open_batch(axes)
    return builder.model


def batch_axes(infos):
    """For each input or output, the axis that is named "batch", or None."""
    labels = ([dim.dim_param for dim in info.type.tensor_type.shape.dim] for info in infos)
    return [each.index("batch") if "batch" in each else None for each in labels]


def assert_rows_stay_apart(fixed, model, batches, tolerance=1e-5):
    """`batches` are feeds of the fixed file. Their rows are given together, and in reverse."""
    original, peer = peer_of(fixed), peer_of(model)
    axes = dict(zip((info.name for info in model.graph.input), batch_axes(model.graph.input)))
    shared = {name: batches[0][name] for name, axis in axes.items() if axis is None}
    expected = zip(*(original.run(None, {**feeds, **shared}) for feeds in batches))
    joined = {
        name: np.flip(np.concatenate([feeds[name] for feeds in batches], axis), axis).copy()
        for name, axis in axes.items()
        if axis is not None
    }
    results = peer.run(None, {**joined, **shared})
    for result, parts, axis in zip(results, expected, batch_axes(model.graph.output), strict=True):
        if axis is not None:
            is_squeezed = parts[0].ndim < result.ndim
            actual = np.flip(result, axis)
            wanted = (np.stack if is_squeezed else np.concatenate)(parts, axis)
        elif result.size == parts[0].size:
            actual, wanted = np.stack([result] * len(parts)), np.stack(parts)
        else:
            # The rows share an axis with something else.
            actual, wanted = np.sort(result, None), np.sort(np.stack(parts), None)
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance)
    return {**joined, **shared}, results
