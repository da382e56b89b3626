"""Tunes a Triton matmul with spoc. It needs an NVIDIA GPU, PyTorch and Triton."""

import torch
import triton
import triton.language as tl

import spoc

SIZE = 4096
PARAMS = {"TILE_M": [64, 128], "TILE_N": [64, 128, 256], "TILE_K": [32, 64], "num_warps": [4, 8]}


@triton.jit
def product(a, b, c, size, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    depth = tl.arange(0, TILE_K)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, size, TILE_K):
        left = tl.load(a + rows * size + start + depth[None, :])
        right = tl.load(b + (start + depth[:, None]) * size + columns)
        total = tl.dot(left, right, total)
    tl.store(c + rows * size + columns, total.to(tl.float16))


def grid(params):
    return SIZE // params["TILE_M"], SIZE // params["TILE_N"]


def triton_problem(a, b):
    c = torch.empty_like(a)

    def build(params):
        def run():
            product[grid(params)](a, b, c, SIZE, **params)
            return c

        return run

    return spoc.Problem(build=build, params=PARAMS, name="product", key=(SIZE, product.src), expected=a @ b)


if __name__ == "__main__":
    a, b = torch.randn(2, SIZE, SIZE, device="cuda", dtype=torch.float16)
    result = spoc.KernelTuner.for_backend("cuda").tune(triton_problem(a, b), progress=True)
    print(result)
    torch.testing.assert_close(result.kernel(), a @ b, rtol=1e-2, atol=0.1)
