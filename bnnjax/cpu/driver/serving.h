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
  float* out;         // with a gate, only the second of the two matrices has one
};

// As Dense in _core/_dense.py.
struct Dense {
  const float* x;
  int64_t rows, depth;
  const float* gains;  // may be null
  float epsilon;
  int input_bits;       // 0 for floats
  int64_t input_block;  // 0 for whole rows
  Gate gate;
  const float* residual;  // may be null
  std::vector<PreparedMatrix> matrices;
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
void run(const Attention&, const Kernels&, const Threads&);

}  // namespace bnnjax
