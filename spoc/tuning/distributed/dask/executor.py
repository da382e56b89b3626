"""A crew on a Dask worker, as its caller sees it."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, cast

from spoc.bench.measurement import Measurement
from spoc.compiler.source import Source
from spoc.tuning.distributed.dask.channel import Line
from spoc.tuning.distributed.dask.messages import pack
from spoc.tuning.executors.base import Order
from spoc.tuning.messages import Lost, Rules, Timed

_CLOSING_SECS = 10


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
