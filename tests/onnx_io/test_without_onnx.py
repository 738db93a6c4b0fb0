"""What is read without importing `onnx` is what `onnx` would give."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import defs, helper, numpy_helper

from benday.onnx_io.file import tensors
from benday.onnx_io.importer import schemas


def test_the_table_of_signatures_is_that_of_the_schemas():
    """If this fails, run scripts/signature_table.py."""
    newest = {"": defs.onnx_opset_version(), "ai.onnx.ml": defs.onnx_ml_opset_version()}
    kinds = {(x.domain, x.name) for x in defs.get_all_schemas_with_history() if x.domain in newest}
    for kind in kinds:
        for opset in range(min(schemas._table()["domains"][kind[0]], newest[kind[0]]) + 1):
            schema = schemas.schema_of(*kind, opset)
            assert schemas.signature_of(*kind, opset) == (schema and schemas.Signature.of(schema))


@pytest.mark.parametrize("code", sorted(helper.get_all_tensor_dtypes() - {8, 14, 15}))
def test_listed_and_raw_values_of_every_type(code):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    array = np.array([[-1, 0, 1], [2, -100, 1]]).astype(dtype)
    for proto in helper.make_tensor("t", code, array.shape, array), numpy_helper.from_array(array):
        tensors.check_length(proto, None)
        decoded, expected = tensors.decode(proto, None), numpy_helper.to_array(proto)
        assert (decoded.dtype, decoded.shape) == (dtype, array.shape)
        assert decoded.tobytes() == expected.tobytes()


def test_onnx_has_the_same_classes_when_it_is_imported_later():
    script = (
        "import sys; from benday.onnx_io.file import protos; assert 'onnx' not in sys.modules\n"
        "import onnx; assert all(getattr(onnx, x) is getattr(protos, x) for x in protos.__all__)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
