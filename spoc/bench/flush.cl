// Evicts the cache by reading a buffer of zeros. Writing would leave dirty lines, and the measured kernel
// would pay to write them back. Each thread reads READS elements of type ELEMENT.
__kernel void spoc_flush(__global ELEMENT* zeros) {
  __global ELEMENT* mine = zeros + get_group_id(0) * (get_local_size(0) * READS) + get_local_id(0);
  ELEMENT seen = 0;
#pragma unroll
  for (int i = 0; i < READS; ++i) seen |= mine[i * get_local_size(0)];
  if (seen) *mine = 0;  // never, but it keeps the reads
}

__kernel void spoc_empty(void) {}
