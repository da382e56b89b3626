"""The portable subset of OpenCL C. On OpenCL these check the expectations; on CUDA, the prelude."""

import math

import numpy as np
import pytest

import spoc

SETUP = """
#pragma OPENCL EXTENSION cl_khr_global_int32_base_atomics : enable
#define VECTOR float4
#define RAMP (float4) \\
  (1.0f, 2.0f, 3.0f, 4.0f)
#define JOIN(a, b) a##b
__constant float table[2] = {10.0f, 20.0f};
typedef struct { float a, b; } pair;
inline float second(__constant float* p) { return p[1]; }
static inline float first(local const float* p) { return p[0]; }
float4 twice(float4 v) { return (float4)(v.x * 2, v.y * 2, v.z * 2, v.w * 2); }
float corner(__local float rows[][2]) { return rows[0][0]; }
float from_private(__private pair* p) { return p->a + p->b; }
"""
LOCALS = """
  __local float shared[2], square[2][2];
  shared[0] = square[0][0] = in[5];
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  __local float* cursor;
  cursor = shared;
  const float one = in[1], two = in[2];
  const uint bits = (uint)in[6];
  float4 v = vload4(0, in + 1), w = v;
  float8 eight = vload8(1, in);
  float16 sixteen = (float16)(eight, v, v.lo, 98.0f, 99.0f);
  pair p = {one, two};
  w.y = 7; w.hi = v.lo; w *= 2; w -= v;
  long big = (long)in[1] << 40;
  unsigned long count = 0;
  #pragma unroll UNROLL
  for (int i = 0; i < 4; ++i) count += i;
"""
EXPRESSIONS = {
    "first(cursor) + second(table) + from_private(&p)": 28,
    "((float4)(one, two, 3, 4)).y": 2,
    "((VECTOR)(one, two, 3, 4)).x": 1,
    "((JOIN(float, 4))(one, two, 3, 4)).z": 3,
    "((float4)(two)).w": 2,
    "(RAMP).x + ((const float4)(one, two, 3, 4)).y + corner(square)": 8,
    "vload4(1, (__global const char*)in).z": -128,
    "rotate((ulong)big, (ulong)25) + rotate((uchar)bits, (uchar)6) + rotate((int)bits, -1)": 2 + 129 + 3,
    "mul_hi(-big, big) + mul_hi((ushort)(bits << 13), (ushort)4) + mul_hi((char)-bits, (char)64)": -65536 + 3 - 2,
    "((float3)(one, two, 3)).z + sizeof(float3)": 19,
    "twice(v).z": 6,
    "w.x + 10 * w.y + 100 * w.z": 21,
    "eight.s7 + eight.hi.x": 27,
    "sixteen.s9 + sixteen.sd + sixteen.sF": 103,
    "(2.0f / v).w + (-v).x + (v * v + 1).z": 9.5,
    "dot(v, v) + length((float2)(3 * one, 4))": 35,
    "fma(v, v, v).w + mad(one, two, two)": 24,
    "clamp(v, 2.0f, 3.0f).x + clamp(two, 0.0f, one) + clamp((int)bits, 0, 4)": 7,
    "fmax(v, 2.5f).x + fmin(v, w).z + max(bits, 7u) + min(big, (long)3)": 11.5,
    "mix(one, 5.0f, 0.25f) + step(two, one) + sign(-two)": 1,
    "sqrt(v).w + rsqrt(4 * one) + floor(v / 2).z + pown(two, 3) + powr(two, two)": 15.5,
    "exp(one) + log(v).y + tanh(one) + erf(one)": math.e + math.log(2) + math.tanh(1) + math.erf(1),
    "round(native_exp(one) + native_divide(6.0f, two) + native_sqrt(4 * one))": 8,
    "convert_int4(v * 1.9f).y + convert_float(bits) + convert_int(-1.9f * one)": 8,
    "as_uint(one) >> 23": 127,
    "as_float4(as_uint4(v) + (1u << 23)).z": 6,
    "(int)((convert_uint4(v) << 2 | 1) % 4).x + (~convert_int4(v)).x": -1,
    "popcount(bits) + clz(bits) + popcount(-(int)one) + clz((ulong)big)": 2 + 29 + 32 + 23,
    "rotate(bits, 30u) >> 31": 1,
    "mul_hi(bits << 29, 8u) + mul24(2, (int)bits) + mad24(2, 3, (int)bits)": 30,
    "select(one, two, (int)bits) + select(one, two, 0)": 3,
    "(big >> 39) + sizeof(long) + count": 16,
    "isnan(NAN) + isinf(INFINITY * one) + (FLT_MAX > 1e38f) + (INT_MIN < 0) + M_PI_F": 4 + math.pi,
}
EXPRESSIONS_KERNEL = "\n".join(
    [
        SETUP,
        "kernel void f(global float* restrict out, __global const float* in) {",
        LOCALS,
        *(f"  out[{index}] = {text};" for index, text in enumerate(EXPRESSIONS)),
        "}",
    ]
)
ATOMICS_KERNEL = """
__kernel __attribute__((reqd_work_group_size(16, 1, 1))) void f(volatile __global int* x) {
  __local int in_group;
  const int i = get_global_id(0);
  if (get_local_id(0) == 0) in_group = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  atomic_inc(&in_group);
  barrier(CLK_LOCAL_MEM_FENCE);
  atomic_add(x, in_group); atomic_sub(x + 1, 2); atomic_dec(x + 2); atomic_min(x + 3, -i); atomic_max(x + 4, i);
  atomic_or(x + 5, i); atomic_xor(x + 6, i + 1); atomic_and(x + 7, i); atomic_xchg(x + 8, 5);
  if (atomic_cmpxchg(x + 9, 0, 1) == 0) atomic_inc(x + 10);
}"""
HALF_KERNEL = """
__kernel void f(__global half* out, __global const half* in) {
  vstore_half(vload_half(1, in) / 3, 0, out);
  vstore_half4(vload_half4(1, in) * 2, 1, out);
}"""


def test_expressions(device):
    out, values = (
        spoc.zeros(device, len(EXPRESSIONS)),
        spoc.to_device(device, np.arange(16, dtype=np.float32)),
    )
    spoc.compile_kernel(device, EXPRESSIONS_KERNEL, "f", {"UNROLL": 2})(out, values, grid=1, block=1)
    assert dict(zip(EXPRESSIONS, out.numpy().tolist(), strict=True)) == pytest.approx(EXPRESSIONS, rel=1e-5)


def test_atomics(device):
    x = spoc.zeros(device, 11, "int32")
    spoc.compile_kernel(device, ATOMICS_KERNEL, "f")(x, grid=4, block=16)
    assert x.numpy().tolist() == [1024, -128, -64, -63, 63, 63, 64, 0, 5, 1, 1]


def test_half_as_storage(device):
    out, values = spoc.zeros(device, 8, "float16"), spoc.to_device(device, np.arange(8, dtype=np.float16))
    spoc.compile_kernel(device, HALF_KERNEL, "f")(out, values, grid=1, block=1)
    assert out.numpy().tolist() == [np.float16(1 / 3), 0, 0, 0, 8, 10, 12, 14]
