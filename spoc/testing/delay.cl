// One thread works for `steps` dependent steps, then sets target = source + addend. It always ends.
__kernel void slow_add(__global int* target, __global const int* source, int addend, int count, long steps) {
  uint state = addend | 1;
  for (long i = 0; i < steps; ++i) state = (state ^ state >> 13) * 0x9e3779b1u;
  // Each step maps only 0 to 0, so this never holds; the compiler cannot know, and keeps the loop.
  if (state == 0) return;
  for (int i = 0; i < count; ++i) target[i] = source[i] + addend;
}
