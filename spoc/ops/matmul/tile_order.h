// Which tile of C a block computes. Blocks that run together cover a band of eight tile rows, and so
// share rows of A and columns of B in the L2 cache.
#pragma once

static inline void find_tile(int block, int tiles_down, int tiles_across, int* tile_row, int* tile_column) {
  const int band = block / tiles_across / 8, within = block - band * 8 * tiles_across;
  const int height = min(8, tiles_down - band * 8);
  *tile_row = band * 8 + within % height;
  *tile_column = within / height;
}
