"""Device work that takes about as long as asked, to expose races and to give timers something to read."""

from pathlib import Path

from spoc.compiler import Kernel, compile_kernel
from spoc.device import Device, Stream
from spoc.memory import Buffer
from spoc.profiling import cpu_timed


def slow_add_kernel(device: Device) -> Kernel:
    return compile_kernel(device, Path(__file__).with_suffix(".cl"), "slow_add")


class Delay:
    """Keeps a stream of a `device` busy for about as long as asked, to test ordering and timers.

    `delay(ms, stream=None)` queues the work, and does not wait for it.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._kernel = slow_add_kernel(device)
        steps = 1 << 19

        def run() -> None:
            self._kernel(None, None, 0, 0, steps, grid=1, block=1)
            device.synchronize()

        # On the host's clock, since the device's is what gets tested.
        self.steps_per_ms = steps / min(cpu_timed(run)[1] for _ in range(5))
        """How many steps of its kernel's loop take a millisecond. It is measured when the object is made."""

    def __call__(self, ms: float, stream: Stream | None = None) -> None:
        """Keeps a stream busy."""
        self._kernel(None, None, 0, 0, int(ms * self.steps_per_ms), grid=1, block=1, stream=stream)

    def add(self, target: Buffer, source: Buffer, addend: int, *, ms: float, stream: Stream | None = None) -> None:
        """Sets `target = source + addend`, for int32 buffers, reading and writing only after the delay."""
        steps = int(ms * self.steps_per_ms)
        self._kernel(target, source, addend, target.size, steps, grid=1, block=1, stream=stream)
