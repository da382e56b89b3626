"""One device's pyopencl context, and the driver's errors turned into spoc's."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import pyopencl as cl

from spoc.errors import DeviceError, DeviceFaultError, LaunchError, OutOfMemoryError, SpocError
from spoc_opencl.discovery import list_devices, native_devices

P = ParamSpec("P")
R = TypeVar("R")

_Status = cl.status_code
_NO_MEMORY = {_Status.MEM_OBJECT_ALLOCATION_FAILURE, _Status.OUT_OF_HOST_MEMORY, _Status.INVALID_BUFFER_SIZE}
_BAD_LAUNCH = {_Status.INVALID_WORK_GROUP_SIZE, _Status.INVALID_WORK_ITEM_SIZE, _Status.OUT_OF_RESOURCES}
# Drivers have no code for a fault. NVIDIA's answers with one of these, or with its own -9999.
_FAULTS = {
    _Status.INVALID_COMMAND_QUEUE,
    _Status.OUT_OF_RESOURCES,
    _Status.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
    -9999,
}


def error_for(error: Any) -> SpocError:
    message = f"{error}."
    if error.code in _NO_MEMORY or error.routine == "clSVMAlloc":
        return OutOfMemoryError(f"{message} Free some buffers, or use a smaller size.")
    if error.code in _BAD_LAUNCH and error.routine == "clEnqueueNDRangeKernel":
        return LaunchError(f"{message} Use a smaller block, or less local memory.")
    if error.code in _FAULTS:
        return DeviceFaultError(
            f"{message} A kernel has probably faulted, and only a new process can use the device again. "
            "Oclgrind finds the line."
        )
    return DeviceError(f"{message} `spoc doctor` checks the driver.")


def translating(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def translated(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except cl.Error as error:
            raise error_for(error) from error

    return translated


class Driver:
    def __init__(self, index: int) -> None:
        self.info = list_devices()[index]
        self.device = native_devices()[index]
        self.context = cl.Context([self.device])
        self.is_nvidia = self.info.platform == "NVIDIA CUDA"
        self.has_svm = os.environ.get("SPOC_OPENCL_SVM") != "0" and _has_svm(self.device)

    def create_queue(self) -> Any:
        return cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)


def _has_svm(device: Any) -> bool:
    try:
        return bool(device.svm_capabilities & cl.device_svm_capabilities.COARSE_GRAIN_BUFFER)
    except (cl.Error, AttributeError):  # OpenCL 1.2
        return False


@functools.cache
@translating
def open_driver(index: int) -> Driver:
    return Driver(index)
