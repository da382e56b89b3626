"""A device's peak bandwidth and arithmetic rate, each measured once, on first use."""

import functools
from pathlib import Path
from typing import Any

from spoc.bench.flush import flush_bytes
from spoc.bench.sample_timer import Work
from spoc.bench.session import open_session
from spoc.bench.stopping import Deadline
from spoc.compiler.own_kernels import own_kernel
from spoc.device import Device
from spoc.errors import UnsupportedError
from spoc.memory import empty, release_cached_memory
from spoc.memory.raw import fill_bytes
from spoc.profiling.spans import arithmetic_name
from spoc.protocol import DeviceKind, Feature

_HERE = Path(__file__).parent
_BUDGET_MS = 60.0
_CHAINS = 12
_STEPS = 4096


def _fastest_secs(device: Device, work: Work) -> float:
    with open_session(device, "event", None) as session:
        sampler = session.sampler(work, own_streams_only=True)
        budget = Deadline(_BUDGET_MS * (4 if session.was_asleep else 1))
        times = [sampler.take().ms for _ in range(3)]
        while not budget.has_passed:
            times.append(sampler.take().ms)
    return min(ms for ms in times if ms) / 1000


@functools.cache
def peak_bytes_per_second(device: Device) -> float:
    """The better of reading and copying a buffer several times the size of the cache."""
    info = device.info
    block, span = (1, 4096) if info.kind is DeviceKind.CPU else (min(256, info.max_threads_per_block), 4)
    wanted = min(4 * flush_bytes(device), info.max_allocation, info.total_memory // 16)
    grid = wanted // (16 * block * span)
    target, source = buffers = [empty(device, grid * block * span * 4, "uint32") for _ in range(2)]
    fill_bytes(source, 1, source.stream, is_profiled=False)
    rates = []
    for write in (0, 1):
        kernel = own_kernel(device, _HERE / "peak_memory.cl", "spoc_stream", SPAN=span, WRITE=write)
        secs = _fastest_secs(device, functools.partial(kernel, *buffers, grid=grid, block=block))
        rates.append((1 + write) * source.num_bytes / secs)
    del target, source, buffers
    release_cached_memory(device)
    return max(rates)


def arithmetic_type(device: Device, dtype: Any) -> str:
    """The type in which this device does arithmetic on `dtype`."""
    name = arithmetic_name(dtype)
    if name in ("float16", "bfloat16"):
        return "float16" if Feature.TENSOR_CORES in device.info.features else "float32"
    if name == "float64" and Feature.FLOAT64 not in device.info.features:
        raise UnsupportedError(f"{device.id} ({device.name}) has no float64. Use float32.")
    return name


@functools.cache
def peak_flops_per_second(device: Device, arithmetic: str) -> float:
    info = device.info
    is_cpu = info.kind is DeviceKind.CPU
    block = 1 if is_cpu else min(256, info.max_threads_per_block)
    grid = info.compute_units * (64 if is_cpu else 8)
    steps = _STEPS
    if arithmetic == "float16":
        is_warpgroup = Feature.WARPGROUP_MMA in info.features
        kernel = own_kernel(device, _HERE / "peak_tensor.cu", "spoc_arithmetic", WARPGROUP=is_warpgroup)
        per_step = 8 * 16 * (128 if is_warpgroup else 8) * 16 // 32
        steps = _STEPS // 16
    else:
        scalar, size = ("double", 8) if arithmetic == "float64" else ("float", 4)
        lanes = min(max(info.vector_bytes // size, 1), 16) if is_cpu else 1
        vector = scalar if lanes == 1 else f"{scalar}{lanes}"
        kernel = own_kernel(device, _HERE / "peak_arithmetic.cl", "spoc_arithmetic", VECTOR=vector, CHAINS=_CHAINS)
        per_step = _CHAINS * lanes
    secs = _fastest_secs(device, lambda: kernel(None, 0.5, steps, grid=grid, block=block))
    return 2 * grid * block * steps * per_step / secs
