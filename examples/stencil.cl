// A 7 x 7 weighted stencil over an image that has a border of 3 on each side.
// A thread computes TILE_X x TILE_Y outputs. Its columns are adjacent, or a block's width apart if SPREAD.
#define SIDE 7

__kernel void stencil(__global float* restrict out, __global const float* restrict image,
                      __global const float* restrict weights, int width, int height) {
  const int step = SPREAD ? BLOCK_X : 1;
  const int x = get_group_id(0) * (BLOCK_X * TILE_X) + get_local_id(0) * (SPREAD ? 1 : TILE_X);
  const int y = get_global_id(1) * TILE_Y;
  float sums[TILE_Y][TILE_X] = {{0}};

#pragma unroll UNROLL
  for (int dy = 0; dy < SIDE; ++dy) {
#pragma unroll
    for (int dx = 0; dx < SIDE; ++dx) {
#pragma unroll
      for (int i = 0; i < TILE_Y; ++i) {
#pragma unroll
        for (int j = 0; j < TILE_X; ++j)
          sums[i][j] += weights[dy * SIDE + dx] * image[(y + i + dy) * (width + SIDE - 1) + x + j * step + dx];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < TILE_Y; ++i) {
#pragma unroll
    for (int j = 0; j < TILE_X; ++j) out[(y + i) * width + x + j * step] = sums[i][j];
  }
}
