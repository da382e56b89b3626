"""Time, profile and tune GPU kernels through one interface on CUDA and OpenCL.

Importing spoc loads no driver and starts nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from spoc import profiling
from spoc.compiler import Kernel, compile_kernel
from spoc.device import Device, Stream, get_device, list_devices, use_stream
from spoc.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    DeviceError,
    DeviceFaultError,
    EventDestroyedError,
    EventError,
    EventNotRecordedError,
    FormatVersionError,
    LaunchError,
    OutOfMemoryError,
    SpocError,
    SpocWarning,
    TuningError,
    UnavailableError,
    UnknownDeviceError,
    UnsupportedError,
    WrongDeviceError,
)
from spoc.memory import Buffer, empty, release_cached_memory, to_device, zeros
from spoc.profiling import (
    DeviceEvent,
    KernelStats,
    Timer,
    avg_time_ms,
    cpu_time,
    cpu_timed,
    create_event,
    create_timer,
    destroy_event,
    disable,
    enable,
    get_kernel_stats,
    is_enabled,
    kernel_stats,
    kernel_stats_table,
    print_stats,
    record_event,
    record_kernel_invocation,
    reset_stats,
    synchronize_event,
    time,
    timed,
    timer_destroy,
    timer_elapsed_ms,
    timer_start,
    timer_stop,
    with_profiling,
)
from spoc.protocol import EVENT, EVENT_PAIR, Backend, DeviceInfo, DeviceKind, Feature

if TYPE_CHECKING:
    from spoc import bench, ops, tuning
    from spoc.ops import KernelParams, Operation
    from spoc.tuner import KernelTuner, PlatformInfo, TuningStatistics
    from spoc.tuning import Problem, Trial, TrialStatus, TuningConfig, TuningResult

    enabled: bool

__version__ = "0.1.0"

__all__ = [
    "EVENT",
    "EVENT_PAIR",
    "ArgumentError",
    "ArgumentTypeError",
    "Backend",
    "Buffer",
    "CompileError",
    "Device",
    "DeviceError",
    "DeviceEvent",
    "DeviceFaultError",
    "DeviceInfo",
    "DeviceKind",
    "EventDestroyedError",
    "EventError",
    "EventNotRecordedError",
    "Feature",
    "FormatVersionError",
    "Kernel",
    "KernelParams",
    "KernelStats",
    "KernelTuner",
    "LaunchError",
    "Operation",
    "OutOfMemoryError",
    "PlatformInfo",
    "Problem",
    "SpocError",
    "SpocWarning",
    "Stream",
    "Timer",
    "Trial",
    "TrialStatus",
    "TuningConfig",
    "TuningError",
    "TuningResult",
    "TuningStatistics",
    "UnavailableError",
    "UnknownDeviceError",
    "UnsupportedError",
    "WrongDeviceError",
    "avg_time_ms",
    "bench",
    "compile_kernel",
    "cpu_time",
    "cpu_timed",
    "create_event",
    "create_timer",
    "destroy_event",
    "disable",
    "empty",
    "enable",
    "enabled",
    "get_device",
    "get_kernel_stats",
    "is_enabled",
    "kernel_stats",
    "kernel_stats_table",
    "list_devices",
    "ops",
    "print_stats",
    "profiling",
    "record_event",
    "record_kernel_invocation",
    "release_cached_memory",
    "reset_stats",
    "synchronize_event",
    "time",
    "timed",
    "timer_destroy",
    "timer_elapsed_ms",
    "timer_start",
    "timer_stop",
    "to_device",
    "tuning",
    "use_stream",
    "with_profiling",
    "zeros",
]

# Loaded on first use: a program that only times kernels need not pay for the tuner.
_SUBPACKAGES = ("bench", "ops", "tuning")
_HOMES = {
    "enabled": "profiling",
    **dict.fromkeys(("KernelParams", "Operation"), "ops"),
    **dict.fromkeys(("KernelTuner", "PlatformInfo", "TuningStatistics"), "tuner"),
    **dict.fromkeys(("Problem", "Trial", "TrialStatus", "TuningConfig", "TuningResult"), "tuning"),
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"spoc.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"spoc.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'spoc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
