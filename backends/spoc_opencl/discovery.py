"""Finds OpenCL devices, or says why there are none."""

import functools
import os
import platform
import site
import sys
from pathlib import Path
from typing import Any

import pyopencl as cl

from spoc.errors import UnavailableError
from spoc.protocol import DeviceInfo, DeviceKind, Feature, Language


def _register_pip_runtime() -> None:
    """Intel's runtime from pip names a dead path in its .icd file, so the loader is told the real one."""
    library = "Library/bin/intelocl64.dll" if sys.platform == "win32" else "lib/libintelocl.so"
    known = [path for path in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if path]
    if any(Path(path).name == Path(library).name for path in known):
        return
    for prefix in (sys.prefix, site.getuserbase(), sys.base_prefix):
        if (path := Path(prefix, library)).exists():
            os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*known, str(path)])
            return


def _remedy() -> str:
    debian = "sudo apt-get install pocl-opencl-icd"
    if platform.machine().lower() in ("x86_64", "amd64") and sys.platform != "darwin":
        cpu = f"{sys.executable} -m pip install intel-opencl-rt intel-cmplr-lib-rt  (or: {debian})"
    else:
        cpu = debian
    return f"For a GPU, install its vendor's OpenCL driver. For a CPU device, run: {cpu}"


@functools.cache
def native_devices() -> tuple[Any, ...]:
    _register_pip_runtime()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise UnavailableError("OpenCL is unavailable: no driver was found.", _remedy()) from error
    devices = []
    complaints = []
    for found in platforms:
        try:
            devices += found.get_devices()
        except cl.Error as error:
            complaints.append(f" {found.name}: {error}.")
    if not devices:
        raise UnavailableError(f"OpenCL is unavailable: no driver has a device.{''.join(complaints)}", _remedy())
    # GPUs first, so that installing a CPU driver does not renumber them.
    return tuple(sorted(dict.fromkeys(devices), key=lambda device: list(DeviceKind).index(_kind(device))))


def _kind(device: Any) -> DeviceKind:
    if device.type & cl.device_type.CPU:  # first, since simulators claim every type
        return DeviceKind.CPU
    return DeviceKind.GPU if device.type & cl.device_type.GPU else DeviceKind.ACCELERATOR


def _optional(device: Any, *names: str) -> Any:
    """The first of these vendors' properties that the device has."""
    for name in names:
        try:
            return getattr(device, name)
        except (cl.Error, AttributeError):
            continue
    return None


def _host_cache_sizes() -> tuple[int, ...]:
    """Each CPU driver reports one level, and not the same one. Linux knows them all."""
    try:
        return tuple(
            int((level / "size").read_text().strip().removesuffix("K")) * 1024
            for level in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
            if (level / "type").read_text().strip() != "Instruction"
        )
    except (OSError, ValueError):
        return ()


def _describe(index: int, device: Any) -> DeviceInfo:
    kind = _kind(device)
    is_cpu = kind is DeviceKind.CPU
    name = device.name.strip()
    bus = _optional(device, "pci_bus_id_nv")
    major = _optional(device, "compute_capability_major_nv")
    warp = _optional(device, "warp_size_nv", "wavefront_width_amd", "preferred_work_group_size_multiple")
    caches = (is_cpu and _host_cache_sizes()) or (device.global_mem_cache_size,)
    features = {
        Feature.FLOAT64: "cl_khr_fp64" in device.extensions,
        Feature.PINNED_MEMORY: True,
        Feature.UNIFIED_MEMORY: os.environ.get("SPOC_OPENCL_SVM") != "0" and _optional(device, "svm_capabilities"),
        Feature.MAPPED_MEMORY: is_cpu and hasattr(os, "memfd_create"),
    }
    x, y, z = device.max_work_item_sizes[:3]
    return DeviceInfo(
        id=f"opencl:{index}",
        name=name,
        kind=kind,
        platform=device.platform.name.strip(),
        driver=device.driver_version.strip(),
        architecture=f"sm_{major}{device.compute_capability_minor_nv}" if major else device.version.strip(),
        hardware_id="cpu"
        if is_cpu
        else f"{name}-{index}"
        if bus is None
        else f"pci-{bus:02x}-{device.pci_slot_id_nv:02x}",
        language=Language.OPENCL_C,
        features=frozenset(feature for feature, present in features.items() if present),
        compute_units=device.max_compute_units,
        total_memory=device.global_mem_size,
        max_allocation=device.max_mem_alloc_size,
        cache_sizes=tuple(size for size in caches if size),
        warp_size=1 if is_cpu else warp or 1,
        vector_bytes=4 * device.native_vector_width_float,
        max_threads_per_block=device.max_work_group_size,
        max_block=(x, y, z),
        max_grid=(2**31 - 1, 2**31 - 1, 2**31 - 1),
        max_shared_bytes=device.local_mem_size,
    )


@functools.cache
def list_devices() -> tuple[DeviceInfo, ...]:
    return tuple(_describe(index, device) for index, device in enumerate(native_devices()))
