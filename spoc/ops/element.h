// An operation's element type: `stored` in memory, `real` in arithmetic. One of FLOAT16, BFLOAT16,
// FLOAT32 and FLOAT64 is defined. The 16-bit types compute in float, so they need no extension.
#pragma once

#if defined(FLOAT64)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define real double
#else
#define real float
#endif

#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)
#define real4 PASTE(real, 4)

// load4 and store4 need addresses aligned to four elements.
#if defined(FLOAT16)
#define stored half
#define load(p) vload_half(0, p)
#define store(x, p) vstore_half(x, 0, p)
#define load4(p) vload_half4(0, p)
#define store4(x, p) vstore_half4(x, 0, p)

#elif defined(BFLOAT16)
#define stored ushort
static inline ushort to_bfloat16(float x) {
  uint bits = as_uint(x);
  return isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}
static inline ushort4 to_bfloat16x4(float4 v) {
  return (ushort4)(to_bfloat16(v.x), to_bfloat16(v.y), to_bfloat16(v.z), to_bfloat16(v.w));
}
#define load(p) as_float((uint)*(p) << 16)
#define store(x, p) (*(p) = to_bfloat16(x))
#define load4(p) as_float4(convert_uint4(*(__global const ushort4*)(p)) << 16)
#define store4(x, p) (*(__global ushort4*)(p) = to_bfloat16x4(x))

#else
#define stored real
#define load(p) (*(p))
#define store(x, p) (*(p) = (x))
#define load4(p) (*(__global const real4*)(p))
#define store4(x, p) (*(__global real4*)(p) = (x))
#endif
