// A 16-bit product that is small, or has few rows. Its operands go from global memory straight to the registers that
// the tensor cores read, so the first load waits for no barrier and no tensor map.
//
// A block has one tile of TILE_M x TILE_N. Its warps take turns along k, STAGES slices at a time, and then add up their
// sums in shared memory, in a fixed order. ALIGNED says that C's rows start on 16 bytes.
#include "../blocks/mma.cuh"
#include "reciprocal.cuh"
typedef float value;
#include "../blocks/activations.h"
#define activate_none(x) (x)

constexpr int SLICE_DEPTH = 4 * CHUNK, PITCH = TILE_N + 4;

template <int WORDS> void load_words(unsigned* words, const stored* from, bool is_inside) {
  struct __align__(4 * WORDS) Run { unsigned at[WORDS]; };
  const Run run = is_inside ? *(const Run*)from : Run{};
  UNROLLED for (int i = 0; i < WORDS; ++i) words[i] = run.at[i];
}

// A tile's side has groups of eight. They are interleaved unless the operand lies along k, so that what a lane loads
// is contiguous either way.
#define PLACE(K_MAJOR, SIZE, group, member) (K_MAJOR * (8 * (group) + (member)) + (1 - K_MAJOR) * (SIZE / 8 * (member) + (group)))

// A lane's share of SIZE rows of A, or columns of B: one of each group, at eight neighbouring places along k.
// The instruction expects other places, but any order of k will do that both operands share.
template <int SIZE, bool K_MAJOR> struct Slice {
  static constexpr int GROUPS = SIZE / 8;
  unsigned words[4 * GROUPS];

  void load(const stored* matrix, spoc_index pitch, spoc_index first, spoc_index size, spoc_index depth, spoc_index k) {
    first += PLACE(K_MAJOR, SIZE, 0, threadIdx.x % 32 / 4), depth += threadIdx.x % 4 * CHUNK;
    if constexpr (K_MAJOR) {
      UNROLLED for (int i = 0; i < GROUPS; ++i)
        load_words<4>(words + 4 * i, matrix + (first + 8 * i) * pitch + depth, first + 8 * i < size && depth < k);
    } else {
      UNROLLED for (int i = 0; i < CHUNK; ++i)
        load_words<GROUPS / 2>(words + GROUPS / 2 * i, matrix + (depth + i) * pitch + first, first < size && depth + i < k);
    }
  }

  unsigned pair(int group, int i) const {
    if (group >= GROUPS) return 0;  // the instruction has 16 rows
    if constexpr (K_MAJOR) return words[4 * group + i];
    else return __byte_perm(words[GROUPS * i + group / 2], words[GROUPS * i + (GROUPS + group) / 2], group % 2 ? 0x7632 : 0x5410);
  }
};

using Left = Slice<TILE_M, A_K_MAJOR>;
using Right = Slice<TILE_N, B_K_MAJOR>;
constexpr int STRIPS = (Left::GROUPS + 1) / 2;

// The places of one warp's sums.
#define THREADS 32
#define OWNED (TILE_M * TILE_N / 32)
#define OWNED_ROW(t, i) PLACE(A_K_MAJOR, TILE_M, (i) / (TILE_N / 4), (t) / 4)
#define OWNED_COLUMN(t, i) PLACE(B_K_MAJOR, TILE_N, (i) % (TILE_N / 4) / 2, (t) % 4 * 2 + (i) % 2)

