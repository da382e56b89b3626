// Streams through memory: reads `source`, and if WRITE also copies it. Each thread takes SPAN vectors.
__kernel void spoc_stream(__global uint4* target, __global const uint4* source) {
  const size_t first = get_group_id(0) * (get_local_size(0) * SPAN) + get_local_id(0);
  uint4 seen = (uint4)(0);
#pragma unroll 4
  for (int i = 0; i < SPAN; ++i) {
    const uint4 value = source[first + i * get_local_size(0)];
    if (WRITE) target[first + i * get_local_size(0)] = value;
    seen ^= value;
  }
  if (!WRITE && (seen.x ^ seen.y ^ seen.z ^ seen.w) == 0x9e3779b1u) target[first] = seen;  // keeps the reads
}
