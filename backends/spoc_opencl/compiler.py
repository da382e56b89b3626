"""OpenCL C to a driver's binary.

Programs are built through pyopencl's plain `_Program`: its `Program` adds a second cache, warns about
every build log, and leaves a file behind for each source that fails.
"""

import os
from typing import Any

import pyopencl as cl

from spoc.errors import CompileError
from spoc.protocol import Binary
from spoc_opencl import nvidia, signature
from spoc_opencl.driver import Driver, open_driver, translating

_OPTIONS = "-cl-kernel-arg-info"
# Variables through which drivers take compiler settings.
_SETTINGS = ("AMD_OCL_BUILD_OPTIONS", "CL_CONFIG_", "IGC_", "POCL_", "RUSTICL_")
_NOT_SETTINGS = ("POCL_CACHE_DIR", "POCL_DEBUG", "POCL_KERNEL_CACHE")


def _log(driver: Driver, program: Any) -> str:
    return str(program.get_build_info(driver.device, cl.program_build_info.LOG)).strip()


def build(driver: Driver, program: Any, name: str = "") -> Any:
    try:
        program._build(options=_OPTIONS.encode(), devices=[driver.device])
    except cl.Error as error:
        raise CompileError(f"Kernel {name!r} did not compile:", _log(driver, program) or str(error)) from None
    return program


def build_source(driver: Driver, source: str, name: str = "") -> Any:
    if driver.is_nvidia:
        source = nvidia.give_every_kernel_a_parameter(source)
    try:
        return build(driver, cl._cl._Program(driver.context, source), name)
    except CompileError as error:
        raise CompileError(error.summary, nvidia.apply_line_directives(error.log, source)) from None


class Compiler:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        device = driver.device
        settings = [
            f"{key}={value}"
            for key, value in sorted(os.environ.items())
            if key.startswith(_SETTINGS) and not key.startswith(_NOT_SETTINGS)
        ]
        versions = [device.platform.version, device.name, device.version, device.driver_version]
        self.identity = "\n".join([*versions, _OPTIONS, *settings])
        # CPUs of different generations can share a name, but not a binary.
        self.fingerprint = f"{self.identity}\n{_processor(driver)}"

    @translating
    def compile(self, source: str, name: str) -> Binary:
        def build_with(addition: str) -> Any:
            return build_source(self._driver, source + addition, name)

        program = build_with("")
        try:
            kernel = cl.Kernel(program, name)
            kernel.num_args  # noqa: B018  # NVIDIA's driver objects only now
        except cl.Error:
            raise CompileError(f"The source has no kernel called {name!r}.") from None
        parameters = signature.describe(kernel, self._driver.device, build_with)
        return Binary(
            image=bytes(program.get_info(cl.program_info.BINARIES)[0]),
            symbol=name,
            parameters=tuple(parameter for parameter in parameters if parameter.name != nvidia.FILLER),
            log=_log(self._driver, program),
        )


def _processor(driver: Driver) -> str:
    if driver.info.hardware_id != "cpu":
        return ""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return ""


def create_compiler(index: int) -> Compiler:
    return Compiler(open_driver(index))
