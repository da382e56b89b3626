"""A crew on a Dask worker, as its caller sees it."""

import contextlib
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from spoc.bench.measurement import Measurement
from spoc.compiler.source import Source
from spoc.tuning.crews import Lost
from spoc.tuning.fleet.members import Order
from spoc.tuning.fleet.serving import serve
from spoc.tuning.fleet.wire import pack
from spoc.tuning.runner import Rules, Timed

_CLOSING_SECS = 10


@contextlib.contextmanager
def _as_lost() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Lost(f"Dask could not run a task there: {type(error).__name__}: {error}") from None


class Line:
    """Runs tasks on one worker. Dask keeps such a task for ever if its worker dies, so they can be cancelled."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._tasks: set[Any] = set()
        self._lock, self._is_closed = threading.Lock(), False

    def send(self, data: bytes) -> Any:
        with _as_lost():
            return self._client.scatter([data], workers=[self._address], hash=False)[0]

    def run(self, label: str, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        with self._lock, _as_lost():
            if self._is_closed:
                raise Lost("Tuning has ended.")
            task = self._client.submit(function, *args, key=f"spoc-{label}-{uuid.uuid4().hex}", workers=[self._address])
            self._tasks.add(task)
        try:
            with _as_lost():
                if error := task.exception(timeout):  # which waits, and fetches nothing
                    raise error
                if task.cancelled():
                    raise ConnectionError("it was cancelled")
                return None if task.type is type(None) else task.result(timeout)
        finally:
            with self._lock:
                self._tasks.discard(task)

    def ask(self, *request: Any, label: str = "", data: Sequence[Any] = (), timeout: float | None = None) -> Any:
        answer = self.run(label or request[0], serve, pickle.dumps(request), *data, timeout=timeout)
        value = None if answer is None else pickle.loads(answer)
        if isinstance(value, Exception):
            raise value
        return value

    def close(self) -> None:
        with self._lock:
            self._is_closed, tasks = True, list(self._tasks)
        if tasks:
            with contextlib.suppress(Exception):
                self._client.cancel(tasks)


class RemoteCrew:
    lookahead, compiles_while_timing = 1, False  # until it is ready

    def __init__(self, client: Any, address: str, name: str, device_id: str, order: Order, neighbours: int) -> None:
        self.name, self._line = name, Line(client, address)
        self._device_id, self._order, self._neighbours = device_id, order, neighbours
        self._inputs: Any = None
        self._lease = ""
        self._sources: dict[Source, int] = {}
        self._sending = threading.Lock()

    def get_ready(self) -> None:
        order = self._order
        self._inputs = inputs = self._line.send(order.pickled_workload)
        self._lease = inputs.key
        self.lookahead, self.compiles_while_timing = self._line.ask(
            "open", self._lease, self._device_id, order.is_callable, order.candidates, self._neighbours, data=[inputs]
        )

    def _call(self, name: str, *args: Any) -> Any:
        with self._sending:
            numbers = dict(self._sources)
            packed = pack(args, lambda source: numbers.setdefault(source, len(numbers)))
            if new := {number: source for source, number in numbers.items() if source not in self._sources}:
                self._line.ask("sources", self._lease, new)
                self._sources = numbers
        return self._line.ask("call", self._lease, name, packed, label=name)

    def prepare(self, key: str, candidate: Any, rules: Rules) -> None:
        self._call("prepare", key, candidate, rules)

    def trial(self, key: str, rules: Rules) -> Timed:
        return cast(Timed, self._call("trial", key, rules))

    def final(self, keys: Sequence[str], rules: Rules, budget_ms: float, fewest_rounds: int) -> list[Measurement]:
        return cast(list[Measurement], self._call("final", keys, rules, budget_ms, fewest_rounds))

    def stop_compiling(self) -> None:
        self._call("stop_compiling")

    def close(self) -> None:
        if self._lease:
            with contextlib.suppress(Lost):  # then it closes when its lease goes
                self._line.ask("close", self._lease, timeout=_CLOSING_SECS)
        self._line.close()
        self._inputs = None
