// Attention on Hopper. A producer warp loads queries, and rings of STAGES tiles of TILE_K keys and values, through TMA.
// Each consumer warpgroup takes 64 of the TILE_Q queries. It computes one tile's softmax while the tensor cores add up
// the values of the tile before. With TURNS, the warpgroups also take turns at the tensor cores.
#include "../blocks/pipeline.cuh"
#include "../blocks/wgmma.cuh"
#include "softmax.cuh"

constexpr int CONSUMERS = TILE_Q / 64;

template <class T, int SIZE> struct Channel : Ring<SIZE> {
  unsigned tiles;

  unsigned tile() const { return tiles + this->stage * T::BYTES; }
  void load(const TensorMap& map, int first_row, int head) {
    this->await_empty();
    arrive_expecting(this->full(), T::BYTES);
    UNROLLED for (int panel = 0; panel < T::PANELS; ++panel)
      load_box(tile() + panel * T::PANEL_BYTES, map, this->full(), panel * T::CHUNKS * CHUNK, first_row, head);
    this->advance();
  }
  void release() {
    if (threadIdx.x % 32 == 0) arrive(this->empty());
    this->advance();
  }
};

inline void await_turn(int consumer) {
  if (TURNS) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
}
inline void pass_turn(int consumer) {
  if (TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(1 + (consumer + 1) % CONSUMERS) : "memory");
}

__global__ void __launch_bounds__(THREADS + 128, 1)
attend(ATTENTION_PARAMETERS, int items, const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
       const __grid_constant__ TensorMap v_map) {
  extern __shared__ __align__(1024) char shared[];
  const unsigned start = __cvta_generic_to_shared(shared), stagings = start + QueryTile::BYTES + 2 * STAGES * KeyTile::BYTES;
  const unsigned barriers = stagings + QueryTile::BYTES;
  Channel<QueryTile, 1> queries{{barriers}, start};
  Channel<KeyTile, STAGES> key_ring{{barriers + 16}, start + QueryTile::BYTES};
  Channel<KeyTile, STAGES> value_ring{{barriers + 16 + 16 * STAGES}, key_ring.tiles + STAGES * KeyTile::BYTES};
  const int warp = warp_index();
  if (threadIdx.x == 0) queries.init(1, THREADS / 32), key_ring.init(1, THREADS / 32), value_ring.init(1, THREADS / 32);
  if (threadIdx.x == 32) prefetch(q_map), prefetch(k_map), prefetch(v_map);
  publish_barriers<1>();

  if (warp >= THREADS / 32) {
    if constexpr (CONSUMERS > 1) shrink_registers<CONSUMERS == 2 ? 40 : 32>();
    if (warp == THREADS / 32 && is_leader()) {
      for (int item = blockIdx.x; item < items; item += gridDim.x) {
        const Work work = find_work(item, length, keys);
        const int head = work.head / sharing;
        key_ring.load(k_map, 0, head);
        queries.load(q_map, work.first_query, work.head);
        for (int first_key = 0; first_key < work.keys_seen; first_key += TILE_K) {
          if (first_key + TILE_K < work.keys_seen) key_ring.load(k_map, first_key + TILE_K, head);
          value_ring.load(v_map, first_key, head);
        }
      }
    }
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMERS == 2 ? 232 : 160>();
    const int consumer = warp / 4;
    if (consumer == CONSUMERS - 1) pass_turn(consumer);

    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const Work work = find_work(item, length, keys);
      const int first_query = work.first_query + 16 * warp;
      float sums[OWNED] = {}, scores[SCORES];
      unsigned weights[SCORES / 2];
      RunningSoftmax softmax = start_softmax(scale);

      const auto start_scores = [&] {
        begin_wgmma();
        UNROLLED for (int step = 0; step < WIDTH / 16; ++step)
          Wgmma<TILE_K>::from_shared<true, true>(scores, describe<QueryTile, true>(queries.tiles, 64 * consumer, step),
                                                 describe<KeyTile, true>(key_ring.tile(), 0, step), step > 0);
        commit_wgmma();
      };
      const auto start_sums = [&] {
        value_ring.await_full();
        begin_wgmma();
        UNROLLED for (int step = 0; step < TILE_K / 16; ++step)
          Wgmma<WIDTH>::from_registers<false>(sums, weights + 4 * step, describe<KeyTile, false>(value_ring.tile(), 0, step), true);
        commit_wgmma();
      };
      const auto round_weights = [&] {
        UNROLLED for (int i = 0; i < SCORES / 2; ++i) weights[i] = round_pair(scores[2 * i], scores[2 * i + 1]);
      };

      queries.await_full(), key_ring.await_full();
      start_scores();
      await_wgmma<0>(), pin(scores), key_ring.release();
      softmax.weigh(scores, 0, first_query, keys);
      round_weights();
#pragma unroll 1
      for (int first_key = TILE_K; first_key < work.keys_seen; first_key += TILE_K) {
        key_ring.await_full();
        await_turn(consumer);
        pin(sums);
        start_scores(), start_sums();
        pass_turn(consumer);
        await_wgmma<1>(), pin(scores), key_ring.release();
        softmax.weigh(scores, first_key, first_query, keys);
        pin(scores), await_wgmma<0>(), pin(sums), pin(scores), value_ring.release();
        round_weights();
        softmax.rescale(sums);
      }
      queries.release();
      pin(sums), start_sums();
      await_wgmma<0>(), pin(sums), value_ring.release();
      softmax.write(sums, stagings + warp * (32 * WIDTH), {out + spoc_index(work.head) * length * WIDTH, length, WIDTH}, first_query);
    }
  }
}
