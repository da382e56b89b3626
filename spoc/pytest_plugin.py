"""pytest's fixtures `spoc_device` and `spoc_bench`. Every pytest run loads this, so it imports little until used."""

from __future__ import annotations

from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import spoc
from spoc.errors import SpocError

if TYPE_CHECKING:
    from spoc.bench import Measurement

# Enough for `spoc compare` to tell, however slow the function.
_MIN_SAMPLES = 10
_TAKEN = pytest.StashKey[list[dict[str, Any]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("spoc")
    group.addoption(
        "--spoc-device",
        action="append",
        metavar="ID",
        help="A device (cuda:0) or backend (opencl) for spoc_device; can be repeated. By default, every device.",
    )
    group.addoption(
        "--spoc-save", default="spoc-bench.json", metavar="PATH", help="Where spoc_bench saves (spoc-bench.json)."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Saver(config))
    if config.getoption("spoc_device"):
        _devices(config)  # a wrong name is reported once, and not as each file's error


def _devices(config: pytest.Config) -> list[Any]:
    from spoc.device import fault_of
    from spoc.discovery import candidates_for

    try:
        if not (names := config.getoption("spoc_device")):
            return spoc.list_devices() or [spoc.get_device()]
        for name in names:
            spoc.get_device(name)  # one that was asked for must work
        return list(dict.fromkeys(d for name in names for d in candidates_for(name) if fault_of(d) is None))
    except SpocError as error:
        if names:
            raise pytest.UsageError(f"--spoc-device: {error}") from None
        return [pytest.param(None, id="no device", marks=pytest.mark.skip(reason=str(error)))]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "spoc_device" in metafunc.fixturenames:
        metafunc.parametrize(
            "spoc_device", _devices(metafunc.config), ids=lambda d: d.id, indirect=True, scope="session"
        )


@pytest.fixture(scope="session")
def spoc_device(request: pytest.FixtureRequest) -> spoc.Device:
    """Runs the test once on each working device."""
    device: spoc.Device = request.param
    return device


def _name_without_device(node_id: str, device_id: str) -> str:
    """A test's id without its device, so that results from different devices still match."""
    test, bracket, parameters = node_id.partition("[")
    if not bracket:
        return node_id
    others = f"-{parameters[:-1]}-".replace(f"-{device_id}-", "-", 1)[1:-1]
    return f"{test}[{others}]" if others else test


@pytest.fixture
def spoc_bench(request: pytest.FixtureRequest, spoc_device: spoc.Device) -> Callable[..., Measurement]:
    """`spoc_bench(fn, name=None, ...)` is `spoc.bench.measure` on `spoc_device`. A passing test's results are saved."""
    import attrs

    from spoc.profiling.device_record import record_of

    taken = request.node.stash.setdefault(_TAKEN, [])
    test = _name_without_device(request.node.nodeid, spoc_device.id)

    def bench(fn: Callable[[], object], *args: Any, name: str | None = None, **options: Any) -> Measurement:
        title = test if name is None else f"{test} {name}"
        if any(entry["name"] == title for entry in taken):
            raise spoc.ArgumentError(f"This test has already measured {title!r}. Give each call its own name=.")
        measured = spoc.bench.measure(spoc_device, fn, *args, **{"min_samples": _MIN_SAMPLES, **options})
        taken.append({"name": title, **attrs.asdict(measured), "ran_on": attrs.asdict(record_of(spoc_device.info))})
        return measured

    return bench


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.when == "call" and report.passed and item.stash.get(_TAKEN, None):
        import json

        # As text on the report, they also cross from pytest-xdist's workers.
        report.spoc_measurements = json.dumps(item.stash[_TAKEN])
    return report


class _Saver:
    """A pytest plugin that gathers the measurements of passing tests, and saves and prints them at the end."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._texts: list[str] = []
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "spoc_measurements") and not hasattr(self._config, "workerinput"):
            self._texts.append(report.spoc_measurements)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._texts:
            return
        import json

        from spoc.profiling.device_record import DeviceRecord
        from spoc.report.loading import read_measurements
        from spoc.report.results import of_measurements

        entries = {(entry["name"], entry["device"]): entry for text in self._texts for entry in json.loads(text)}
        named = read_measurements({"measurements": [entries[key] for key in sorted(entries)]})
        results = of_measurements("Benchmarks", named, [DeviceRecord(**entry["ran_on"]) for entry in entries.values()])
        path = Path(self._config.invocation_params.dir, self._config.getoption("spoc_save"))
        self._lines = [str(results)]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            spoc.report.save(results, path)
            self._lines.append(f"Saved to {path}")
        except (SpocError, OSError) as error:
            self._lines.append(f"Error: the results were not saved. {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("spoc")
            terminalreporter.line("\n".join(self._lines))
