import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import spoc
from spoc.testing.conftest import clean_profiling, delay, private_cache, pytest_generate_tests  # noqa: F401

ROOT = Path(__file__).resolve().parent.parent


def _first(what, wanted):
    device = next((device for device in spoc.list_devices() if wanted(device)), None)
    return device or pytest.skip(f"needs {what}")


@pytest.fixture
def one_device(private_cache):  # noqa: F811
    """For behaviour that is written once, above the backends."""
    return spoc.get_device()


@pytest.fixture
def cpu():
    """For kernels that never end or that write wildly."""
    return _first("a CPU device", lambda device: device.info.kind == "cpu")


@pytest.fixture
def cuda():
    return _first("an NVIDIA GPU", lambda device: device.backend == "cuda")


@pytest.fixture
def torch(cuda):
    module = pytest.importorskip("torch", reason="needs PyTorch")
    return module if module.cuda.is_available() else pytest.skip("needs PyTorch with CUDA")


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy", reason="needs CuPy")


@pytest.fixture
def child_env():
    """Lets a child process import this checkout from any folder, installed or not."""
    paths = [ROOT, ROOT / "backends", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}


@pytest.fixture
def python(child_env, tmp_path):
    """Runs Python in a new process, in a scratch folder. `code` goes to its standard input."""

    def run(*args, code=None, env=None, check=True):
        done = subprocess.run(
            [sys.executable, *map(str, args)],
            input=code and textwrap.dedent(code),
            env=child_env | (env or {}),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def command(python, tmp_path):
    """Runs `spoc ...`, with a cache of its own. It may never print a traceback."""

    def run(*args, env=None, check=True):
        done = python("-m", "spoc", *args, env={"SPOC_CACHE_DIR": str(tmp_path / "cache"), **(env or {})}, check=check)
        assert "Traceback" not in done.stderr
        return done

    return run
