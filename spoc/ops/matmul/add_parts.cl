// Adds up the layers of a product that was split along k, in a fixed order, and finishes each sum.
#include "../blocks/packs.h"
#include "product.h"

__kernel void add_parts(__global stored* spoc_restrict c, __global const real* spoc_restrict layers,
                        __global const stored* spoc_restrict bias, spoc_index count, spoc_index layer_size, spoc_index n,
                        int parts, real alpha, real beta) {
  const spoc_index at = get_global_id(0);
  if (at >= count) return;
  layers += at / layer_size * parts * layer_size + at % layer_size;
  real sum = 0;
#pragma unroll 4
  for (int part = 0; part < parts; ++part) sum += layers[part * layer_size];
  store(finish(sum, load(c + at), load(bias + at % n)), c + at);
}
