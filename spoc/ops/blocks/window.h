// A convolution's input, read as a matrix: a row is the window of one output pixel, and a column is one tap of
// one channel. The geometry is in macros, so that its divisions are cheap. Both languages compile this.
#pragma once

typedef struct { spoc_index offset; int y, x; } Place;

static inline int image_of(spoc_index row) { return row / OUT_WIDTH / OUT_HEIGHT; }

// The window's first corner, which may lie in the padding.
static inline Place window_at(spoc_index row) {
  Place window;
  window.y = (int)(row / OUT_WIDTH % OUT_HEIGHT) * STRIDE_Y - PAD_Y;
  window.x = (int)(row % OUT_WIDTH) * STRIDE_X - PAD_X;
  window.offset = (((spoc_index)image_of(row) * IN_HEIGHT + window.y) * IN_WIDTH + window.x) * CHANNELS;
  return window;
}

static inline Place tap_at(unsigned column) {
  Place tap;
  tap.y = column / (CHANNELS * TAPS_X);
  tap.x = column / CHANNELS % TAPS_X;
  tap.offset = ((spoc_index)tap.y * IN_WIDTH + tap.x) * CHANNELS + (int)(column % CHANNELS);
  return tap;
}

static inline bool is_in_image(Place window, Place tap) {
  return (unsigned)(window.y + tap.y) < IN_HEIGHT && (unsigned)(window.x + tap.x) < IN_WIDTH;
}
