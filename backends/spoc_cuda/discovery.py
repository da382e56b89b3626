"""Finds CUDA devices, or says why there are none."""

import functools

from cuda.bindings import driver as cu

from spoc.errors import UnavailableError
from spoc.protocol import DeviceInfo, DeviceKind, Feature, Language
from spoc_cuda.driver import call
from spoc_cuda.telemetry import driver_release

_OLDEST_DRIVER = 13000
_INSTALL_DRIVER = "install NVIDIA's driver, release 580 or later (Ubuntu: sudo ubuntu-drivers install)"


def driver_version() -> int:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
    return int(call(cu.cuDriverGetVersion))


def _start_driver() -> None:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise UnavailableError(
            "CUDA is unavailable: no NVIDIA driver was found.",
            f"If this machine has an NVIDIA GPU, {_INSTALL_DRIVER}.",
        ) from error
    if status:
        raise UnavailableError(
            f"CUDA is unavailable: the driver did not start ({status.name}).",
            "Check that `nvidia-smi` lists a GPU and that $CUDA_VISIBLE_DEVICES does not hide it. "
            "After a driver update, restart the machine.",
        )
    version = driver_version()
    if version < _OLDEST_DRIVER:
        raise UnavailableError(
            f"CUDA is unavailable: the driver supports CUDA {version // 1000}.{version % 1000 // 10}, "
            "which is too old for the installed CUDA 13 packages.",
            f"To mend it, {_INSTALL_DRIVER}. Until then the same GPU works as `--device opencl`.",
        )


def _describe(index: int) -> DeviceInfo:
    device = call(cu.cuDeviceGet, index)

    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, key, device))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    memory = int(call(cu.cuDeviceTotalMem, device))
    version = driver_version()
    features = {
        Feature.FLOAT64: True,
        Feature.TENSOR_CORES: capability >= 80,
        Feature.WARPGROUP_MMA: capability == 90,
        Feature.PINNED_MEMORY: True,
        # Without this the host may not touch managed memory while any kernel runs.
        Feature.UNIFIED_MEMORY: attribute("CONCURRENT_MANAGED_ACCESS"),
        Feature.MAPPED_MEMORY: attribute("HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"),
    }
    return DeviceInfo(
        id=f"cuda:{index}",
        name=call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode(),
        kind=DeviceKind.GPU,
        platform="NVIDIA CUDA",
        driver=f"CUDA {version // 1000}.{version % 1000 // 10} {driver_release()}".strip(),
        architecture=f"sm_{capability}",
        hardware_id=f"pci-{attribute('PCI_BUS_ID'):02x}-{attribute('PCI_DEVICE_ID'):02x}",
        language=Language.CUDA_CPP,
        features=frozenset(feature for feature, present in features.items() if present),
        compute_units=attribute("MULTIPROCESSOR_COUNT"),
        total_memory=memory,
        max_allocation=memory,
        cache_sizes=(attribute("L2_CACHE_SIZE"),),
        warp_size=attribute("WARP_SIZE"),
        vector_bytes=4,
        max_threads_per_block=attribute("MAX_THREADS_PER_BLOCK"),
        max_block=(attribute("MAX_BLOCK_DIM_X"), attribute("MAX_BLOCK_DIM_Y"), attribute("MAX_BLOCK_DIM_Z")),
        max_grid=(attribute("MAX_GRID_DIM_X"), attribute("MAX_GRID_DIM_Y"), attribute("MAX_GRID_DIM_Z")),
        max_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


@functools.cache
def list_devices() -> tuple[DeviceInfo, ...]:
    _start_driver()
    return tuple(_describe(index) for index in range(call(cu.cuDeviceGetCount)))
