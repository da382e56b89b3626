// An operation's element type: `stored` in memory, `bits` where it is only moved, `real` in arithmetic.
// One of FLOAT16, BFLOAT16, FLOAT32 and FLOAT64 is defined. The 16-bit types compute in float, so they need
// no extension.
#pragma once

#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)
#define UNROLLED _Pragma("unroll")
// A bounds guard. Without GUARDS, tiles divide the shape.
#define within(condition) (!GUARDS || (condition))

#if defined(FLOAT64)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define real double
#else
#define real float
#endif

// OpenCL's fast math assumes finite values.
#ifndef __FAST_RELAXED_MATH__
#define ENDLESS INFINITY
#elif defined(FLOAT64)
#define ENDLESS DBL_MAX
#else
#define ENDLESS FLT_MAX
#endif

#if defined(FLOAT16)
#define stored half
#define bits ushort
#define ITEM_BYTES 2
static inline float from_bits(ushort x) { return vload_half(0, (const half*)&x); }
static inline ushort to_bits(float x) {
  ushort rounded;
  vstore_half(x, 0, (half*)&rounded);
  return rounded;
}

#elif defined(BFLOAT16)
#define stored ushort
#define bits ushort
#define ITEM_BYTES 2
static inline float from_bits(ushort x) { return as_float((uint)x << 16); }
static inline ushort to_bits(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  ushort rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
  return rounded;
#else
  const uint word = as_uint(x);
  return x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;  // to nearest, ties to even
#endif
}

#else
#define stored real
#define bits real
#ifdef FLOAT64
#define ITEM_BYTES 8
#else
#define ITEM_BYTES 4
#endif
#define from_bits(x) (x)
#define to_bits(x) (x)
#endif

#define load(p) from_bits(*(__global const bits*)(p))
#define store(x, p) (*(__global bits*)(p) = to_bits(x))
