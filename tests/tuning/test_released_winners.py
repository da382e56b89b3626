"""Winners that release 0.1.0 stored for users' kernels are still hits."""

import contextlib
import hashlib
import json
import os
import shutil
import sqlite3

import numpy as np
import pytest

import spoc
from tests.support import SAMPLES, users_kernels

pytestmark = pytest.mark.untimed


def released_compiler_identity(device):
    if device.backend == "cuda":
        from cuda.bindings import nvrtc

        target = device.info.architecture + "a" * (int(device.info.architecture.removeprefix("sm_")) >= 90)
        _, major, minor = nvrtc.nvrtcVersion()
        return f"nvrtc {1000 * major + 10 * minor} {target}"
    native = device.default_stream.handle.device
    settings = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith(("AMD_OCL_BUILD_OPTIONS", "CL_CONFIG_", "IGC_", "POCL_", "RUSTICL_"))
        and not name.startswith(("POCL_CACHE_DIR", "POCL_DEBUG", "POCL_KERNEL_CACHE"))
    ]
    versions = [native.platform.version, native.name, native.version, native.driver_version]
    return "\n".join([*versions, "-cl-kernel-arg-info", *settings])


def released_device_key(device):
    """As that release worked it out. It is a copy on purpose, so that a change to the library's own key shows."""
    info = device.info
    parts = [device.backend, info.platform, info.name, info.architecture, info.compute_units, info.driver]
    return hashlib.sha256(json.dumps([*parts, released_compiler_identity(device)]).encode()).hexdigest()[:32]


@pytest.fixture
def tuner(device, tmp_path):
    """On the sample store, as that release would have written it on this device. The problems' keys are untouched."""
    (folder := tmp_path / "store").mkdir()
    path = shutil.copy(SAMPLES / "store-v1-users-kernels.sqlite3", folder / "tuning.sqlite3")
    key, info = released_device_key(device), device.info
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(
            "UPDATE runs SET device_key = ?, backend = ?, platform = ?, device_name = ?, driver = ?",
            [key, str(device.backend), info.platform, info.name, info.driver],
        )
        db.execute("UPDATE trials SET device_key = ?", [key])
    return spoc.KernelTuner(spoc.TuningConfig(cache_dir=folder, max_trials=1), device=device)


def test_every_kind_of_problem_is_a_hit(tuner, tmp_path):
    assert [name for name, result in users_kernels.tune_all(tuner, tmp_path) if not result.from_cache] == []
    assert tuner.get_statistics().trials_run == 0


def test_an_autotuned_kernel_is_a_hit(tuner):
    np.testing.assert_array_equal(users_kernels.call_autotuned(tuner), 3 * users_kernels.X)
    statistics = tuner.get_statistics()
    assert (statistics.trials_run, statistics.cache_hits) == (0, 1)
