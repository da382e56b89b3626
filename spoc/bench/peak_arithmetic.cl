// Multiply-adds on registers alone: CHAINS independent ones of type VECTOR, `steps` times over.
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

__kernel __attribute__((vec_type_hint(VECTOR))) void spoc_arithmetic(__global VECTOR* sink, float scale, int steps) {
  const VECTOR factor = (VECTOR)(scale), addend = (VECTOR)(1 - scale);
  VECTOR chains[CHAINS];
#pragma unroll
  for (int i = 0; i < CHAINS; ++i) chains[i] = (VECTOR)(scale * (i + get_global_id(0)));
#pragma unroll 8
  for (int step = 0; step < steps; ++step) {
#pragma unroll
    for (int i = 0; i < CHAINS; ++i) chains[i] = chains[i] * factor + addend;
  }
#pragma unroll
  for (int i = 1; i < CHAINS; ++i) chains[0] += chains[i];
  if (scale < 0) *sink = chains[0];  // never, but it keeps the work
}
