// C = A B for FLOAT16 or BFLOAT16 on tensor cores (sm_80 and later), accumulating in float. A block of
// WARPS_M x WARPS_N warps computes TILE_M x TILE_N of C. Asynchronous copies keep STAGES slices of TILE_K
// in shared memory. Rows of A and B must start on 16 bytes, which pad_rows arranges where they do not;
// ALIGNED says that C's do. INDEX is an integer type that can count the elements of each matrix.
#include "tile_order.h"

// Elements are only moved here, so they are plain bits. cuda_fp16.h would triple the compile time.
struct element { unsigned short bits; };
#ifdef BFLOAT16
#define PTX_TYPE "bf16"
#else
#define PTX_TYPE "f16"
#endif

// The unit of every copy: a chunk of eight elements, 16 bytes.
constexpr int CHUNK = 8;

// Copies a matrix to rows of `pitch` elements, a multiple of CHUNK, filling up with zeros.
__global__ void pad_rows(element* __restrict__ padded, const element* __restrict__ source, INDEX rows, INDEX columns,
                         INDEX pitch) {
  const INDEX chunk = (INDEX)blockIdx.x * blockDim.x + threadIdx.x;
  const INDEX row = chunk / (pitch / CHUNK), first = chunk % (pitch / CHUNK) * CHUNK;
  if (row >= rows) return;
  unsigned v[CHUNK];
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) v[i] = first + i < columns ? source[row * columns + first + i].bits : 0;
  ((uint4*)padded)[chunk] = {v[0] | v[1] << 16, v[2] | v[3] << 16, v[4] | v[5] << 16, v[6] | v[7] << 16};
}

#ifdef TILE_M
constexpr int THREADS = 32 * WARPS_M * WARPS_N;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int A_BYTES = TILE_M * TILE_K * 2, STAGE_BYTES = A_BYTES + TILE_K * TILE_N * 2;
constexpr int STEPS = TILE_K / 16;

// The byte at which a chunk lies in a tile of WIDTH elements a row. Chunks are permuted within each row,
// so that the eight rows that ldmatrix reads together fall in different banks.
template <int WIDTH> __device__ unsigned place(unsigned row, unsigned chunk) {
  return row * (WIDTH * 2) + (chunk ^ (WIDTH >= 64 ? row % 8 : row / 2 % 4)) * 16;
}

// One thread's share of copying tiles of HEIGHT x WIDTH: one column of chunks.
template <int HEIGHT, int WIDTH> struct TileCopy {
  static constexpr int ROWS_AT_ONCE = THREADS / (WIDTH / CHUNK), COPIES = (HEIGHT + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  __device__ static int row(int copy) { return threadIdx.x / (WIDTH / CHUNK) + copy * ROWS_AT_ONCE; }
  __device__ static int chunk() { return threadIdx.x % (WIDTH / CHUNK); }

  // A chunk outside the matrix is not read, and becomes zeros.
  __device__ static void start(int copy, unsigned tile, const element* from, bool inside) {
    if (HEIGHT % ROWS_AT_ONCE && row(copy) >= HEIGHT) return;
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(tile + place<WIDTH>(row(copy), chunk())),
                 "l"(from), "r"(inside ? 16 : 0));
  }
};
using CopyA = TileCopy<TILE_M, TILE_K>;
using CopyB = TileCopy<TILE_K, TILE_N>;

// A warp's operands for one step of 16 along k.
struct Fragments {
  unsigned a[WARP_M / 16][4], b[WARP_N / 16][4];

  __device__ void load(unsigned stage, int step, unsigned warp_row, unsigned warp_column) {
    const unsigned row = threadIdx.x % 16, half = threadIdx.x / 16 % 2;
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a[i][0]), "=r"(a[i][1]), "=r"(a[i][2]), "=r"(a[i][3])
                   : "r"(stage + place<TILE_K>(warp_row + row, 2 * step + half) + i * (16 * TILE_K * 2)));
#pragma unroll
    for (int j = 0; j < WARP_N / 16; ++j)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(b[j][0]), "=r"(b[j][1]), "=r"(b[j][2]), "=r"(b[j][3])
                   : "r"(stage + A_BYTES + place<TILE_N>(row, warp_column / CHUNK + 2 * j + half) + step * (16 * TILE_N * 2)));
  }

  __device__ void multiply(float (&sums)[WARP_M / 16][WARP_N / 8][4]) const {
#pragma unroll
    for (int i = 0; i < WARP_M / 16; ++i) {
#pragma unroll
      for (int across = 0; across < WARP_N / 8; ++across) {
        const int j = i % 2 ? WARP_N / 8 - 1 - across : across;  // back and forth, to reuse an operand
        float(&s)[4] = sums[i][j];
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
                     : "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3]), "r"(b[j / 2][j % 2 * 2]),
                       "r"(b[j / 2][j % 2 * 2 + 1]));
      }
    }
  }
};

