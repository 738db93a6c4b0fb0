"""The inference engines behind one interface: a function from feeds to a list of arrays.

Each is imported when it is opened, so that a process that measures one pays for no other.
"""

import functools
from pathlib import Path

import numpy as np

ORACLE = "ONNX Runtime"


def processor_has(*flags):
    return not set(flags).isdisjoint(Path("/proc/cpuinfo").read_text().split())


def has_vnni():
    """Without it the peers' integer sums may saturate, which is faster than exact ones."""
    return processor_has("avx512_vnni", "avx_vnni")


def bfloat16_has_targets():
    """They suppose that the peers compute in bfloat16 too, and not on AMX's tiles."""
    import openvino

    default = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT")
    return default == openvino.Type.bf16 and not processor_has("amx_bf16")


def benday_session(model, threads, **options):
    import benday

    return benday.InferenceSession(model, threads=threads, options=benday.Options(**options))


def onnxruntime_session(model, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def openvino_runner(model, threads, float32=True):
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        # Pinning would stick to the calling thread, which the other engines share.
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": True,
    }
    if float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True, share_outputs=True).values())


def open_engines(model, threads, openvino=True):
    """Benday's session, and a runner for it and for each peer."""
    session = benday_session(model, threads)
    runners = {
        "Benday": functools.partial(session.run, None),
        ORACLE: functools.partial(onnxruntime_session(model, threads).run, None),
    }
    if openvino:
        runners["OpenVINO"] = openvino_runner(model, threads)
    return session, runners


def check_outputs(runners, feeds):
    """No time counts unless every engine gives ONNX Runtime's answer."""
    expected = runners[ORACLE](feeds)
    for engine in runners.keys() - {ORACLE}:
        for actual, wanted in zip(runners[engine](feeds), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-4, err_msg=engine)


def bind(runners, feeds):
    return {engine: functools.partial(run, feeds) for engine, run in runners.items()}
