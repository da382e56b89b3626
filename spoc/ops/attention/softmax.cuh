// The running softmax of a warp's 16 queries, on scores as the tensor cores leave them: a lane has two rows.
#pragma once
#include "../blocks/strips.cuh"
#include "attention.h"

#define OWNED (WIDTH / 2)
#define THREADS (2 * TILE_Q)
#define OWNED_ROW(t, i) ((t) / 32 * 16 + (i) % 4 / 2 * 8 + (t) % 32 / 4)
#define OWNED_COLUMN(t, i) ((i) / 4 * 8 + (t) % 4 * 2 + (i) % 2)
constexpr int SCORES = TILE_K / 2;
using QueryTile = Tile<TILE_Q, WIDTH * ITEM_BYTES>;
using KeyTile = Tile<TILE_K, WIDTH * ITEM_BYTES>;

inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct RunningSoftmax {
  float scale;  // for powers of two
  float top[2] = {-__int_as_float(0x7f800000), -__int_as_float(0x7f800000)}, total[2] = {}, shrink[2];

  // Turns scores into weights, relative to the highest score so far.
  void weigh(float (&scores)[SCORES], int first_key, int first_query, int keys) {
    const int lane = threadIdx.x % 32;
    if (!is_seen(first_key + TILE_K - 1, first_query, keys)) {
      UNROLLED for (int i = 0; i < SCORES; ++i)
        if (!is_seen(first_key + OWNED_COLUMN(lane, i), first_query + OWNED_ROW(lane, i), keys))
          scores[i] = -__int_as_float(0x7f800000);
    }
    UNROLLED for (int row = 0; row < 2; ++row) {
      float highest = top[row];
      UNROLLED for (int i = 2 * row; i < SCORES; i += 4) highest = fmaxf(highest, fmaxf(scores[i], scores[i + 1]));
      UNROLLED for (int distance = 1; distance < 4; distance *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, distance));
      shrink[row] = power_of_two((top[row] - highest) * scale);
      top[row] = highest, total[row] *= shrink[row];
    }
    UNROLLED for (int i = 0; i < SCORES; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], scale, -top[i % 4 / 2] * scale));
      total[i % 4 / 2] += scores[i];
    }
  }

  // Brings sums of earlier weights to the scale of the latest.
  void rescale(float (&sums)[OWNED]) const { UNROLLED for (int i = 0; i < OWNED; ++i) sums[i] *= shrink[i % 4 / 2]; }

  void write(float (&sums)[OWNED], unsigned staging, Destination<stored> to, int first_query) {
    UNROLLED for (int row = 0; row < 2; ++row) {
      UNROLLED for (int distance = 1; distance < 4; distance *= 2) total[row] += __shfl_xor_sync(~0u, total[row], distance);
      shrink[row] = __fdividef(1, total[row]);
    }
    rescale(sums);
#if ITEM_BYTES == 2
    write_staged<WIDTH, ALIGNED>(sums, staging, to, first_query, 0);
#else
    write_directly<WIDTH, ALIGNED>(sums, to, first_query, 0);
#endif
  }
};

inline RunningSoftmax start_softmax(float scale) { return {scale * 1.44269504088896340736f}; }
