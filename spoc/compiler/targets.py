"""NVIDIA architectures to compile for, with no GPU present."""

import re
from typing import cast

from spoc import registry
from spoc.abilities import TARGET_COMPILERS
from spoc.compiler.resources import max_shared_bytes_of
from spoc.errors import ArgumentError
from spoc.protocol import COMPILER, Backend, DeviceInfo, DeviceKind, Feature, Language

# Of the usual card: an A100 and an H100. Only the ranking of an operation's candidates depends on it.
_COMPUTE_UNITS = {80: 108, 90: 132}


def target_for(arch: str) -> tuple[COMPILER, DeviceInfo]:
    """A compiler for an architecture such as "sm_90a", and a typical device of it."""
    found = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)([af]?)", arch.strip().lower())
    if found is None:
        raise ArgumentError(f"{arch!r} is not an architecture. Name one such as sm_80 or sm_90a.")
    capability = int(found[1] + found[2])
    name = f"sm_{capability}{found[3]}"
    features = {Feature.FLOAT64: True, Feature.TENSOR_CORES: capability >= 80, Feature.WARPGROUP_MMA: name == "sm_90a"}
    backend = cast(TARGET_COMPILERS, registry.import_backend(Backend.CUDA))
    return backend.compiler_for_target(name), DeviceInfo(
        id=name,
        name=name,
        kind=DeviceKind.GPU,
        platform="NVIDIA CUDA",
        driver="",
        architecture=f"sm_{capability}",
        hardware_id="",
        language=Language.CUDA_CPP,
        features=frozenset(feature for feature, is_present in features.items() if is_present),
        compute_units=_COMPUTE_UNITS.get(capability, 64),
        total_memory=1 << 40,
        max_allocation=1 << 40,
        cache_sizes=(),
        warp_size=32,
        vector_bytes=4,
        max_threads_per_block=1024,
        max_block=(1024, 1024, 64),
        max_grid=(2**31 - 1, 65535, 65535),
        max_shared_bytes=max_shared_bytes_of(capability),
    )
