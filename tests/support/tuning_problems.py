"""Small problems whose candidates behave as a test tells them to."""

import numpy as np

import spoc

SOURCE = """
__kernel void add(__global float* y, __global const float* x, int n) {
  const int i = get_global_id(0);
  uint state = i | 1;
  for (int step = 0; step < 50 * WORK; ++step) state = (state ^ state >> 13) * 0x9e3779b1u;
  if (state == 0) return;  // never, but it keeps the work
#if FAULT == 1
  y[i + (1L << 40)] = 1;
#elif FAULT == 2
  while (((volatile __global const float*)x)[0] == x[0]) y[i] = 1;
#elif FAULT == 3
  this is not C;
#elif FAULT == 5
  if (i < n / 2) y[i] += x[i];
#elif FAULT == 6
  if (i == 0) y[n] += x[n];
#elif FAULT == 7
  if (i == 0) y[-1] = 0;
#elif FAULT == 8
  if (i == 0) ((__global float*)x)[n / 2] = 1000;
  if (i == n / 2) { y[i] += 0.5f; return; }
#endif
  if (i < n && FAULT != 5) y[i] += x[i];
}
"""
# It takes some microseconds, since on a busy GPU the timer cannot tell an almost empty kernel from none.
ONES = """
__kernel void ones(__global float* y) {
  uint state = get_global_id(0) | 1;
  for (int step = 0; step < 5000; ++step) state = (state ^ state >> 13) * 0x9e3779b1u;
  y[get_global_id(0)] = state != 0;
}
"""
GOOD, WILD, ENDLESS, SYNTAX, HUGE_BLOCK, HALF, PAST_END, BEFORE_START, SPOILS_INPUT = range(9)
ALSO_GOOD = 9


def problem(faults=(GOOD,), work=(1,), n=1024, y=None, **options):
    """`y += x`. WORK makes a candidate slower, and FAULT breaks it."""
    y = np.random.default_rng(n).random(n, np.float32) if y is None else y
    x = np.full(n, 0.5, np.float32)
    options = {"source": SOURCE, "expected": {0: y + x}, "grid": f"cdiv({n}, 64)", **options}
    options.setdefault("block", lambda p: 1 << 20 if p["FAULT"] == HUGE_BLOCK else 64)
    return spoc.Problem(name="add", args=[y, x, n], params={"FAULT": faults, "WORK": work}, **options)


def tuner(device, folder, **config):
    # The budget is long so that a slow machine still tries every candidate, and the finals are cut short.
    config = {"max_tuning_time_secs": 120, "benchmark_iterations": 3, "warmup_iterations": 1, **config}
    return spoc.KernelTuner.for_backend(device, spoc.TuningConfig(cache_dir=folder, **config))


def statuses(result, name="FAULT"):
    return {trial.params[name]: trial.status for trial in result.trials}
