"""`Ir`: a main graph, the graphs that it calls, and how often and on how many replicas it runs."""

from __future__ import annotations

import itertools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import popart
from benday.training.parallel.collectives import SingleProcess
from benday.training.parallel.mpi import launched
from popxl.graph import Graph, Names
from popxl.replica_grouping import ReplicaGrouping
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tracing import Module, trace

_ids = itertools.count()


class _Backdoor:
    """What scripts customarily reach through `ir._pb_ir`."""

    def __init__(self, ir: Ir) -> None:
        self._ir = ir

    def getSessionOptions(self) -> popart.SessionOptions:
        return self._ir._options

    def logIr(self) -> None:
        logging.getLogger("popart.ir").info("%s", self._ir)


def _count(value: int, name: str) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)


class Ir:
    """With `replication="popdist"` there is at first one replica for each MPI process."""

    def __init__(self, replication: int | Literal["popdist"] = 1) -> None:
        if isinstance(replication, str) and replication != "popdist":
            raise ValueError(f'replication must be a number or "popdist", not {replication!r}')
        self.id = next(_ids)
        self._options = popart.SessionOptions(enableInplaceAmbiguityChecking=True)
        self._pb_ir = _Backdoor(self)
        self._processes = launched() if replication == "popdist" else SingleProcess()
        self._graphs: list[Graph] = []
        self._graph_names = Names()
        self._used_streams: dict[Stream, None] = {}
        self._buffer_ids = itertools.count(1)
        self.main_graph = self.create_empty_graph("main")
        self.replication_factor = self._processes.size if replication == "popdist" else replication
        self.num_host_transfers = 1

    @property
    def replication_factor(self) -> int:
        return int(self._options.replicatedGraphCount)

    @replication_factor.setter
    def replication_factor(self, count: int) -> None:
        if _count(count, "replication_factor") % self._processes.size:
            raise ValueError(
                f"{self._processes.size} processes cannot share {count} replicas evenly"
            )
        self._options.replicatedGraphCount = int(count)
        self._options.enableReplicatedGraphs = count > 1

    @property
    def instance_replication_factor(self) -> int:
        return self.replication_factor // self._processes.size

    @property
    def num_host_transfers(self) -> int:
        return self._transfers

    @num_host_transfers.setter
    def num_host_transfers(self, count: int) -> None:
        self._transfers = _count(count, "num_host_transfers")

    def create_empty_graph(self, name: str | None = None) -> Graph:
        self._graphs.append(Graph(self, self._graph_names.claim(name or "graph")))
        return self._graphs[-1]

    def create_graph(self, fn: Callable[..., Any] | Module, /, *args: Any, **kwargs: Any) -> Graph:
        """Trace `fn` once. Its Tensors and TensorSpecs become inputs, and its results outputs."""
        return trace(self, fn, args, kwargs)

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        return {each for each in self._used_streams if isinstance(each, HostToDeviceStream)}

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        return {each for each in self._used_streams if isinstance(each, DeviceToHostStream)}

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        return ReplicaGrouping._strided(self.replication_factor, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        return ReplicaGrouping._assigned(self.replication_factor, assignment)

    def __repr__(self) -> str:
        return f"Ir[id={self.id}]"

    def __str__(self) -> str:
        return "\n\n".join(map(str, self._graphs))