__device__ unsigned round_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The result goes through shared memory, so that each row of C is written in whole chunks.
__device__ void write_tile(const float (&sums)[WARP_M / 16][WARP_N / 8][4], char* shared, unsigned warp_row,
                           unsigned warp_column, element* c, INDEX rows, INDEX columns, INDEX pitch) {
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < WARP_M / 8; ++i) {
#pragma unroll
    for (int j = 0; j < WARP_N / 8; ++j) {
      const float* pair = sums[i / 2][j] + i % 2 * 2;
      const unsigned chunk = place<TILE_N>(warp_row + 8 * i + lane / 4, warp_column / CHUNK + j);
      *(unsigned*)(shared + chunk + lane % 4 * 4) = round_pair(pair[0], pair[1]);
    }
  }
  __syncthreads();
  constexpr int AT_ONCE = ALIGNED ? CHUNK : 1;
#pragma unroll 8
  for (unsigned at = threadIdx.x * AT_ONCE; at < TILE_M * TILE_N; at += THREADS * AT_ONCE) {
    const int row = at / TILE_N, column = at % TILE_N;
    if (row >= rows || column >= columns) continue;
    const char* from = shared + place<TILE_N>(row, column / CHUNK) + column % CHUNK * 2;
    if (ALIGNED) *(uint4*)(c + row * pitch + column) = *(const uint4*)from;
    else c[row * pitch + column] = *(const element*)from;
  }
}

__global__ void __launch_bounds__(THREADS)
multiply(element* __restrict__ c, const element* __restrict__ a, const element* __restrict__ b, INDEX m, INDEX n,
         INDEX k, INDEX a_pitch, INDEX b_pitch) {
  extern __shared__ __align__(128) char shared[];
  const unsigned stages = __cvta_generic_to_shared(shared);
  const unsigned warp = threadIdx.x / 32, warp_row = warp / WARPS_N * WARP_M, warp_column = warp % WARPS_N * WARP_N;

  int tile_row, tile_column;
  find_tile(blockIdx.x, (m - 1) / TILE_M + 1, (n - 1) / TILE_N + 1, &tile_row, &tile_column);
  const INDEX first_row = (INDEX)tile_row * TILE_M, first_column = (INDEX)tile_column * TILE_N;

  // Rows and columns past the edge repeat the last ones. Their results are not stored.
  INDEX a_rows[CopyA::COPIES];
#pragma unroll
  for (int i = 0; i < CopyA::COPIES; ++i) a_rows[i] = min(first_row + CopyA::row(i), m - 1) * a_pitch;
  a += CopyA::chunk() * CHUNK;
  b += size_t(CopyB::row(0)) * b_pitch + min(first_column + CopyB::chunk() * CHUNK, b_pitch - CHUNK);

  // A slice is copied in STEPS parts, spread between the multiplications.
  INDEX to_copy = k;
  const auto copy_part = [&](unsigned stage, int part) {
#pragma unroll
    for (int i = part; i < CopyA::COPIES; i += STEPS)
      CopyA::start(i, stage, a + a_rows[i], CopyA::chunk() * CHUNK < to_copy);
#pragma unroll
    for (int i = part; i < CopyB::COPIES; i += STEPS)
      CopyB::start(i, stage + A_BYTES, b + size_t(i * CopyB::ROWS_AT_ONCE) * b_pitch, CopyB::row(i) < to_copy);
    if (part < STEPS - 1) return;
    asm volatile("cp.async.commit_group;");
    a += TILE_K, b += size_t(TILE_K) * b_pitch, to_copy -= TILE_K;
  };
  const auto await_next_slice = [] {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
  };

#pragma unroll
  for (int stage = 0; stage < STAGES - 1; ++stage) {
#pragma unroll
    for (int part = 0; part < STEPS; ++part) copy_part(stages + stage * STAGE_BYTES, part);
  }
  await_next_slice();

  float sums[WARP_M / 16][WARP_N / 8][4] = {};
  Fragments fragments[2];
  unsigned reading = stages, writing = stages + (STAGES - 1) * STAGE_BYTES;
  fragments[0].load(reading, 0, warp_row, warp_column);
  copy_part(writing, 0);

#pragma unroll 1
  for (INDEX left = k; left > 0; left -= TILE_K) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      // Loads run one step ahead of the multiplication, so the last step already reads the next slice.
      const int next = (step + 1) % STEPS;
      if (next == 0) {
        await_next_slice();
        writing = reading;
        reading = reading == stages + (STAGES - 1) * STAGE_BYTES ? stages : reading + STAGE_BYTES;
      }
      fragments[next % 2].load(reading, next, warp_row, warp_column);
      copy_part(writing, next);
      fragments[step % 2].multiply(sums);
    }
  }

  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  write_tile(sums, shared, warp_row, warp_column, c + first_row * n + first_column, m - first_row, n - first_column, n);
}
#endif
