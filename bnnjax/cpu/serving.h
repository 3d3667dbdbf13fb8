// The micro-kernels for a model that is being served: products with prepared weights, and attention
// over a cache. Plain data only, as in kernels.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bnnjax {

// Prepared weights, as in _core/_tiles.py.
constexpr int kTileColumns = 32, kMostChunk = 256, kLeastBlock = 16;

// For an unsigned code u, a weight is `scale * (step * (u - 2^(bits - 1)) + centre) + offset`, or
// with a codebook `scale * codebook[u] + offset`.
struct TileFormat {
  int bits, chunk, block;
  int scale_bytes, offset_bytes;  // for each column; 0 without offsets
  int factor_bits;                // 0 without factors
  float step, centre;
  bool has_codebook;
  int8_t codebook[16];
  int blocks;  // in a chunk
  // Bytes from the start of a chunk, which is where its scales are.
  int offsets, scale_factors, offset_factors, codes, end;
};

// Some tiles of one matrix.
constexpr int kMostTiles = 16;

struct Tiles {
  const TileFormat* format;
  const std::byte* first;
  int64_t stride;  // in bytes
  int count;
};

// A run is as much of a row as is summed in integers: it has one scale on each side.
struct RunTerms {
  uint32_t start;  // of the integer sum, which takes the codes' midpoint off
  float scale, scaled_sum;
};

// Rows of activations, quantized for weights of one format.
struct QuantizedRows {
  int8_t* bytes;    // [chunk][row][kMostChunk]
  RunTerms* terms;  // [run][row]
  int64_t rows, chunks;
  int chunk, run;
  int code_bits;  // of the weights, once they have been looked up in any codebook
};

struct RowToQuantize {
  const float* x;
  int64_t depth;
  const float* gains;  // of an RMS norm that comes first, or null
  float epsilon;
  int64_t block;  // the elements that share a scale: a multiple of the run
  float highest;  // code
  // Each part is a row of its own, from `row` on, and holds what those before it rounded away.
  int parts;
  int64_t row;
  float* workspace;  // twice the depth, in whole chunks
};

enum class Gate { kNone, kSilu, kSquaredRelu };

// out = gate(gate_sums + gate_bias) * (sums + bias) + residual, for a tile. Null leaves a term out.
struct TileResults {
  const float *sums, *gate_sums;  // [row][part][kTileColumns]
  const float *bias, *gate_bias, *residual;
  float* out;
  int64_t rows, columns, stride;
  int parts;
  Gate gate;
};

// The cache, as in _core/_attention.py.
constexpr int kPageSlots = 32, kSpanPages = 8, kSpanSlots = kSpanPages * kPageSlots;

// One head of one token.
struct Head {
  const float* x;
  int64_t size;
  const float* gains;  // of an RMS norm that comes first, or null
  float epsilon;
  const float *cos, *sin;
  float factor;
};

// Attention over some of the slots is a row of `width` weighted sums of values, and after those,
// the highest score and the sum of the weights.
constexpr int kAfterSums = 16;

// The queries that share a head of keys, and up to kSpanPages of its pages.
struct Span {
  const float* queries;  // [token][group][width]
  int64_t tokens, group, size, width;
  // How many slots the first token sees. Each later token sees one more, up to kSpanSlots.
  int64_t seen;
  const std::byte *keys[kSpanPages], *values[kSpanPages];
  int bytes;      // of an element in the cache
  float* scores;  // workspace: [token][group][kSpanSlots]
  float* out;     // [token][group][width + kAfterSums]
};

struct ServingKernels {
  int (*longest_run)(int code_bits);
  void (*quantize_row)(const RowToQuantize&, const QuantizedRows&);
  bool (*looks_up)(const TileFormat&, const QuantizedRows&);  // and so wants many tiles at once
  // sums[t][r][c] = row `first + r` times column c of tile t
  void (*multiply_tiles)(const Tiles&, const QuantizedRows&, int64_t first, int64_t rows,
                         float* sums);
  void (*write_tile)(const TileResults&);
  void (*rotate_head)(const Head&, float* out);
  // Stores floats as elements that lie `stride` of them apart.
  void (*store_in_cache)(const float* x, int64_t count, std::byte* to, int64_t stride, int bytes);
  void (*attend_span)(const Span&);
  void (*merge_spans)(float* total, const float* span, int64_t width);
};

}  // namespace bnnjax