// What the first load needs comes first, since each line of parameters is a miss in the constant cache.
__global__ void __launch_bounds__(512)
multiply(const stored* spoc_restrict a, const stored* spoc_restrict b, spoc_index m, spoc_index n, spoc_index k,
         spoc_index a_pitch, spoc_index b_pitch, unsigned across, Reciprocal by_across, stored* spoc_restrict c,
         const stored* spoc_restrict bias, float alpha, float beta, unsigned per_matrix, unsigned inner, Reciprocal by_matrix,
         Reciprocal by_inner, spoc_index a_outer, spoc_index a_inner, spoc_index b_outer, spoc_index b_inner) {
  extern __shared__ __align__(16) float of_warps[];
  unsigned tile = blockIdx.x;
  if (BATCHED) {
    const spoc_index batch = divided(tile, by_matrix), outer = divided(batch, by_inner), rest = batch - outer * inner;
    tile -= batch * per_matrix, a += outer * a_outer + rest * a_inner, b += outer * b_outer + rest * b_inner, c += batch * m * n;
  }
  const unsigned down = divided(tile, by_across), warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
  const spoc_index top = spoc_index(down) * TILE_M, first = spoc_index(tile - down * across) * TILE_N;

  float sums[STRIPS][Right::GROUPS][4] = {};
#pragma unroll 1
  for (spoc_index depth = warp * STAGES * SLICE_DEPTH; depth < k; depth += warps * STAGES * SLICE_DEPTH) {
    Left left[STAGES];
    Right right[STAGES];
    UNROLLED for (int i = 0; i < STAGES; ++i) right[i].load(b, b_pitch, first, n, depth + i * SLICE_DEPTH, k);
    UNROLLED for (int i = 0; i < STAGES; ++i) left[i].load(a, a_pitch, top, m, depth + i * SLICE_DEPTH, k);
    // What the end needs comes from memory meanwhile.
    if (__builtin_expect(depth == 0 && ((bias != 0) | (beta != 0)), 0)) {
      if (bias) asm volatile("prefetch.global.L1 [%0];" ::"l"(bias + first));
      if (beta != 0 && lane < TILE_M && top + lane < m) asm volatile("prefetch.global.L1 [%0];" ::"l"(c + (top + lane) * n + first));
    }
    UNROLLED for (int i = 0; i < 2 * STAGES; ++i)
      UNROLLED for (int strip = 0; strip < STRIPS; ++strip)
        UNROLLED for (int group = 0; group < Right::GROUPS; ++group) {
          unsigned of_a[4], of_b[2];
          UNROLLED for (int j = 0; j < 4; ++j) of_a[j] = left[i / 2].pair(2 * strip + j % 2, i % 2 * 2 + j / 2);
          UNROLLED for (int j = 0; j < 2; ++j) of_b[j] = right[i / 2].pair(group, i % 2 * 2 + j);
          mma(sums[strip][group], of_a, of_b);
        }
  }

  UNROLLED for (int i = 0; i < OWNED; ++i) {
    const int row = i / (TILE_N / 4), column = i % (TILE_N / 4);
    of_warps[(warp * TILE_M + OWNED_ROW(lane, i)) * PITCH + OWNED_COLUMN(lane, i)] = sums[row / 2][column / 2][row % 2 * 2 + i % 2];
  }
  __syncthreads();

#pragma unroll 1
  for (unsigned at = 4 * threadIdx.x; at < TILE_M * TILE_N; at += 4 * blockDim.x) {
    const spoc_index row = top + at / TILE_N, column = first + at % TILE_N;
    if (row >= m || column >= n) continue;
    float results[4] = {};
#pragma unroll 4
    for (unsigned part = 0; part < warps; ++part) {
      const float4 four = *(const float4*)(of_warps + (part * TILE_M + at / TILE_N) * PITCH + at % TILE_N);
      results[0] += four.x, results[1] += four.y, results[2] += four.z, results[3] += four.w;
    }
    stored* const to = c + (row * n + column);
    if (__builtin_expect((alpha != 1) | (beta != 0) | (bias != 0), 0)) {
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int inside = min(spoc_index(i), n - 1 - column);
        results[i] *= alpha;
        if (beta != 0) results[i] += beta * load(to + inside);
        if (bias) results[i] += load(bias + column + inside);
      }
    }
    UNROLLED for (float& result : results) result = ACTIVATE(result);
    if (ALIGNED) {
      *(uint2*)to = {round_pair(results[0], results[1]), round_pair(results[2], results[3])};
    } else {
      UNROLLED for (int i = 0; i < 4; ++i)
        if (column + i < n) store(results[i], to + i);
    }
  }
}
