// C = A B on any GPU. A block computes TILE_M x TILE_N of C, and a thread ROWS x COLUMNS of that, as
// squares of 4 x 4. Slices of TILE_K go through two buffers of shared memory: the next is fetched into
// registers while this one is multiplied. ALIGNED says that every row of A, B and C starts on a multiple
// of four elements. INDEX is an integer type that can count the elements of each matrix.
#include "../element.h"
#include "tile_order.h"

#define THREADS_M (TILE_M / ROWS)
#define THREADS_N (TILE_N / COLUMNS)
#define THREADS (THREADS_M * THREADS_N)
#define A_QUADS (TILE_M * TILE_K / 4)
#define B_QUADS (TILE_K * TILE_N / 4)
#define A_FETCHES ((A_QUADS + THREADS - 1) / THREADS)
#define B_FETCHES ((B_QUADS + THREADS - 1) / THREADS)
// A is stored transposed. The padding spreads those stores over the banks.
#define A_PITCH (TILE_M / 4 + 1)
// A warp covers 4 x 8 threads, so that its reads of each tile fit in one transaction.
#define LANES_N (THREADS_N < 8 ? THREADS_N : 8)

// Up to four elements; zeros past the first `count`.
static inline real4 fetch(__global const stored* p, INDEX count) {
  if (ALIGNED) return count > 0 ? load4(p) : (real4)(0);
  return (real4)(count > 0 ? load(p) : 0, count > 1 ? load(p + 1) : 0, count > 2 ? load(p + 2) : 0,
                 count > 3 ? load(p + 3) : 0);
}

static inline void put(real4 v, __global stored* p, INDEX count) {
  if (ALIGNED) {
    if (count > 0) store4(v, p);
    return;
  }
  if (count > 0) store(v.x, p);
  if (count > 1) store(v.y, p + 1);
  if (count > 2) store(v.z, p + 2);
  if (count > 3) store(v.w, p + 3);
}

__kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void multiply(__global stored* restrict c, __global const stored* restrict a, __global const stored* restrict b,
              INDEX m, INDEX n, INDEX k) {
  __local real4 a_tiles[2][TILE_K][A_PITCH];
  __local real4 b_tiles[2][TILE_K][TILE_N / 4];

  int tile_row, tile_column;
  find_tile(get_group_id(0), (m - 1) / TILE_M + 1, (n - 1) / TILE_N + 1, &tile_row, &tile_column);
  const INDEX first_row = (INDEX)tile_row * TILE_M, first_column = (INDEX)tile_column * TILE_N;
  const uint thread = get_local_id(0);
  const uint down = thread / LANES_N % THREADS_M;
  const uint across = thread / (LANES_N * THREADS_M) * LANES_N + thread % LANES_N;

  // Rows of A past the edge repeat the last one. Their results are not stored.
  __global const stored* a_from[A_FETCHES];
  __global const stored* b_from[B_FETCHES];
  const uint a_depth = thread % (TILE_K / 4) * 4, b_quad = thread % (TILE_N / 4);
  const INDEX b_columns = n - first_column - (INDEX)b_quad * 4;
#define A_ROW(f) (thread / (TILE_K / 4) + (f) * (THREADS / (TILE_K / 4)))
#define B_ROW(f) (thread / (TILE_N / 4) + (f) * (THREADS / (TILE_N / 4)))
#define FETCHES_A(f) (A_QUADS % THREADS == 0 || A_ROW(f) < TILE_M)
#define FETCHES_B(f) (B_QUADS % THREADS == 0 || B_ROW(f) < TILE_K)
#pragma unroll
  for (int f = 0; f < A_FETCHES; ++f) a_from[f] = a + min(first_row + (INDEX)A_ROW(f), m - 1) * k + a_depth;
#pragma unroll
  for (int f = 0; f < B_FETCHES; ++f) b_from[f] = b + (size_t)B_ROW(f) * n + first_column + b_quad * 4;

  real4 sums[ROWS][COLUMNS / 4], a_next[A_FETCHES], b_next[B_FETCHES];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
#pragma unroll
    for (int j = 0; j < COLUMNS / 4; ++j) sums[i][j] = (real4)(0);
  }

  // Each pass fetches the slice that has `left` of k to go, and multiplies the one before it.
  int buffer = 0;
  for (INDEX left = k; left > -TILE_K; left -= TILE_K) {
#pragma unroll
    for (int f = 0; f < A_FETCHES; ++f) {
      a_next[f] = fetch(a_from[f], FETCHES_A(f) ? left - (INDEX)a_depth : 0);
      a_from[f] += TILE_K;
    }
#pragma unroll
    for (int f = 0; f < B_FETCHES; ++f) {
      b_next[f] = fetch(b_from[f], FETCHES_B(f) && (INDEX)B_ROW(f) < left ? b_columns : 0);
      b_from[f] += (size_t)TILE_K * n;
    }

    if (left != k) {
#pragma unroll
      for (int p = 0; p < TILE_K; ++p) {
        real4 right[COLUMNS / 4];
#pragma unroll
        for (int j = 0; j < COLUMNS / 4; ++j) right[j] = b_tiles[buffer][p][across + j * THREADS_N];
#pragma unroll
        for (int i = 0; i < ROWS / 4; ++i) {
          const real4 column = a_tiles[buffer][p][down + i * THREADS_M];
#pragma unroll
          for (int j = 0; j < COLUMNS / 4; ++j) {
            sums[4 * i + 0][j] += column.x * right[j];
            sums[4 * i + 1][j] += column.y * right[j];
            sums[4 * i + 2][j] += column.z * right[j];
            sums[4 * i + 3][j] += column.w * right[j];
          }
        }
      }
    }

    buffer ^= 1;
#pragma unroll
    for (int f = 0; f < A_FETCHES; ++f) {
      if (!FETCHES_A(f)) continue;
      __local real* to = (__local real*)a_tiles[buffer][a_depth] + A_ROW(f);
      to[0] = a_next[f].x;
      to[4 * A_PITCH] = a_next[f].y;
      to[8 * A_PITCH] = a_next[f].z;
      to[12 * A_PITCH] = a_next[f].w;
    }
#pragma unroll
    for (int f = 0; f < B_FETCHES; ++f) {
      if (FETCHES_B(f)) b_tiles[buffer][B_ROW(f)][b_quad] = b_next[f];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const INDEX row = first_row + (INDEX)(down + i / 4 * THREADS_M) * 4 + i % 4;
#pragma unroll
    for (int j = 0; j < COLUMNS / 4; ++j) {
      const INDEX column = first_column + (INDEX)(across + j * THREADS_N) * 4;
      if (row < m) put(sums[i][j], c + row * n + column, n - column);
    }
  }
}
