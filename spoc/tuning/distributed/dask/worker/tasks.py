"""The tasks that run on a Dask worker. Candidates run in its child processes, so their faults cannot take it down."""

import pickle
import socket
import threading
import time
import traceback
from typing import Any, NamedTuple

from spoc import options
from spoc.compiler.source import Source
from spoc.device import Device
from spoc.discovery import candidates_for, get_device
from spoc.errors import SpocError, TuningError
from spoc.tuning.distributed.dask.messages import Offer, Wish, unpack
from spoc.tuning.executors.base import Crew
from spoc.tuning.executors.local import crew_class, usable_cores
from spoc.tuning.messages import Failure, Lost
from spoc.tuning.storage.keys import device_key

_LOOK_AGAIN_SECS = 0.5


class _Open(NamedTuple):
    crew: Crew
    sources: dict[int, Source]


_open: dict[str, _Open] = {}


def serve(request: bytes, *data: bytes) -> bytes | None:
    """Errors go back as values, since Dask would log each as a failed task. None needs no fetching."""
    from distributed import secede

    secede()  # it only waits for a child, so even a worker with one thread compiles while it times
    try:
        command, *args = pickle.loads(request)  # from a client, which can run any code here anyway
        answer = _COMMANDS[command](*args, *data)
    except (Failure, Lost, SpocError) as error:
        answer = error
    except Exception as error:
        answer = TuningError(f"It failed with {error!r}.\n{traceback.format_exc(limit=-3)}")
    return None if answer is None else pickle.dumps(answer)


def _device_for(wish: Wish) -> Device:
    if options.requested_device() or wish.name is None:
        return get_device()
    best = get_device(wish.name)
    working = (device for device in [best, *candidates_for(wish.name)] if device._fault is None)
    return next((device for device in working if device_key(device) == wish.kind), best)


def _offer(wish: Wish) -> Offer:
    device = _device_for(wish)
    return Offer(device.backend, device.info, device_key(device), socket.gethostname(), usable_cores())


def _open_crew(lease: str, device_id: str, is_callable: bool, candidates: float, neighbours: int, data: bytes) -> Any:
    from distributed import get_worker

    workload, device = pickle.loads(data), get_device(device_id)
    make = crew_class(is_callable)
    crew = make(device, options.default_cache_dir(), lambda: workload, candidates, neighbours, is_pooled=True)
    _open[lease] = _Open(crew, {})
    threading.Thread(target=_close_with_lease, args=(get_worker(), lease), name="spoc lease", daemon=True).start()
    crew.get_ready()
    return crew.lookahead, crew.compiles_while_timing


def _close_with_lease(worker: Any, lease: str) -> None:
    """The lease is the key of the inputs. Dask drops them when their client goes, even by `kill -9`."""
    while lease in _open and lease in worker.data and not worker.status.name.startswith(("closed", "failed")):
        time.sleep(_LOOK_AGAIN_SECS)
    _close_crew(lease)


def _close_crew(lease: str) -> None:
    if opened := _open.pop(lease, None):
        opened.crew.close()


def _opened(lease: str) -> _Open:
    if (opened := _open.get(lease)) is None:
        raise Lost("It was restarted, or Dask took its inputs away.")
    return opened


def _add_sources(lease: str, sources: dict[int, Source]) -> None:
    _opened(lease).sources.update(sources)


def _call(lease: str, name: str, packed_args: bytes) -> Any:
    crew, sources = _opened(lease)
    return getattr(crew, name)(*unpack(packed_args, sources))


_COMMANDS: dict[str, Any] = {
    "offer": _offer,
    "open": _open_crew,
    "sources": _add_sources,
    "call": _call,
    "close": _close_crew,
}
