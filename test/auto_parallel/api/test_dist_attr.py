"""DistTensors built from pieces and a description of their layout."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support import mesh_of, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import memory
from paddle_dtensor_ext.testing import run_ranks


def test_build_distributed_tensor_reads_both_kinds_of_dist_attr():
    def worker():
        rank = dist.get_rank()
        stored = {"process_shape": [2], "process_group": [1, 0], "dims_mapping": [-1, 0]}
        piece = paddle.full([2, 1 + rank], float(rank))
        tensor = dtx.build_distributed_tensor(piece, stored)
        assert memory.shares_memory(tensor, piece)
        assert whole(tensor).tolist() == [[1, 1, 0]] * 2

        attrs = {"w": stored, "b": dist.DistAttr(mesh_of(), ["x"]), "unused": stored}
        pieces = [("w", piece.numpy()), ("b", np.array([rank]))]
        state = dtx.build_distributed_state_dict(dict(pieces[:: 1 - 2 * rank]), attrs)
        assert whole(state["w"]).tolist() == [[1, 1, 0]] * 2
        assert whole(state["b"]).tolist() == [0, 1]

        with pytest.raises(AssertionError, match="describes 2 dims"):
            dtx.build_distributed_tensor(np.ones(2), stored)
        with pytest.raises(dtx.DTensorError, match="axis 0 twice"):
            dtx.build_distributed_tensor(piece, {**stored, "dims_mapping": [0, 0]})
        with pytest.raises(dtx.DTensorError, match=r"no entry for \['c'\]"):
            dtx.build_distributed_state_dict({"c": piece}, attrs)
        with pytest.raises(dtx.DTensorError, match=r"in 'b', the pieces along dim 0 have sizes \[1, 3\]"):
            dtx.build_distributed_state_dict({"b": np.ones(1 + 2 * rank)}, attrs)

    run_ranks(worker)
