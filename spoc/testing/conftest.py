"""Fixtures that run a test on every device present."""

import functools
from collections.abc import Iterator
from typing import Any

import pytest
from hypothesis import HealthCheck, settings

from spoc import profiling
from spoc.device import Device
from spoc.discovery import diagnose
from spoc.testing.delay import Delay

settings.register_profile(
    "spoc",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("spoc")

_delay_for = functools.cache(Delay)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "device" in metafunc.fixturenames:
        cases = [
            pytest.param(
                found.device,
                id=found.subject,
                marks=[pytest.mark.skip(found.fault.reason)] if found.fault else [],
            )
            for found in diagnose()
        ]
        metafunc.parametrize("device", cases)


@pytest.fixture
def delay(device: Device) -> Delay:
    return _delay_for(device)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPOC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("SPOC_DEVICE", raising=False)
        yield


@pytest.fixture(autouse=True)
def clean_profiling() -> Iterator[Any]:
    yield
    profiling.disable()
    profiling.reset_stats()
