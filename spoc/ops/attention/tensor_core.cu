// Attention on tensor cores (sm_80 and later). Each warp keeps 16 of the block's TILE_Q queries in registers. Keys and
// values come in tiles of TILE_K, and each is copied while the other is multiplied.
#include "../blocks/mma.cuh"
#include "softmax.cuh"

template <class T> void copy_rows(unsigned tile, const stored* rows, int count) {
  using Mine = Share<T, THREADS>;
  UNROLLED for (int i = 0; i < Mine::COPIES; ++i)
    Mine::start(i, tile, rows + Mine::row(i) * WIDTH + Mine::column(i), within(Mine::row(i) < count));
  commit_copies();
}

// sums += weights V
inline void add_values(float (&sums)[OWNED], const float (&weights)[SCORES], unsigned tile) {
  UNROLLED for (int step = 0; step < TILE_K / STEP_K; ++step) {
#if ITEM_BYTES == 2
    unsigned left[4], right[4];
    UNROLLED for (int i = 0; i < 4; ++i) left[i] = round_pair(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
    UNROLLED for (int j = 0; j < WIDTH / 16; ++j) {
      load_fragment<KeyTile, false, false>(right, tile, 16 * j, step);
      mma(sums + 8 * j, left, right), mma(sums + 8 * j + 4, left, right + 2);
    }
#else
    // The instruction wants keys t and t + 4 from a lane that has 2 t and 2 t + 1. Any order will do, if V has it too.
    const unsigned lane = threadIdx.x % 32;
    unsigned left[4], right[2];
    UNROLLED for (int i = 0; i < 4; ++i) left[i] = round_to_tf32(weights[4 * step + i % 2 * 2 + i / 2]);
    UNROLLED for (int j = 0; j < WIDTH / 8; ++j) {
      UNROLLED for (int i = 0; i < 2; ++i) {
        const unsigned chunk = tile + KeyTile::place(lane % 4 * 2 + i, 2 * j + lane / 16) + 8 * step * KeyTile::SWIZZLE;
        right[i] = round_to_tf32(((float*)__cvta_shared_to_generic(chunk))[lane / 4 % 4]);
      }
      mma(sums + 4 * j, left, right);
    }
#endif
  }
}

__global__ void __launch_bounds__(THREADS) attend(ATTENTION_PARAMETERS) {
  extern __shared__ __align__(128) char shared[];
  const unsigned query_tile = __cvta_generic_to_shared(shared), key_tile = query_tile + QueryTile::BYTES;
  const unsigned value_tile = key_tile + KeyTile::BYTES;
  const Work work = find_work(blockIdx.x, length, keys);
  const int warp_row = threadIdx.x / 32 * 16;
  k += spoc_index(work.head / sharing) * keys * WIDTH, v += spoc_index(work.head / sharing) * keys * WIDTH;

  copy_rows<QueryTile>(query_tile, q + (spoc_index(work.head) * length + work.first_query) * WIDTH, length - work.first_query);
  copy_rows<KeyTile>(key_tile, k, keys);
  await_copies<1>();
  unsigned queries[WIDTH / STEP_K][4];
  UNROLLED for (int step = 0; step < WIDTH / STEP_K; ++step) load_fragment<QueryTile, true, true>(queries[step], query_tile, warp_row, step);

  float sums[OWNED] = {};
  RunningSoftmax softmax = start_softmax(scale);
  for (int first_key = 0; first_key < work.keys_seen; first_key += TILE_K) {
    await_copies<0>();
    copy_rows<KeyTile>(value_tile, v + spoc_index(first_key) * WIDTH, keys - first_key);
    float scores[SCORES] = {};
    UNROLLED for (int step = 0; step < WIDTH / STEP_K; ++step) {
      UNROLLED for (int j = 0; j < TILE_K / 16; ++j) {
        unsigned right[4];
        load_fragment<KeyTile, true, false>(right, key_tile, 16 * j, step);
        mma(scores + 8 * j, queries[step], right), mma(scores + 8 * j + 4, queries[step], right + 2);
      }
    }
    await_copies<0>();
    const int next = first_key + TILE_K;
    if (next < work.keys_seen) copy_rows<KeyTile>(key_tile, k + spoc_index(next) * WIDTH, keys - next);
    softmax.weigh(scores, first_key, work.first_query + warp_row, keys);
    softmax.rescale(sums);
    add_values(sums, scores, value_tile);
  }
  softmax.write(sums, query_tile + warp_row * WIDTH * ITEM_BYTES, {out + spoc_index(work.head) * length * WIDTH, length, WIDTH},
                work.first_query + warp_row);
}
