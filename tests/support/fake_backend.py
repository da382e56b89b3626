"""A backend for what a real one cannot be made to do: the worst legal order, and a bad clock.

No command runs until something waits for it, and then only what the recorded waits force.
"""

import contextlib
import struct
from collections import deque

import numpy as np

import spoc
from spoc import discovery, registry
from spoc.abilities import Telemetry
from spoc.protocol import Binary, DeviceInfo, DeviceKind, Feature, Language, Parameter, Passing

INFO = DeviceInfo(
    id="fake:0",
    name="Fake",
    kind=DeviceKind.CPU,
    platform="fake",
    driver="1",
    architecture="none",
    hardware_id="fake",
    language=Language.OPENCL_C,
    features=frozenset([Feature.PINNED_MEMORY]),
    compute_units=1,
    total_memory=1 << 30,
    max_allocation=1 << 28,
    cache_sizes=(1024,),
    warp_size=1,
    vector_bytes=4,
    max_threads_per_block=256,
    max_block=(256, 256, 256),
    max_grid=(1 << 20,) * 3,
    max_shared_bytes=1024,
)
PAIR_OVERHEAD_MS, LAUNCH_OVERHEAD_MS, EMPTY_KERNEL_MS = 0.001, 0.002, 0.00064


def _value(scalar):
    return Parameter(passing=Passing.VALUE, scalar=scalar, size=np.dtype(scalar).itemsize)


def _pointer(scalar, is_const):
    return Parameter(passing=Passing.POINTER, scalar=scalar, size=4, is_const=is_const)


SIGNATURES = {
    "slow_add": (_pointer("int32", False), _pointer("int32", True), _value("int32"), _value("int32"), _value("int64")),
    "spoc_flush": (_pointer(None, False),),
}


class Compiler:
    identity = fingerprint = "fake"

    def compile(self, source, name):
        return Binary(image=b"", symbol=name, parameters=SIGNATURES.get(name, ()), log="")


class Function:
    max_threads_per_block, static_shared_bytes, required_block = 256, 0, None

    def __init__(self, name):
        self.name = name

    def destroy(self):
        pass


class Memory:
    is_always_on_host = True

    def __init__(self, num_bytes):
        self._bytes = np.full(num_bytes, 0xEE, np.uint8)

    def region(self, offset, num_bytes):
        return self._bytes[offset : offset + num_bytes]

    expose = region

    def on_host(self, offset, num_bytes):
        return contextlib.nullcontext(self._bytes.ctypes.data + offset)

    def free(self):
        self._bytes[:] = 0xDD


class Queue:
    def __init__(self, context):
        self.handle, self._context = self, context
        self._pending, self.queued, self.done = deque(), 0, 0
        self.waits = 0

    def put(self, command):
        self._pending.append(command)
        self.queued += 1

    def run_until(self, count):
        while self.done < count:
            self._pending.popleft()()
            self.done += 1

    def launch(self, function, grid, block, shared_bytes, args):
        def run():
            own_ms = 0.0
            if function.name == "slow_add":
                target, source, addend, count, steps = args
                own_ms = self._context.slowdown() * struct.unpack("q", steps)[0] / 1e6
                if target is not None:
                    count = struct.unpack("i", count)[0]
                    target.view(np.int32)[:count] = source.view(np.int32)[:count] + struct.unpack("i", addend)[0]
            self._context.now_ms += LAUNCH_OVERHEAD_MS + max(own_ms, EMPTY_KERNEL_MS)

        self.put(run)

    def upload(self, target, source):
        self.copy(target, source.copy(), source.nbytes)

    def download(self, target, source):
        self.copy(target, source, target.nbytes)
        self.synchronize()

    def copy(self, target, source, num_bytes):
        self.put(lambda: np.copyto(target, source))

    def fill(self, target, byte, num_bytes):
        self.put(lambda: target.fill(byte))

    def wait(self, event):
        queue, count = event.point
        self.waits += 1
        self.put(lambda: queue.run_until(count))

    def synchronize(self):
        self.run_until(self.queued)

    def destroy(self):
        pass


class Event:
    device = INFO

    def __init__(self, context):
        self._context = context
        context.live_events += 1

    def record(self, queue):
        queue.put(lambda: setattr(self, "ms", self._context.now_ms))
        self.point = queue, queue.queued
        self._context.records += 1

    def is_done(self):
        return self.point[0].done >= self.point[1]

    def synchronize(self):
        self.point[0].run_until(self.point[1])

    def ms_since(self, earlier):
        earlier.synchronize()
        self.synchronize()
        return self._context.distort(self.ms - earlier.ms + PAIR_OVERHEAD_MS)

    def destroy(self):
        self._context.live_events -= 1


class EventPair:
    device = INFO

    def __init__(self, context):
        self._start, self._stop = Event(context), Event(context)
        self.stop, self.is_done = self._stop.record, self._stop.is_done

    def start(self, queue):
        self._start.record(queue)
        return self._start

    def elapsed_ms(self):
        return self._stop.ms_since(self._start)

    def destroy(self):
        self._start.destroy()
        self._stop.destroy()


class Context:
    def __init__(self):
        self.now_ms, self.live_events, self.records, self.queues = 0.0, 0, 0, []
        self.slowdown, self.distort = (lambda: 1.0), (lambda ms: ms)

    def create_queue(self):
        self.queues.append(Queue(self))
        return self.queues[-1]

    default_queue = create_queue
    allocate = allocate_pinned = staticmethod(Memory)

    def create_event(self, *, timing=False):
        return Event(self)

    def create_event_pair(self):
        return EventPair(self)

    def load(self, binary, source):
        return Function(binary.symbol)

    def synchronize(self):
        # The newest queue first, which is rarely the order of the program.
        for queue in reversed(self.queues):
            queue.synchronize()


def list_devices():
    return [INFO]


def create_context(index):
    return Context()


def create_compiler(index):
    return Compiler()


def read_telemetry(index):
    return Telemetry()


def install(monkeypatch):
    """Returns a function that opens an unused fake device."""
    monkeypatch.setitem(registry._BUILT_IN, "fake", __name__)
    monkeypatch.setitem(discovery._listed, "fake", [])
    return lambda: spoc.Device("fake", 0, INFO)
