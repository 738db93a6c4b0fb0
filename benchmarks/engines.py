"""The inference engines behind one interface: a function from feeds to a list of arrays.

Each is imported when it is opened, so that a process that measures one pays for no other.
"""

import functools

import numpy as np

ORACLE = "ONNX Runtime"


def benday_session(model, threads):
    import benday

    return benday.InferenceSession(model, threads=threads)


def onnxruntime_session(model, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def openvino_runner(model, threads):
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        # Pinning would stick to the calling thread, which the other engines share.
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": True,
    }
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
