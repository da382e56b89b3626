// Transposes a batch of matrices that are too small for a tile each. A thread writes one element, and the cache
// serves the scattered reads.
#include "../blocks/element.h"

#define OWNED 1
#define OWNED_ROW(t, i) 0
#define OWNED_COLUMN(t, i) (t)

__kernel void gather(__global stored* spoc_restrict y, __global const stored* spoc_restrict x, spoc_index count) {
  const spoc_index at = get_global_id(0);
  const int place = at % (ROWS * COLUMNS);
  if (within(at < count)) ((__global bits*)y)[at] = ((__global const bits*)x)[at - place + place % ROWS * COLUMNS + place / ROWS];
}
