// Reductions over a group: THREADS neighbouring threads, a power of two. A block has GROUPS of them, and all must
// take part. The order is fixed, so results repeat bit for bit.
#pragma once
#include "packs.h"

#define BLOCK (THREADS * GROUPS)
// What a kernel must give the reductions, in shared memory.
#define GROUP_SCRATCH (SHUFFLES ? (BLOCK + 31) / 32 : BLOCK)

#if SHUFFLES
static inline uint exchange_word(uint word, int distance) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(word) : "r"(distance));
  return word;
}
static inline real exchange(real x, int distance) {
#ifdef FLOAT64
  const uint2 words = as_uint2(x);
  return as_double((uint2)(exchange_word(words.x, distance), exchange_word(words.y, distance)));
#else
  return as_float(exchange_word(as_uint(x), distance));
#endif
}

#define OVER_THREADS(combine)                                                                    \
  UNROLLED for (int distance = 1; distance < THREADS && distance < 32; distance *= 2) {          \
    const real other = exchange(x, distance);                                                    \
    x = combine(x, other);                                                                       \
  }                                                                                              \
  if (THREADS > 32) {                                                                            \
    const uint warps = (THREADS + 31) / 32;                                                      \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                \
    if (thread % 32 == 0) scratch[thread / 32] = x;                                              \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                \
    x = scratch[thread / THREADS * warps + thread % warps];                                      \
    UNROLLED for (int distance = 1; distance < THREADS / 32; distance *= 2) {                    \
      const real other = exchange(x, distance);                                                  \
      x = combine(x, other);                                                                     \
    }                                                                                            \
  }
#else
#define OVER_THREADS(combine)                                                                    \
  UNROLLED for (int distance = 1; distance < THREADS; distance *= 2) {                           \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                \
    scratch[thread] = x;                                                                         \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                \
    const real other = scratch[thread ^ distance];                                               \
    x = combine(x, other);                                                                       \
  }
#endif

// Defines a function that combines every lane of every thread of the group. Each thread gets the result.
#define DEFINE_OVER_GROUP(name, combine)                                                         \
  static inline real name(value v, __local real* scratch) {                                      \
    const uint thread = get_local_id(0);                                                         \
    real lanes[LANES];                                                                           \
    store_value(v, lanes);                                                                       \
    UNROLLED for (int count = LANES / 2; count > 0; count /= 2) {                                \
      UNROLLED for (int i = 0; i < count; ++i) lanes[i] = combine(lanes[i], lanes[i + count]);   \
    }                                                                                            \
    real x = lanes[0];                                                                           \
    OVER_THREADS(combine)                                                                        \
    return x;                                                                                    \
  }

#define plus(a, b) ((a) + (b))
