"""Execution of independent tasks, in this process or on a Dask cluster."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from visitant.errors import InputError

if TYPE_CHECKING:
    from distributed import Client

type Scheduler = str | Client | None

_CONNECT_TIMEOUT_SECONDS = 10
_PREFETCH_PER_THREAD = 2


def map_tasks[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], scheduler: Scheduler = None
) -> Iterator[Result]:
    """Yield ``function(item)`` for each item, in order.

    `scheduler` is a Dask address or client. With None or a closed client, tasks run in this
    process, so that results outlive their cluster. On a cluster, tasks must pickle and may rerun.
    """
    if scheduler is None or _is_closed(scheduler):
        yield from map(function, items)
        return
    with _connect_client(scheduler) as client:
        # Bound the number of results that are held on the cluster.
        prefetch_count = _PREFETCH_PER_THREAD * sum(client.nthreads().values())
        futures: deque[Any] = deque()
        for item in items:
            # `partial` keeps Dask from traversing `item` for tasks.
            futures.append(client.submit(partial(function, item), pure=False))
            if len(futures) > max(prefetch_count, _PREFETCH_PER_THREAD):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def validate_scheduler(scheduler: Scheduler) -> None:
    """Raise for an unreachable `scheduler` before any expensive work starts."""
    if _is_closed(scheduler):
        raise InputError("The Dask client given as scheduler is closed. Pass a running client.")
    list(map_tasks(str, (), scheduler))


def _is_closed(scheduler: Scheduler) -> bool:
    return getattr(scheduler, "status", "running") != "running"


def _connect_client(scheduler: "str | Client") -> "AbstractContextManager[Client]":
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("A scheduler needs Dask: pip install 'visitant[dask]'.") from error
    if isinstance(scheduler, Client):
        return nullcontext(scheduler)
    if not isinstance(scheduler, str) or not scheduler.strip():
        raise InputError(f"scheduler must be an address or a Dask client, not {scheduler!r}.")
    try:
        return Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {scheduler}: {error}. Give the address that "
            "`dask scheduler` prints, or omit scheduler= to run on this machine."
        ) from error


def count_cores() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1
