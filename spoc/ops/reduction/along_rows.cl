// Reduces the last axis. A group of THREADS threads takes a row, or a part of one, in steps of EACH packs a thread.
#include "combine.h"

#define SPAN (THREADS * EACH * VECTOR_WIDTH)
#define OWNED (EACH * VECTOR_WIDTH)
#define OWNED_ROW(t, i) ((t) / THREADS)
#define OWNED_COLUMN(t, i) (((t) % THREADS + (i) / VECTOR_WIDTH * THREADS) * VECTOR_WIDTH + (i) % VECTOR_WIDTH)

DEFINE_OVER_GROUP(combine_over_group, combine)

static inline value combine_span(__global const source* x, spoc_index left, bool is_whole) {
  value v[EACH][PER_PACK];
  UNROLLED for (int e = 0; e < EACH; ++e) {
    const int column = OWNED_COLUMN((uint)get_local_id(0), e * VECTOR_WIDTH);
    read_source(v[e], x + column, is_whole ? VECTOR_WIDTH : left - column);
  }
  fold(v);
  UNROLLED for (int i = 1; i < PER_PACK; ++i) v[0][0] = combine(v[0][0], v[0][i]);
  return v[0][0];
}

__kernel BLOCK_OF(BLOCK) void reduce(REDUCTION_PARAMETERS) {
  __local real scratch[GROUP_SCRATCH];
  const uint thread = get_local_id(0);
  const spoc_index group = (spoc_index)get_group_id(0) * GROUPS + (int)OWNED_ROW(thread, 0);
  const spoc_index row = TO_PARTS ? group / parts : group, first = TO_PARTS ? group % parts * part_length : 0;
  spoc_index left = row < outer ? min(part_length, length - first) : 0;
  const spoc_index start = min(row, outer - 1) * length + first;
  x += start;

  value total = (value)(NOTHING);
#if RAGGED && !SIMD && !FROM_PARTS
  // Up to the first aligned pack.
  const int head = min(left, -start & (VECTOR_WIDTH - 1));
  for (int i = thread % THREADS; i < head; i += THREADS) total = combine(total, load(x + i));
  x += head, left -= head;
#endif
  while (left > 0) {
    value run = (value)(NOTHING);
    for (int step = 0; step < RUN && left > 0; ++step, x += SPAN, left -= SPAN) {
      const value next = TAIL_SPLIT && left >= SPAN ? combine_span(x, left, true) : combine_span(x, left, false);
      run = combine(run, next);
    }
    total = combine(total, run);
  }
  const real all = combine_over_group(total, scratch);
  if (row < outer && thread % THREADS == 0) put(all, y + group);
}
