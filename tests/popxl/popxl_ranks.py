"""What each process of a job runs: `mpiexec -n 2 python tests/popxl/popxl_ranks.py`."""

import numpy as np
import pytest
from mpi4py import MPI
from popxl_runs import assert_close, floats

import popart
import popxl
from popxl import TensorByRef, ops
from popxl.ops import collectives

WORLD, DATA, START = MPI.COMM_WORLD, floats(3, 4, 5), floats(2, 5)
LOCAL = slice(WORLD.rank * 4 // WORLD.size, (WORLD.rank + 1) * 4 // WORLD.size)

ir = popxl.Ir("popdist")
assert (ir.replication_factor, ir.instance_replication_factor) == (WORLD.size, 1)
with pytest.raises(ValueError, match="evenly"):
    ir.replication_factor = 3
ir.replication_factor, ir.num_host_transfers = 4, 3
with ir.main_graph, popxl.in_sequence():
    pairs = ir.replica_grouping(2)
    source, sink = popxl.h2d_stream((5,), popxl.float32), popxl.d2h_stream((5,), popxl.float32)
    handle, shard = popxl.replica_sharded_variable(START, replica_grouping=pairs)
    own = popxl.variable(np.zeros(5, np.float32), retrieval_mode="all_replicas")

    def step(piece: TensorByRef, total: TensorByRef):
        x = ops.host_load(source)
        total += x
        piece += collectives.replicated_reduce_scatter(x, "mean", pairs)
        whole = collectives.replicated_all_gather(piece, group=pairs)
        ops.host_store(sink, whole + collectives.replicated_all_reduce(x, "max"))

    ops.repeat(ir.create_graph(step, shard, own), 3, shard, own)

values = START + np.cumsum((DATA[:, :2] + DATA[:, 2:]) / 2, 0)
expected = values[:, [0, 1, 0, 1]] + DATA.max(1, keepdims=True)
mine = DATA[:, LOCAL].squeeze()
with popxl.Session(ir) as session:
    with pytest.raises(popart.popart_exception if WORLD.rank else ValueError, match="shape"):
        session.run({source: mine if WORLD.rank else mine[1:]})
    assert_close(session.run({source: mine})[sink], expected[:, LOCAL].squeeze())
assert_close(session.get_tensor_data(handle), values[-1])
assert_close(session.get_tensor_data(own), DATA.sum(0))
print("passed", flush=True)
