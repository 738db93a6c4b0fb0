"""The file that `enable_profiling` asks for."""

from __future__ import annotations

import json
import os
import threading
import time

from benday import files


class Trace:
    """An event for each run, in Chrome's tracing format."""

    def __init__(self, prefix: str) -> None:
        self.start = time.time_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start % 10**9}.json"
        self._events: list[dict[str, object]] = []

    def add_run(self, start: int) -> None:
        """One that began at this `time.time_ns()`, and ends now."""
        self._events.append(
            {
                "cat": "Session",
                "name": "model_run",
                "ph": "X",
                "pid": os.getpid(),
                "tid": threading.get_native_id(),
                "ts": (start - self.start) // 1000,
                "dur": (time.time_ns() - start) // 1000,
                "args": {},
            }
        )

    def write(self) -> str:
        with files.replaced(self._path) as file:
            file.write(json.dumps(self._events).encode())
        return self._path
