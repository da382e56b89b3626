"""What the tests share: a fake backend, small problems, a Dask cluster, and where the samples lie."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "tests" / "samples"
