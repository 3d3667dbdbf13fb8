// The calls of a model that is being served.
#pragma once

#include <vector>

#include "problem.h"

namespace bnnjax {

struct PreparedMatrix {
  TileFormat format;
  const std::byte* tiles;
  int64_t columns;
  const float* bias;  // may be null
  const float* sums;  // of each column's weights, if there is a grid
  float* out;         // with a gate, only the second of the two matrices has one
};

// As Dense in _core/_dense.py.
struct Dense {
  const float* x;  // [batch, *input, channels]
  int64_t batch, channels;
  std::array<Axis, 3> axes;  // all of length 1, unless it is a convolution
  const float* gains;        // may be null
  float epsilon;
  int input_bits;       // 0 for floats
  int64_t input_block;  // 0 for whole rows, or images
  const Grid* grid;     // null if the scales follow from x
  Gate gate;
  Epilogue epilogue;  // of the only result
  const float* vectors;
  std::vector<PreparedMatrix> matrices;

  int64_t pixels() const { return axes[0].input * axes[1].input * axes[2].input; }
  int64_t rows() const { return batch * axes[0].output * axes[1].output * axes[2].output; }
  int64_t depth() const { return axes[0].window * axes[1].window * axes[2].window * channels; }
  // Whether x is rounded as a whole, before its rows are gathered.
  bool rounds_images() const {
    return grid || pixels() != 1 || rows() != batch || depth() != channels;
  }
};

// As Transposed in _core/_dense.py. The weights are either prepared or stored.
struct Transposed {
  const float* x;  // [row][column]
  int64_t rows, depth, columns;
  float* out;  // [row][depth]

  TileFormat format;
  const std::byte* tiles;

  Code code;
  const uint32_t* words;
  const float *scale, *offset;  // of the unsigned codes, [block][column]
  int64_t block;
};

// As SoftmaxAttention in _core/_attention.py.
struct SoftmaxAttention {
  int64_t batch, tokens, slots, heads, kv_heads, size, value_size;
  const float *queries, *keys, *values;
  const float* bias;                    // may be null
  std::array<int64_t, 3> bias_strides;  // from one item, head and token to the next
  float scale, hidden;
  float* out;
};

// Fills in where the parts of a chunk lie.
void place_sections(TileFormat&);

// From [columns][depth] codes, each of which is xored with `flip`, to the tiles that hold them.
void write_codes(const TileFormat&, const uint8_t* codes, int64_t columns, int64_t depth,
                 uint8_t flip, std::byte* tiles);

// As `attend` in cpu/_serving.py.
struct Attention {
  int64_t pieces, tokens, heads, kv_heads, size;
  const float *queries, *keys, *values;  // [piece][token][head][size]
  const float *query_gains, *key_gains;  // may be null
  float epsilon;
  const float *cos, *sin;  // [piece][token][size / 2]
  const int32_t *first, *count, *pages;
  int64_t pages_per_piece;
  std::byte *cached_keys, *cached_values;
  int bytes;  // of an element in the cache
  float* out;

  int64_t width() const { return round_up(size, kPageSlots); }
};

void run(const Dense&, const Kernels&, const Threads&);
void run(const Transposed&, const Kernels&, const Threads&);
void run(const SoftmaxAttention&, const Kernels&, const Threads&);
void run(const Attention&, const Kernels&, const Threads&);

}  // namespace bnnjax
