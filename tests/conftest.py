import os
import subprocess
import sys
import textwrap
from pathlib import Path

import filelock
import pytest

import spoc
from spoc import cli
from spoc.compiler.build import compile_binary, prepare
from spoc.compiler.source import read_source
from spoc.compiler.targets import target_for
from spoc.ops.core.kernel_target import KernelTarget
from spoc.protocol import Language
from spoc.testing.conftest import clean_profiling, delay, private_cache, pytest_generate_tests  # noqa: F401
from tests.support import ROOT, fake_backend, tuning_problems


def _first(what, wanted):
    device = next((device for device in spoc.list_devices() if wanted(device)), None)
    return device or pytest.skip(f"needs {what}")


@pytest.fixture(scope="session", autouse=True)
def _own_device_lock(tmp_path_factory):
    """Tests that run side by side assert nothing about time, so they need not take turns to tune."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setenv("SPOC_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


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
def hopper(cuda):
    return cuda if KernelTarget(cuda.info).has_wgmma else pytest.skip("needs Hopper")


@pytest.fixture
def h100(nvrtc):
    """What operations are planned for, with no GPU."""
    return KernelTarget(target_for("sm_90a")[1])


@pytest.fixture
def roomy_gpu(cuda):
    """For arrays of more than 2³¹ elements."""
    return cuda if cuda.info.total_memory >= 32 << 30 else pytest.skip("needs 32 GiB")


@pytest.fixture
def torch(cuda):
    module = pytest.importorskip("torch", reason="needs PyTorch")
    return module if module.cuda.is_available() else pytest.skip("needs PyTorch with CUDA")


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy", reason="needs CuPy")


@pytest.fixture
def cupti(cuda):
    from spoc_cuda.libraries import load_cupti

    try:
        load_cupti()
    except spoc.UnavailableError as error:
        pytest.skip(error.reason)


@pytest.fixture
def counters_alone(tmp_path_factory):
    """Tests that read a GPU's counters take turns, with each other and with the one whose fault would end them too."""
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "counters.lock"):
        yield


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


@pytest.fixture
def spoc_main(monkeypatch, capsys, tmp_path):
    """Runs `spoc ...` in this process, which is quicker. Gives the exit code, the output and the errors."""

    def run(*args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["spoc", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        code, (output, errors) = ended.value.code, capsys.readouterr()
        return (1, output, errors + code) if isinstance(code, str) else (code, output, errors)

    return run


@pytest.fixture
def open_fake(monkeypatch):
    return fake_backend.install(monkeypatch)


@pytest.fixture
def fake(open_fake):
    return open_fake()


@pytest.fixture
def nvrtc():
    """Compiles for a CUDA target, with no GPU."""
    compiler = pytest.importorskip("spoc_cuda.compiler", reason="needs cuda-bindings")
    try:
        compiler.Compiler("sm_80")
    except spoc.UnavailableError as error:
        (pytest.fail if os.environ.get("SPOC_REQUIRE_NVRTC") else pytest.skip)(error.reason)

    def compile_for(target, source, name, defines=None):
        text = prepare(read_source(source, "cuda"), Language.CUDA_CPP, defines)
        return compile_binary(compiler.Compiler(target), text, name, None)

    return compile_for


@pytest.fixture
def new_tuner(tmp_path, monkeypatch):
    """Makes tuners that share one empty store, with compiled kernels from earlier tests."""
    monkeypatch.setattr("spoc.tuning.finals._FINAL_SECS", (0.2, 0.2))
    (shared := Path(os.environ["SPOC_CACHE_DIR"], "kernels")).mkdir(exist_ok=True)
    (folder := tmp_path / "cache").mkdir()
    (folder / "kernels").symlink_to(shared)
    return lambda device, **config: tuning_problems.tuner(device, folder, **config)
