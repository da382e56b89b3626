// Running sums along rows. Each of a block's THREADS threads takes one row.
#include "element.h"

__kernel void cumsum(__global stored* y, __global const stored* x, spoc_index rows, spoc_index width) {
  const spoc_index row = get_global_id(0);
  real sum = 0;
  for (spoc_index i = 0; row < rows && i < width; ++i) {
    sum += load(x + row * width + i);
    store(sum, y + row * width + i);
  }
}
