"""A program to profile: frames go through three kernels, on two streams.

spoc profile --html report.html examples/pipeline.py
"""

from pathlib import Path

import numpy as np

import spoc

device = spoc.get_device()
side, terms, frames = (4096, 2048, 6) if device.info.kind == "gpu" else (1024, 64, 6)
pixels = side * side
brighten, blur, tone_curve = (
    spoc.compile_kernel(device, Path(__file__).with_suffix(".cl"), name, defines={"TERMS": terms})
    for name in ("brighten", "blur", "tone_curve")
)
launch = {"grid": pixels // 256, "block": 256}
streams = [device.create_stream() for _ in range(2)]
buffers = [[spoc.empty(device, pixels, kind=kind) for kind in ("device", "device", "pinned")] for _ in streams]
image = spoc.to_device(device, np.random.default_rng(0).random(pixels, np.float32), kind="pinned")

for frame in range(frames):
    a, b, result = buffers[frame % 2]
    with spoc.use_stream(streams[frame % 2]), spoc.span("frame"):
        a.copy_from(image)
        with spoc.span("exposure", flops=pixels, bytes=8 * pixels):
            brighten(b, a, 0.9, side, **launch)
        with spoc.span("smoothing", flops=4 * 5 * pixels, bytes=4 * 8 * pixels):
            for _ in range(2):
                blur(a, b, side, **launch)
                blur(b, a, side, **launch)
        with spoc.span("grading", flops=2 * terms * pixels, bytes=8 * pixels):
            tone_curve(a, b, side, **launch)
        result.copy_from(a)
with spoc.span("wait"):
    device.synchronize()
print(f"{frames} frames of {side} × {side} on {device.name}")
