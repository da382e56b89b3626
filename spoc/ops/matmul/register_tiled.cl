// C = A B on a CPU. pack_panels copies B into panels of VECTORS * VECTOR_WIDTH columns, so that
// multiply reads it in order. A work-item takes one panel and TILES tiles of ROWS rows, and keeps each
// tile of C in ROWS * VECTORS vector registers. UNROLL unrolls the loop over k.
#include "../element.h"

#define vector PASTE(real, VECTOR_WIDTH)
#define load_vector PASTE(vload, VECTOR_WIDTH)
#define store_vector PASTE(vstore, VECTOR_WIDTH)
#define PANEL (VECTORS * VECTOR_WIDTH)
#define PACKED_ROWS 16

// The kernels are vectorised already. Without this, Intel's compiler splits them up to vectorise across
// work-items.
#define ONE_ITEM __attribute__((reqd_work_group_size(1, 1, 1))) __attribute__((vec_type_hint(vector)))

#ifdef PACK_PANELS
// Each work-item packs PACKED_ROWS rows of B. The last panel is padded with zeros.
__kernel ONE_ITEM void pack_panels(__global real* restrict panels, __global const stored* restrict b, long n, long k) {
  const long first = get_global_id(0) * PACKED_ROWS, last = min(first + PACKED_ROWS, k);
  for (long column = 0; column < n; column += PANEL) {
    for (long row = first; row < last; ++row) {
      __global const stored* from = b + row * n + column;
      __global real* to = panels + column * k + row * PANEL;
      if (column + PANEL <= n) {
        for (int j = 0; j < PANEL; ++j) to[j] = load(from + j);
      } else {
        for (int j = 0; j < PANEL; ++j) to[j] = column + j < n ? load(from + j) : 0;
      }
    }
  }
}
#endif

#ifdef MULTIPLY
__kernel ONE_ITEM void multiply(__global stored* restrict c, __global const real* restrict a,
                                __global const real* restrict panels, long m, long n, long k) {
  // Neighbouring work-items share a panel, which stays in the core's cache.
  const long items_per_panel = (m + ROWS * TILES - 1) / (ROWS * TILES);
  const long column = get_global_id(0) / items_per_panel * PANEL;
  const long first = get_global_id(0) % items_per_panel * (ROWS * TILES), last = min(first + ROWS * TILES, m);
  __global const vector* panel = (__global const vector*)(panels + column * k);

  for (long row = first; row < last; row += ROWS) {
    __global const real* a_rows[ROWS];
    vector sums[ROWS][VECTORS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      a_rows[i] = a + min(row + i, m - 1) * k;  // rows past the edge repeat the last, and are not stored
#pragma unroll
      for (int j = 0; j < VECTORS; ++j) sums[i][j] = (vector)(0);
    }

#pragma unroll UNROLL
    for (long p = 0; p < k; ++p) {
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        const vector left = (vector)(a_rows[i][p]);
#pragma unroll
        for (int j = 0; j < VECTORS; ++j) sums[i][j] += left * panel[p * VECTORS + j];
      }
    }

    // The edges are handled from a copy: indexing `sums` by a variable would move it out of registers.
    real tile[ROWS * PANEL];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
#pragma unroll
      for (int j = 0; j < VECTORS; ++j) store_vector(sums[i][j], i * VECTORS + j, tile);
    }
    const int rows = min(m - row, (long)ROWS), columns = min(n - column, (long)PANEL);
    for (int i = 0; i < rows; ++i) {
      __global stored* to = c + (row + i) * n + column;
      for (int j = 0; j < columns; ++j) store(tile[i * PANEL + j], to + j);
    }
  }
}
#endif

#ifdef WIDEN
// A 16-bit A is widened once, and not again for every panel.
__kernel ONE_ITEM void widen(__global real* restrict wide, __global const stored* restrict a, long k) {
  const long start = get_global_id(0) * k;
  for (long i = start; i < start + k; ++i) wide[i] = load(a + i);
}
#endif
