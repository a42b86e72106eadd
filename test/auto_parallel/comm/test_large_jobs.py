"""The control plane of thousands of ranks: simulated, and on real ranks in branches of two."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle.distributed as dist
import pytest
from paths import TOOLS
from support import S, dense, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.comm import control, rounds, store
from paddle_dtensor_ext.errors import CommunicationError
from paddle_dtensor_ext.layout.runs import count_of, from_runs, to_runs
from paddle_dtensor_ext.testing import run_ranks
from tools import simulated_store
from tools.simulated_store import SimulatedStore


def summed(size, **options):
    return lambda rank: control.exchange("test", range(size), rank, purpose="a sum", combine=sum, **options)


def test_the_load_is_linear_and_spread_over_the_ranks():
    for size in (300, 3000):
        simulated = SimulatedStore()
        assert simulated.run(size, summed(size)) == [sum(range(size))] * size
        assert simulated.requests.total() < 40 * size and simulated.bytes < 3000 * size
        assert max(simulated.requests.values()) < 400


def test_waiting_for_a_slow_rank_does_not_fill_the_store():
    simulated = SimulatedStore()
    assert len(set(simulated.run(3000, summed(3000), lateness={7: 5}))) == 1
    assert simulated.requests.total() / simulated.now < simulated_store.REQUESTS_PER_SECOND / 2


def test_a_timeout_names_the_absent_ranks_at_a_linear_cost(monkeypatch):
    monkeypatch.setenv("PADDLE_DTENSOR_TIMEOUT", "2")
    simulated = SimulatedStore()
    errors = simulated.run(2000, summed(2000), lateness={7: 60, 1999: 60})
    assert all(isinstance(error, CommunicationError) for error in errors)
    assert any("waited 2 s for ranks 7, 1999." in str(error) for error in errors)
    assert simulated.requests.total() < 40 * 2000


def test_each_rank_gets_its_own_answer_in_any_order_of_the_ranks():
    ranks = np.random.default_rng(0).permutation(300).tolist()

    def answer(values):
        return control.ByRank(({"double": 2 * value} for value in values), {"first": values[0]})

    def call(rank):
        return [control.exchange("test", ranks, rank + n, purpose="", combine=answer) for n in range(3)]

    assert SimulatedStore().run(300, call) == [
        [{"first": ranks[0] + n, "double": 2 * (rank + n)} for n in range(3)] for rank in range(300)
    ]


@pytest.mark.core
def test_real_ranks_in_branches_save_load_and_share_a_fault(tmp_path):
    values = np.arange(35, dtype="float32").reshape(5, 7)

    def check():
        rounds.BRANCH_RANKS = 2
        dtx.checkpoint.save({"w": sharded(values, mesh_of(), S(0))}, tmp_path)
        state = {"w": sharded(values * 0, mesh_of(), S(1))}
        dtx.checkpoint.load(state, tmp_path)
        with pytest.raises(dtx.DTensorError, match=r"'other' is missing.*on rank 2"):
            dtx.checkpoint.load({"other": 0} if dist.get_rank() == 2 else {}, tmp_path)
        return whole(state["w"])

    np.testing.assert_array_equal(run_ranks(check, 3), [values] * 3)


@pytest.mark.core
def test_a_client_whose_own_port_has_the_number_of_the_stores():
    """On a machine other than rank 0's, the system picks it for one connection in 28,232."""

    def check():
        port = store._address()[1]
        if dist.get_rank():
            socket.socket.getsockname = lambda link: ("127.0.0.1", port)
        return dtx.dtensor_from_local(dense([1.0]), mesh_of(), [S(0)]).shape

    assert run_ranks(check, 2) == [[2], [2]]


@pytest.mark.parametrize("look", [1, 2])
def test_a_socket_may_close_while_a_new_connection_is_looked_for(look):
    """As on rank 0, whose store closes its end of each probe by another rank."""

    def check():
        store.connection().set("key", "value")
        probe, stock, looks = socket.create_connection(store._address()), socket.socket.getpeername, []

        def closing(link):
            peer = stock(link)
            looks.append(link.fileno())
            if looks.count(probe.fileno()) == look:
                probe.close()
            return peer

        socket.socket.getpeername = closing
        with ThreadPoolExecutor() as pool:
            return pool.submit(lambda: store.connection().get("key")).result(), probe.fileno()

    assert run_ranks(check, 2) == [(b"value", -1)] * 2


def test_runs_give_back_any_list():
    random = np.random.default_rng(0)
    for _ in range(300):
        steps = np.repeat(random.integers(-2, 3, 6), random.integers(0, 7, 6))
        numbers = steps.cumsum().tolist()
        assert list(from_runs(to_runs(numbers))) == numbers and count_of(to_runs(numbers)) == len(numbers)
    assert to_runs([*range(16384), 3]) == [[0, 1, 16384], 3]


@pytest.mark.slow
def test_the_simulation_of_a_save_and_a_load_finds_nothing_that_grows():
    command = [sys.executable, "-m", "tools.simulate_cluster", "--ranks", "1024", "2048", "--layers", "1"]
    ran = subprocess.run(command, cwd=TOOLS.parent, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stderr
    assert "| load on another mesh | 2,048 |" in ran.stdout
