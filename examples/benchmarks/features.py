"""What each of Hopper's features is worth to a bfloat16 matmul: it is tuned again with that feature switched off.

python examples/benchmarks/features.py [seconds to tune each]
"""

import sys

import torch
from common import report
from interleaving import new_tuner, time_in_turn

import spoc
from spoc import PassConfigKey as Key

SIZE = 4096
CONFIGS = {
    "all features": {},
    "no WGMMA": {Key.TL_DISABLE_WGMMA: True},
    "no TMA": {Key.TL_DISABLE_TMA_LOWER: True},
    "no warp specialisation": {Key.TL_DISABLE_WARP_SPECIALIZED: True},
    "no asynchronous copies": {Key.TIR_USE_ASYNC_COPY: False},
}


def product_under(config):
    context, out = spoc.PassContext(config), spoc.empty(device, (SIZE, SIZE), "bfloat16")

    def run():
        with context:
            return spoc.ops.matmul(*buffers, out=out, tuner=tuner, tune=True)

    return device, run


if __name__ == "__main__":
    device = spoc.get_device("cuda")
    tuner = new_tuner(device, float(sys.argv[1]) if sys.argv[1:] else 10)
    a, b = (torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device="cuda") for _ in "ab")
    buffers = spoc.from_dlpack(a), spoc.from_dlpack(b)
    ms = time_in_turn(
        {name: product_under(config) for name, config in CONFIGS.items()}, a.double() @ b.double(), "bfloat16"
    )
    print(device.name, device.info.driver)
    for name, time in ms.items():
        report(f"{name} / all features", ms["all features"] / time, detail=f"{2 * SIZE**3 / time / 1e9:.0f} TFLOP/s")
