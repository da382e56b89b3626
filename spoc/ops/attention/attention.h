// What every attention kernel shares. Queries are (heads, length, WIDTH), with the batch among the heads. Keys and
// values are (heads / sharing, keys, WIDTH). With CAUSAL, query i sees keys up to i. Both languages compile this.
#pragma once

#define ATTENTION_PARAMETERS                                                                                       \
  __global stored* spoc_restrict out, __global const stored* spoc_restrict q, __global const stored* spoc_restrict k, \
      __global const stored* spoc_restrict v, real scale, int length, int keys, int sharing

typedef struct { int head, first_query, keys_seen; } Work;

// A head's last queries come first: when causal, they take longest.
static inline Work find_work(unsigned item, int length, int keys) {
  const int tiles = (length - 1) / TILE_Q + 1;
  Work work;
  work.head = item / tiles;
  work.first_query = (tiles - 1 - item % tiles) * TILE_Q;
  work.keys_seen = CAUSAL ? min(min(work.first_query + TILE_Q, length), keys) : keys;
  return work;
}

static inline bool is_seen(int key, int query, int keys) { return within(key < keys) && (!CAUSAL || key <= query); }
