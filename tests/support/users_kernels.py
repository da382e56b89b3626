"""Each way in which a user's kernel comes to be tuned. A sample store holds their winners, so none may be edited."""

import shutil

import numpy as np

import spoc
from spoc.tuning.formats import load_problem
from tests.support import SAMPLES

BODY = """\
__kernel void scale(__global float* y, __global const float* x, float a, int n) {
  for (int i = get_global_id(0); i < n; i += get_global_size(0)) y[i] = a * x[i];
}
"""
COMMENT = "// Größe: 4 × 4 µm, “naïve” – 3 €\n"
N = 256
X = np.arange(N, dtype=np.float32)
BLOCKS = {"BLOCK": [32, 64]}


def scaling(source, **options):
    options = {"grid": "n // BLOCK", "block": "BLOCK", "expected": {0: 2 * X}, **options}
    return spoc.Problem(source, "scale", [np.zeros_like(X), X, 2.0, N], BLOCKS, **options)


def saved(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def with_headers(folder):
    saved(folder / "include" / "types.h", b"#pragma once\ntypedef float real;\n")
    saved(folder / "body.h", b"#ifndef BODY\n#define BODY\n#include <types.h>\n" + BODY.encode() + b"#endif\n")
    main = saved(folder / "main.cl", b'#include <types.h>\n#include "body.h"\n#if 0\n#endif\n#include "body.h"\n')
    return scaling(main, grid=4, include_dirs=[folder / "include"])


def with_mixed_encodings(folder):
    saved(folder / "old.h", f"#pragma once\r\n{COMMENT}".encode("cp1252"))
    return scaling(saved(folder / "mixed.cl", f'{COMMENT}#include "old.h"\n{BODY}'.encode()))


def encoded(encoding, comment=COMMENT):
    text = (comment + BODY).replace("\n", "\r\n")
    return lambda folder: scaling(saved(folder / f"{encoding}.cl", text.encode(encoding)))


def from_file(name):
    return lambda folder: load_problem(shutil.copytree(SAMPLES / "formats", folder / name) / name).problem


def building(folder):
    def build(params):
        device = spoc.get_device()
        y, x = spoc.zeros(device, N), spoc.to_device(device, X)
        kernel = spoc.compile_kernel(device, BODY, "scale")
        return lambda: (kernel(y, x, 2.0, N, grid=1, block=params["BLOCK"]), y)[1]

    return spoc.Problem(build=build, params=BLOCKS, key=("scale", N), expected={0: 2 * X})


PROBLEMS = {
    "text": lambda folder: scaling(BODY),
    "no reference": lambda folder: scaling(BODY, expected=None),
    "functions": lambda folder: scaling(
        BODY,
        grid=lambda p: N // p["BLOCK"],
        constraints=[lambda p: p["BLOCK"] < 100, "BLOCK <= n"],
        defines=lambda p: {"HALF": p["BLOCK"] // 2},
        expected=lambda y, x, a, n: a * x,
        outputs=[0],
        objective=lambda measurement: max(measurement.samples_ms),
    ),
    "options": lambda folder: scaling(
        BODY, rtol=1e-3, default={"BLOCK": 64}, key={"v": 2}, compiler_options=["-DA=1 -D B", "-DC=a b"]
    ),
    "headers": with_headers,
    "mixed encodings": with_mixed_encodings,
    **{encoding: encoded(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")},
    "gbk": encoded("gbk", "// 向量缩放，每个线程处理若干元素\n"),
    "shift_jis": encoded("shift_jis", "// ベクトルを定数倍する。\n"),
    "TOML": from_file("version1.toml"),
    "KTT's T1": from_file("ktt.json"),
    "Kernel Tuner's T1": from_file("kernel_tuner.json"),
    "build": building,
}


def tune_all(tuner, folder):
    for name, make in PROBLEMS.items():
        yield name, tuner.tune(make(folder))
    with spoc.PassContext({"tl.enable_fast_math": True}):
        yield "fast math", tuner.tune(scaling(BODY))


def call_autotuned(tuner):
    scale = spoc.autotune(BODY, "scale", BLOCKS, "n // BLOCK", "BLOCK", tuner=tuner)
    y = spoc.zeros(tuner.device, N + 1)[1:]
    scale(y, spoc.to_device(tuner.device, X), 3.0, N)
    return y.numpy()
