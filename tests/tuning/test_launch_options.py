"""`cluster=` and `cooperative=` in a problem and in `autotune`."""

import numpy as np
import pytest

import spoc

pytestmark = pytest.mark.untimed

RANKS = """
extern "C" __global__ void ranks(int* y, int n) {
  unsigned blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  for (int i = blockIdx.x * 64 + threadIdx.x; i < n; i += gridDim.x * 64) y[i] = blocks == CLUSTER ? 7 : 0;
}"""
ONE = "__kernel void one(__global int* y) { y[get_global_id(0)] = 1; }"


@pytest.mark.parametrize("sizes", [None, {"n": (999, 1001)}])
def test_candidates_and_the_winner_run_in_their_clusters(hopper, new_tuner, sizes):
    options = {"expected": lambda y, n: {0: np.full(n, 7, np.int32)}, "sizes": sizes, "tuner": new_tuner(hopper)}
    ranks = spoc.autotune(RANKS, "ranks", {"CLUSTER": [2, 4]}, 8, 64, cluster="CLUSTER", **options)
    ranks(y := spoc.to_device(hopper, np.ones(1000, np.int32)), 1000)
    assert set(y.tolist()) == {7}


def test_a_cooperative_candidate_that_does_not_fit_fails(cuda, new_tuner):
    args = [np.zeros(64 << 16, np.int32)]
    problem = spoc.Problem(ONE, "one", args, {"N": [1, 1 << 16]}, grid="N", block=64, check=False, cooperative=True)
    assert ["cooperative" in trial.message for trial in new_tuner(cuda).tune(problem).trials] == [False, True]


@pytest.mark.parametrize("options", [{"cluster": 2}, {"cooperative": True}])
def test_a_device_without_them_says_so(cpu, new_tuner, options):
    with pytest.raises(spoc.TuningError, match="neither clusters nor cooperative launches"):
        new_tuner(cpu).tune(spoc.Problem(ONE, "one", [np.zeros(8, np.int32)], grid=2, block=4, **options))
