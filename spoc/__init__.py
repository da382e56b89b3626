"""Time, profile and tune GPU kernels through one interface on CUDA and OpenCL.

Importing spoc loads no driver and starts nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spoc import bench, compat, ops, profiling, report, tuning
    from spoc.autotuning import autotune
    from spoc.compiler import Kernel, PassConfigKey, PassContext, Resources, compile_kernel
    from spoc.device import Device, Stream, use_stream
    from spoc.discovery import get_device, list_devices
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
    from spoc.memory import (
        Buffer,
        DevicePtr,
        DevicePtrMut,
        DeviceRepr,
        DeviceSlice,
        HostBuffer,
        HostSlice,
        MemoryKind,
        SyncOnDrop,
        device_dtype,
        empty,
        from_dlpack,
        from_pyopencl,
        import_memory,
        int128,
        release_cached_memory,
        stream_synced_mut_slice,
        stream_synced_slice,
        to_device,
        uint128,
        zeros,
    )
    from spoc.ops import KernelParams, Operation
    from spoc.profiling import (
        DeviceEvent,
        KernelStats,
        Profile,
        Profiler,
        ProfileRow,
        Recording,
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
        record_profile,
        reset_stats,
        span,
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
    "DevicePtr",
    "DevicePtrMut",
    "DeviceRepr",
    "DeviceSlice",
    "EventDestroyedError",
    "EventError",
    "EventNotRecordedError",
    "Feature",
    "FormatVersionError",
    "HostBuffer",
    "HostSlice",
    "Kernel",
    "KernelParams",
    "KernelStats",
    "KernelTuner",
    "LaunchError",
    "MemoryKind",
    "Operation",
    "OutOfMemoryError",
    "PassConfigKey",
    "PassContext",
    "PlatformInfo",
    "Problem",
    "Profile",
    "ProfileRow",
    "Profiler",
    "Recording",
    "Resources",
    "SpocError",
    "SpocWarning",
    "Stream",
    "SyncOnDrop",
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
    "autotune",
    "avg_time_ms",
    "bench",
    "compat",
    "compile_kernel",
    "cpu_time",
    "cpu_timed",
    "create_event",
    "create_timer",
    "destroy_event",
    "device_dtype",
    "disable",
    "empty",
    "enable",
    "enabled",
    "from_dlpack",
    "from_pyopencl",
    "get_device",
    "get_kernel_stats",
    "import_memory",
    "int128",
    "is_enabled",
    "kernel_stats",
    "kernel_stats_table",
    "list_devices",
    "ops",
    "print_stats",
    "profiling",
    "record_event",
    "record_kernel_invocation",
    "record_profile",
    "release_cached_memory",
    "report",
    "reset_stats",
    "span",
    "stream_synced_mut_slice",
    "stream_synced_slice",
    "synchronize_event",
    "time",
    "timed",
    "timer_destroy",
    "timer_elapsed_ms",
    "timer_start",
    "timer_stop",
    "to_device",
    "tuning",
    "uint128",
    "use_stream",
    "with_profiling",
    "zeros",
]

# Each name is loaded on first use, from the lowest layer that has it, so a program pays only for what it uses.
_LAYERS = (
    "errors",
    "protocol",
    "device",
    "discovery",
    "memory",
    "profiling",
    "compiler",
    "tuning",
    "ops",
    "tuner",
    "autotuning",
)
_MODULES = ("abilities", "bench", "compat", "report", "testing", *_LAYERS)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"spoc.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'spoc' has no attribute {name!r}")
    layers = (importlib.import_module(f"spoc.{layer}") for layer in _LAYERS)
    value = getattr(next(layer for layer in layers if name in getattr(layer, "__all__", vars(layer))), name)
    if name != "enabled":  # which changes
        globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
