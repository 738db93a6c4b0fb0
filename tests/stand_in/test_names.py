"""Every public inference name of the real package is here with its signature, or has a reason."""

import inspect
import re

import onnxruntime as real
import pytest

import benday.onnxruntime as ours

LEFT_OUT = {
    "They compile or package models for providers of other hardware.": [
        r"ModelCompiler|ModelPackage\w*|OrtCompileApiFlags|OrtExternalInitializerInfo",
        r"OrtEpContext\w+|SessionOptions\.\w+_ep_context_data_read_func",
    ],
    "They find, choose among or tune such providers.": [
        r"OrtEpAssigned\w+|OrtEpDevice|OrtHardwareDevice|OrtSyncStream|get_ep_devices",
        r"(un)?register_execution_provider_library|OrtMemoryInfo\.create_v2",
        r"SessionOptions\.(add_provider_for_devices|set_provider_selection_policy_delegate)",
        r"InferenceSession\.(get_input_epdevices|get_provider_graph_assignment_info)",
        r"InferenceSession\.([gs]et_tuning_results|release_captured_graph)",
    ],
    "Benday takes no sparse feeds.": [
        r"SparseTensor|OrtSparseFormat|OrtValue\.(as_sparse_tensor|ort_value_from_sparse_tensor)"
    ],
    "Adapter files are in a format of ONNX Runtime's own.": [r"AdapterFormat|LoraAdapter"],
    "They take or are objects of its extension module.": [
        r"SessionIOBinding|InferenceSession\.run_with_ortvaluevector|(OrtValue|OrtDevice)\.__init__"
    ],
    "They are left over from its import.": [r"import_capi_exception"],
}
PATTERNS = [pattern for patterns in LEFT_OUT.values() for pattern in patterns]


def public(holder):
    return {
        name: value
        for name, value in inspect.getmembers(holder)
        if not name.startswith("_") and not inspect.ismodule(value)
    }


def walk():
    for name, value in public(real).items():
        yield name, value
        if inspect.isclass(value) and hasattr(ours, name):
            members = getattr(value, "__members__", None) or public(value)
            yield from ((f"{name}.{member}", x) for member, x in members.items())
            if inspect.isfunction(value.__init__) and not hasattr(value, "__members__"):
                yield f"{name}.__init__", value.__init__


NAMES = dict(walk())
KEPT = [name for name in NAMES if not any(re.fullmatch(each, name) for each in PATTERNS)]
# Their attributes are set when one is made.
INSTANCES = {
    "ModelMetadata": ours.ModelMetadata(),
    "OrtMemoryInfo": ours.OrtMemoryInfo("Cpu", 0, 0, 0),
    "NodeArg": ours.NodeArg(type("Info", (), {"name": "x", "type": "", "shape": []})),
}


def counterpart(name):
    holder, _, member = name.rpartition(".")
    return getattr(INSTANCES.get(holder) or getattr(ours, holder) if holder else ours, member)


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [(x.name, x.kind, x.default) for x in listed]


def native_parameters(function):
    """Names and defaults, from the line that pybind11 writes. It numbers those without names."""
    inside = function.__doc__.splitlines()[0].partition("(")[2].rpartition(") -> ")[0]
    while (shorter := re.sub(r"\[[^][]*\]", "", inside)) != inside:
        inside = shorter
    return re.findall(r"(\w+): [^,=]*(?:= ([^,]+))?", inside)


@pytest.mark.parametrize("name", KEPT)
def test_a_name_is_here_with_its_signature(name):
    theirs, mine = NAMES[name], counterpart(name)
    if inspect.isclass(theirs):
        assert inspect.isclass(mine)
    elif hasattr(type(theirs), "__members__"):
        assert int(mine) == int(theirs)
    elif inspect.isfunction(getattr(theirs, "__func__", theirs)):
        assert parameters(mine) == parameters(theirs)
    elif callable(theirs):
        for (wanted, default), given in zip(
            native_parameters(theirs), parameters(mine), strict=True
        ):
            assert re.fullmatch(r"arg\d|self", wanted) or given[0] == wanted
            assert not default or repr(given[2]) == default
    else:
        assert callable(mine) is False


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_list_of_exceptions_is_not_stale(pattern):
    names = [name for name in NAMES if re.fullmatch(pattern, name)]
    assert names
    for name in names:
        if not name.endswith("__init__"):
            with pytest.raises(AttributeError):
                counterpart(name)


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_options_start_with_the_same_values(kind):
    theirs, mine = getattr(real, kind)(), getattr(ours, kind)()
    for name, value in public(theirs).items():
        if not callable(value):
            assert getattr(mine, name) == getattr(value, "value", value), name
    with pytest.raises(AttributeError):
        mine.intra_op_threads = 2


def test_every_error_class_is_here():
    for name, value in public(real.capi.onnxruntime_pybind11_state).items():
        if inspect.isclass(value) and issubclass(value, Exception):
            assert issubclass(getattr(ours.capi.onnxruntime_pybind11_state, name), Exception)
            assert issubclass(getattr(ours.capi._pybind_state, name), Exception)
