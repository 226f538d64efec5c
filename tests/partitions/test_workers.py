import socket
import sys

import pytest
from distributed import Client, LocalCluster

from visitant.errors import InputError
from visitant.partitions import workers
from visitant.partitions.workers import map_tasks


def raise_input_error(item):
    raise InputError(f"Item {item} is bad.")


def test_local_tasks_run_lazily():
    calls = []
    results = map_tasks(lambda item: calls.append(item) or -item, [1, 2, 3])
    assert (next(results), calls) == (-1, [1])
    assert list(results) == [-2, -3]


def test_a_cluster_returns_results_in_order_and_propagates_errors():
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **options) as cluster:
        assert list(map_tasks(abs, range(-20, 0), cluster.scheduler_address)) == [*range(20, 0, -1)]
        with Client(cluster) as client:
            with pytest.raises(InputError, match="Item 4 is bad"):
                list(map_tasks(raise_input_error, [4], client))
            assert list(map_tasks(abs, [-1], client)) == [1]
        assert list(map_tasks(abs, [-2], client)) == [2], "a result outlives its client"
        with pytest.raises(InputError, match="is closed"):
            workers.validate_scheduler(client)


def test_an_unreachable_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved_socket.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Cannot reach a Dask scheduler at {address}"):
            list(map_tasks(abs, [1], address))


@pytest.mark.parametrize("scheduler", ["", 8786, "nonsense://"])
def test_an_invalid_scheduler_raises(scheduler):
    with pytest.raises(InputError, match="scheduler"):
        list(map_tasks(abs, [1], scheduler))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"visitant\[dask\]"):
        list(map_tasks(abs, [1], "a scheduler"))
