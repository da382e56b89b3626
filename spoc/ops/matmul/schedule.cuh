// Which tiles a block of resizable.cu multiplies. An item is the tiles of one cluster.
#pragma once
#include "../blocks/pipeline.cuh"
#include "reciprocal.cuh"

struct Corner { int batch, row, column; };

// Items that run together cover a band of rows, and so share both operands in the L2 cache. The last band may be lower.
struct Order {
  unsigned band, per_band;
  Reciprocal by_band;
  unsigned per_matrix, last_top, last_band;
  Reciprocal by_matrix, by_whole_band, by_last_band;

  Corner place_of(unsigned item) const {
    const unsigned batch = divided(item, by_matrix), at = item - batch * per_matrix;
    const unsigned bands = divided(at, by_whole_band), top = bands * band, place = at - bands * per_band;
    const unsigned column = divided(place, top == last_top ? by_last_band : by_band);
    return {int(batch), int(top + place - column * (top == last_top ? last_band : band)), int(column)};
  }
  // The same for an item below `per_band`, with a third of the steps.
  Corner place_in_first_band(unsigned item) const {
    const unsigned column = divided(item, by_band);
    return {0, int(item - column * band), int(column)};
  }
};

// Those that the first load needs come first, since each line of parameters is a miss in the constant cache.
#define SCHEDULE_PARAMETERS                                                                                           \
  int height, int width, int part_slices, int longer_parts, unsigned down_bits, unsigned across_bits, unsigned band,  \
      unsigned per_band, Reciprocal by_cluster, Reciprocal by_band, int parts, unsigned items, unsigned clusters,     \
      unsigned inner, unsigned per_matrix, unsigned last_top, unsigned last_band, Reciprocal by_inner,                \
      Reciprocal by_matrix, Reciprocal by_whole_band, Reciprocal by_last_band
#define SCHEDULE_ARGUMENTS                                                                                              \
  height, width, parts, part_slices, longer_parts, down_bits, across_bits, items, clusters, inner, by_cluster, by_inner, \
      {band, per_band, by_band, per_matrix, last_top, last_band, by_matrix, by_whole_band, by_last_band}

// A cluster's ranks count down first, then across, and then through the parts of k.
struct Schedule {
  int height, width, parts, part_slices, longer_parts;
  unsigned down_bits, across_bits, items, clusters, inner;
  Reciprocal by_cluster, by_inner;
  Order order;
  unsigned first_item = divided(blockIdx.x, by_cluster), rank = cluster_rank();
  unsigned down = 1 << down_bits, across = 1 << across_bits, x = (rank >> down_bits) & (across - 1), y = rank & (down - 1);
  unsigned sharers = down << across_bits, first_sharer = rank & -sharers;
  int part = rank >> (down_bits + across_bits);
  int first_slice = part * part_slices + min(part, longer_parts), slices = part_slices + (part < longer_parts);

  Corner corner_at(Corner place) const { return {place.batch, int(place.row * down + y) * height, int(place.column * across + x) * width}; }
  Corner corner_of(unsigned item) const { return corner_at(order.place_of(item)); }

  // A bit for the rank of each block in this one's column, or row. There are eight sharers at most.
  unsigned blocks_down() const { return ((1 << down) - 1) << (rank - y); }
  unsigned blocks_across() const { return ((down == 1 ? 0xff : down == 2 ? 0x55 : 0x11) & ((1 << sharers) - 1)) << (first_sharer + y); }
};
