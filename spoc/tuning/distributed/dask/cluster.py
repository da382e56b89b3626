"""The devices of a Dask cluster, whose Dask workers may join and leave at any time."""

import contextlib
import functools
import pkgutil
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from spoc.errors import UnavailableError
from spoc.log import log
from spoc.tuning.background import in_background
from spoc.tuning.description import describe, find_local
from spoc.tuning.distributed import devices
from spoc.tuning.distributed.dask.channel import DaskChannel
from spoc.tuning.distributed.dask.connecting import connect
from spoc.tuning.distributed.dask.executor import DaskExecutor
from spoc.tuning.distributed.dask.messages import DeviceReply, DeviceRequest
from spoc.tuning.distributed.devices import DeviceEntry
from spoc.tuning.messages import ExecutorLost

_POLL_SECS = 0.25
_SCHEDULER_TIMEOUT_SECS = 60.0
_VERSION = "spoc:__version__"


class _DaskWorker(NamedTuple):
    """One Dask worker, and the handshake that finds out its version of spoc and its device."""

    name: str
    channel: DaskChannel
    handshake: Future[DeviceEntry]
    handshake_began: float

    def fault(self) -> str:
        """Why it cannot be used. Empty if it can, or if its handshake still has time to finish."""
        if self.handshake.done():
            return str(self.handshake.exception() or "").replace("\n", " ")
        is_late = time.monotonic() - self.handshake_began > devices.JOIN_TIMEOUT_SECS
        return f"It has not answered in {devices.JOIN_TIMEOUT_SECS:g} s. It is used if it does." * is_late


class ClusterDevices:
    """The `DeviceSource` of `cluster=`: one device for each Dask worker.

    `own_id` is the id of the caller's own device, if it has one.
    """

    def __init__(self, cluster: Any, request: DeviceRequest, own_id: str | None) -> None:
        self._client, self._owns_client = connect(cluster)
        self._address = self._client.scheduler.address
        self._request = request
        self._own_id = own_id
        self._workers: dict[str, _DaskWorker] = {}
        self._last_heard = time.monotonic()
        self._is_closed = threading.Event()
        self._watching = in_background(self._watch)
        try:
            self._wait_for_workers()
        except BaseException:
            self.close()
            raise

    def _watch(self) -> None:
        """Polls the Dask scheduler, and starts a handshake with each new Dask worker."""
        while not self._is_closed.is_set():
            addresses = self._client.nthreads().keys()
            listed = {} if addresses <= self._workers.keys() else self._client.scheduler_info(n_workers=-1)["workers"]
            for address in self._workers.keys() - addresses:
                log(f"Dask worker {self._workers[address].name} left the cluster.")
                self._workers[address].channel.close()
            self._workers = {
                address: self._workers.get(address)
                or self._start_handshake(address, listed.get(address, {}).get("name"))
                for address in sorted(addresses)
            }
            self._last_heard = time.monotonic()
            self._is_closed.wait(_POLL_SECS)

    def _start_handshake(self, address: str, alias: object) -> _DaskWorker:
        name = address if alias in (None, address) else f"{alias} ({address})"
        channel = DaskChannel(self._client, address)
        return _DaskWorker(name, channel, in_background(self._handshake, address, name, channel), time.monotonic())

    def _handshake(self, address: str, name: str, channel: DaskChannel) -> DeviceEntry:
        ours = pkgutil.resolve_name(_VERSION)
        try:
            # A standard function, which loads without spoc.
            theirs = channel.run("version", pkgutil.resolve_name, _VERSION)
        except ExecutorLost as error:
            raise UnavailableError(f"It cannot import spoc. {error}.", f"Install spoc {ours} there.") from None
        if theirs != ours:
            raise UnavailableError(f"It has spoc {theirs}, and the caller has {ours}.", "Install one version on both.")
        reply: DeviceReply = channel.ask("device", self._request)
        info = reply.device.info
        log(f"Dask worker {name} joined, with {info.id} ({info.name}) on {reply.machine}.")
        same_kind = find_local(reply.device, self._own_id)
        return DeviceEntry(
            name=name,
            device=describe(same_kind) if same_kind else reply.device,
            hardware_id=info.hardware_id,
            machine=reply.machine,
            cores=reply.cores,
            open_executor=functools.partial(DaskExecutor, self._client, address, name, info.id),
        )

    def _wait_for_workers(self) -> None:
        deadline = time.monotonic() + devices.JOIN_TIMEOUT_SECS
        while True:
            self._require_scheduler()
            workers = self._workers.values()
            is_answered = all(worker.handshake.done() or worker.fault() for worker in workers)
            if is_answered and (workers or time.monotonic() > deadline):
                break
            time.sleep(0.01)
        if not workers:
            raise UnavailableError(
                f"The Dask scheduler at {self._address} has no workers, "
                f"and none came in {devices.JOIN_TIMEOUT_SECS:g} s.",
                f"Start one for each GPU: SPOC_DEVICE=cuda:0 dask worker {self._address} --nworkers 1",
            )
        if not self.entries():
            reasons = "\n".join(f"- {name}: {reason}" for name, reason in self.left_out().items())
            raise UnavailableError(f"No worker of the Dask scheduler at {self._address} can be used.", reasons)

    def _require_scheduler(self) -> None:
        is_silent = time.monotonic() - self._last_heard > _SCHEDULER_TIMEOUT_SECS
        if is_silent or self._watching.done() or self._client.status != "running":
            raise UnavailableError(
                f"The connection to the Dask scheduler at {self._address} was lost.",
                "The finished trials are stored. Start the scheduler again, and the same call resumes.",
            )

    def entries(self) -> Sequence[DeviceEntry]:
        self._require_scheduler()
        handshakes = (worker.handshake for worker in self._workers.values())
        return [handshake.result() for handshake in handshakes if handshake.done() and not handshake.exception()]

    def left_out(self) -> Mapping[str, str]:
        return {worker.name: fault for worker in self._workers.values() if (fault := worker.fault())}

    def close(self) -> None:
        self._is_closed.set()

        def hang_up() -> None:
            for worker in self._workers.values():
                worker.channel.close()
            if self._owns_client:
                self._client.close()

        with contextlib.suppress(Exception):  # the scheduler may be gone
            in_background(hang_up).result(2)
