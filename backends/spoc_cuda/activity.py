"""CUPTI's records of kernels, copies and fills."""

import contextlib
import sys
from typing import Any

from cuda.bindings import driver as cu

from spoc.abilities import Activity
from spoc.errors import UnavailableError
from spoc_cuda.driver import Driver
from spoc_cuda.hold import KERNEL_NAME as HOLD_NAME

_BUFFER_BYTES = 1 << 18
_OTHERWISE = 'Or use the "event" method, which needs no CUPTI.'


def _subscribe() -> tuple[Any, int]:
    """CUPTI takes one subscriber. Subscribing first finds out, before another's records are stolen."""
    try:
        from cupti import cupti

        try:
            return cupti, cupti.subscribe(lambda *_: None, 0)
        except cupti.cuptiError as error:
            raise UnavailableError(
                f"CUPTI is taken or cannot start ({error}).",
                f"Run outside nsys, ncu and torch.profiler, and give `spoc profile` --no-cupti. {_OTHERWISE}",
            ) from None
    except (ImportError, RuntimeError, OSError) as error:
        raise UnavailableError(
            f"CUPTI is not installed ({error}).",
            f"Run: {sys.executable} -m pip install cupti-python\n{_OTHERWISE}",
        ) from None


class ActivityLog:
    """The `ACTIVITY_LOG` of one CUDA device, through cupti-python."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._records: list[tuple[int, Activity]] = []
        driver.call(cu.cuCtxSynchronize)
        cupti, subscriber = _subscribe()
        self._cupti = cupti
        with contextlib.ExitStack() as undo:
            undo.callback(cupti.unsubscribe, subscriber)
            try:
                cupti.activity_register_callbacks(lambda: (_BUFFER_BYTES, 0), self._receive)
                undo.callback(cupti.activity_flush_all, 1)
                for kind in (
                    cupti.ActivityKind.CONCURRENT_KERNEL,
                    cupti.ActivityKind.MEMCPY,
                    cupti.ActivityKind.MEMSET,
                ):
                    cupti.activity_enable(kind)
                    undo.callback(cupti.activity_disable, kind)
                self._context_id = cupti.get_context_id(int(driver.context))
            except cupti.cuptiError as error:
                raise UnavailableError(f"CUPTI cannot trace this GPU ({error}).", f"Update it. {_OTHERWISE}") from None
            self.close = undo.pop_all().close

    def _receive(self, records: list[Any]) -> None:
        kinds = self._cupti.ActivityKind
        names = {kinds.MEMCPY: "copy", kinds.MEMSET: "fill"}
        for record in records:
            is_work = record.kind in names or record.kind == kinds.CONCURRENT_KERNEL
            if is_work and record.context_id == self._context_id:
                name = names.get(record.kind) or record.name
                self._records.append(
                    (record.correlation_id, Activity(name, record.start, record.end, name == HOLD_NAME))
                )

    def take(self) -> list[Activity]:
        self._driver.call(cu.cuCtxSynchronize)
        self._cupti.activity_flush_all(1)
        records, self._records = self._records, []
        return [activity for _, activity in sorted(records)]
