"""Results with known figures, for the tests of reports and comparisons."""

import statistics

import numpy as np

import spoc
from spoc.bench import Measurement
from spoc.bench.intervals import median_interval
from spoc.profiling.batch import Batch, Label, Track, columns
from spoc.profiling.collector import Collector
from spoc.profiling.device_record import DeviceRecord
from spoc.report.results import of_measurements, of_profile

GPU = DeviceRecord(id="made-up:0", name="A GPU", platform="Made up", driver="1", compute_units=8)


def measurement(samples, device=GPU.id, **rates):
    samples = tuple(map(float, samples))
    times = {"median_ms": statistics.median(samples), "interval_ms": median_interval(samples), "host_ms": 0.01}
    return Measurement(**{"device": device, "samples_ms": samples, "method": "event", "warnings": (), **times, **rates})


def benchmark(samples_by_name, device=GPU, **rates):
    named = [(name, measurement(samples, device.id, **rates)) for name, samples in samples_by_name.items()]
    return of_measurements("Benchmark", named, [device])


def profile(name="saxpy", launches=20, device=GPU):
    """Launches of 1 ms each, 2 ms apart, inside one span."""
    collector, ids = Collector(1 << 20), np.arange(1, launches + 1)
    collector.began_ns = 0
    labels, tracks = (
        [Label("kernel", name, device.id), Label("span", name)],
        [Track(device.id, 1, name), Track("", 1, name)],
    )
    slices = np.concatenate([columns(ids * 0, 0, ids * 2e6 + 5000, 1e6, ids), [[1, 1, 0, (launches + 1) * 2e6, 0]]])
    collector.add(Batch(labels, tracks, slices, columns(ids, 1, ids * 2e6, 3000)))
    return of_profile(name, collector.finish([name], ended_ns=(launches + 1) * 2_000_000), [device])


def tuning(name="TILE"):
    ok, failed = spoc.TrialStatus.OK, spoc.TrialStatus.COMPILE_ERROR
    trials = [
        spoc.Trial({name: tile, "MODE": mode}, ok, ms, samples_ms=(ms, ms * 1.01), score=ms)
        for tile, mode, ms in [(8, name, 4.0), (16, name, 6.0), (16, "b", 2.0), (8, "b", 3.0)]
    ]
    trials.insert(2, spoc.Trial({name: 128, "MODE": "b"}, failed, message=f"in {name}\nerror: {name} is too large"))
    return spoc.TuningResult(
        best=trials[3], default=trials[0], ties=(), trials=tuple(trials), from_cache=False, verified=True, load=print
    )
