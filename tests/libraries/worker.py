"""One library on one engine. It sends its results, and then a time for each request."""

import importlib.metadata
import importlib.util
import os
import pickle
import sys
import time
from pathlib import Path

import cases

THREADS = 2
SECONDS_A_TURN = 1.0


def choose(engine, needs_real):
    if engine == "benday":
        import benday.onnxruntime

        assert (importlib.util.find_spec("onnxruntime") is not None) == needs_real
        benday.onnxruntime.install()
    import onnxruntime

    assert onnxruntime.InferenceSession.__module__.startswith(engine)
    construct = onnxruntime.InferenceSession.__init__

    # Several libraries have no setting for it, and ONNX Runtime would take every core.
    def on_two_threads(self, path_or_bytes, sess_options=None, *arguments, **keywords):
        options = sess_options or onnxruntime.SessionOptions()
        if options.intra_op_num_threads != 1:
            options.intra_op_num_threads = THREADS
        construct(self, path_or_bytes, options, *arguments, **keywords)

    onnxruntime.InferenceSession.__init__ = on_two_threads


def seconds_a_call(work):
    times = []
    while sum(times) < SECONDS_A_TURN:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


def main(name, engine, folder, *borrowed):
    # Libraries print, so replies take a stream of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(value):
        pickle.dump(value, replies)
        replies.flush()

    sys.path.extend(borrowed)
    if name == "inputs":
        return send(cases.write_inputs(Path(folder)))
    case = cases.CASES[name]
    choose(engine, needs_real=case.with_optimum)
    work = case.prepare(Path(folder))
    send((importlib.metadata.version(case.package), [work(), work()]))
    for _ in sys.stdin:
        send(seconds_a_call(work))


if __name__ == "__main__":
    main(*sys.argv[1:])
