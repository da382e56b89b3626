"""A real Dask scheduler and worker processes, started by Dask's own commands, on loopback."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support import ROOT

distributed = pytest.importorskip("distributed", reason="needs the cluster extra")
psutil = pytest.importorskip("psutil", reason="needs the cluster extra")

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]


def wait_until(condition, secs=60):
    deadline = time.monotonic() + secs
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Cluster(contextlib.ExitStack):
    """Its processes have a folder and a cache of their own, as on other machines."""

    def __init__(self, folder, workers, env=None, scheduler_options=(), security=None):
        super().__init__()
        paths = [ROOT, ROOT / "backends", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        self.folder, self.file = folder, folder / "scheduler.json"
        self._env = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
            "SPOC_CACHE_DIR": str(folder / "cache"),
            "DASK_TEMPORARY_DIRECTORY": str(folder),
            **(env or {}),
        }
        try:
            self.scheduler = self._start("scheduler", "--port", "0", *scheduler_options)
            for number in range(workers):
                self._start("worker", "--name", f"w{number}", "--nthreads", "1", "--memory-limit", "0")
            wait_until(self.file.exists)
            client = distributed.Client(scheduler_file=str(self.file), set_as_default=False, security=security)
            self.client, self.address = self.enter_context(client), client.scheduler.address
            client.wait_for_workers(workers, timeout=60)
        except BaseException:
            self.close()
            raise

    def _start(self, command, *options):
        words = [sys.executable, "-m", "dask", command, *LOOPBACK, "--scheduler-file", self.file, *options]
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                words, env=self._env, cwd=self.folder, stdout=log, stderr=log, start_new_session=True
            )

        @self.callback
        def stop():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        return process

    def pids(self):
        return self.client.run(os.getpid)

    def children(self):
        """The processes that run candidates."""
        children = (child for pid in self.pids().values() for child in psutil.Process(pid).children())
        return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]

    @contextlib.contextmanager
    def changed(self, address, device=None, version=None):
        def change(device, version):
            import spoc

            earlier = os.environ.get("SPOC_DEVICE", ""), spoc.__version__
            os.environ["SPOC_DEVICE"], spoc.__version__ = device or "", version or spoc.__version__
            return earlier

        earlier = self.client.run(change, device, version, workers=[address])[address]
        try:
            yield
        finally:
            self.client.run(change, *earlier, workers=[address])


def tls_settings(folder):
    """Dask's variables for a new self-signed certificate, and the same as an object."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    certificate, key = str(folder / "tls.pem"), str(folder / "tls.key")
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=spoc"
    subprocess.run([*words.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": certificate}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        settings |= {f"TLS__{role}__CERT": certificate, f"TLS__{role}__KEY": key}
    security = distributed.Security(tls_ca_file=certificate, tls_client_cert=certificate, tls_client_key=key)
    return {f"DASK_DISTRIBUTED__COMM__{name}": value for name, value in settings.items()}, security
