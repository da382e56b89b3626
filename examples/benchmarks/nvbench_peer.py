"""Runs the timers' cases under NVBench (PyPI: cuda-bench). timers.py starts it, and reads its JSON."""

import sys

import torch
from cuda import bench
from timer_cases import all_cases, with_slow_host

import spoc

cases = all_cases(spoc.get_device("cuda"))


def run(state):
    fn = list(cases.values())[state.get_int64("case")]
    fn = with_slow_host(fn) if state.get_int64("slow") else fn
    with torch.cuda.stream(torch.cuda.ExternalStream(state.get_stream().addressof())):
        fn()
        torch.cuda.synchronize()
        state.exec(lambda launch: fn(), batched=False)


bench.register(run).add_int64_axis("case", range(len(cases))).add_int64_axis("slow", [0, 1]).set_timeout(0.3)
bench.run_all_benchmarks(sys.argv)
