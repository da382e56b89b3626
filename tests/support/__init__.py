"""What the tests share: a fake backend, small problems, a Dask cluster, and where the samples lie."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "tests" / "samples"
# The environment of a process that finds no device at all.
NO_DRIVERS = {
    "CUDA_VISIBLE_DEVICES": "",
    "OCL_ICD_VENDORS": "/nonexistent",
    "OCL_ICD_FILENAMES": "/none/libintelocl.so",
}
