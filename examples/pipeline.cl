// Three kernels over a square image, from one that only moves bytes to one that mostly computes.

__kernel void brighten(__global float* out, __global const float* in, float gain, int side) {
  int i = get_global_id(0);
  if (i < side * side) out[i] = gain * in[i];
}

__kernel void blur(__global float* out, __global const float* in, int side) {
  int i = get_global_id(0), last = side * side - 1;
  if (i > last) return;
  out[i] = 0.2f * (in[i] + in[max(i - 1, 0)] + in[min(i + 1, last)] + in[max(i - side, 0)] + in[min(i + side, last)]);
}

__kernel void tone_curve(__global float* out, __global const float* in, int side) {
  int i = get_global_id(0);
  if (i >= side * side) return;
  float x = in[i], y = 0.0f;
  for (int term = 0; term < TERMS; term++) y = y * x + 0.01f;
  out[i] = y;
}
