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
  // The first tile's rows of results, and of a residual or null, which it may prefetch.
  const float *out, *residual;
  int64_t out_stride;
};

// A run is as much of a row as is summed in integers: it has one scale on each side.
struct RunTerms {
  uint32_t start;  // of the integer sum, which takes the codes' midpoint off
  float scale, scaled_sum;
  uint8_t first_outlier, end_outlier;
};

// Four elements of a row that are too large for 16-bit sums, and are multiplied on their own.
struct Outlier {
  uint32_t even, odd;  // widened
  uint32_t step;       // within the chunk
};

constexpr int kChunkSteps = kMostChunk / 4;

// Rows of activations, quantized for weights of one format.
struct QuantizedRows {
  int8_t* bytes;      // [chunk][row][row_bytes]
  RunTerms* terms;    // [run][row]
  Outlier* outliers;  // [up to kChunkSteps][chunk][row]; null unless they are set apart
  int64_t rows, chunks;
  int chunk, run, row_bytes;
  int code_bits;  // of the weights, once they have been looked up in any codebook
  bool is_wide;   // whether its elements have 16 bits, or may be outliers, and so need no shift
  bool may_set_apart;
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

// x becomes the byte `clip(round(x / scale), lowest, highest) - shift`. A bias makes up for
// the shift, unless the row is wide.
struct Grid {
  float scale, lowest, highest, shift;
};

struct Epilogue;

enum class Gate { kNone, kSilu, kSquaredRelu };

// out = epilogue(gate(gate_sums + gate_bias) * (sums + bias)), for a tile. A bias may be null.
struct TileResults {
  const float *sums, *gate_sums;  // [row][part][kTileColumns]
  const float *bias, *gate_bias;
  const Epilogue* epilogue;
  const float *vectors, *residual;  // the epilogue's, with the strides of `out`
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

// out[row][c] (+)= the sum over k of a[row][k] * b[k][c], for kPageSlots columns c. Strides count
// elements.
struct PageProduct {
  const float* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t b_stride, steps;
  float* out;
  int64_t out_stride;
  bool accumulates;
  const std::byte* next;  // as much of this is prefetched as is read of b
};

// One query's scores, which become `softmax(scale * score + bias)` times the sum that is returned.
struct Scores {
  float* x;  // with room for whole vectors
  int64_t count;
  float scale;
  const float* bias;  // may be null
  float hidden;       // a bias of this value takes the score's place
};

// 32 rows of some columns of weights in the stored layout: `scale * unsigned code + offset`.
struct StoredRows {
  const uint32_t* words;
  int64_t plane_stride, columns;
  int bits;
  uint32_t flip;                      // of the top plane
  const float *scale[2], *offset[2];  // for each half of a word
};

struct ServingKernels {
  // From the bits of the codes, and for bytes of up to this magnitude: how the rows are laid out.
  void (*plan_rows)(QuantizedRows&, int largest_byte);
  void (*quantize_row)(const RowToQuantize&, const QuantizedRows&);
  float (*largest_magnitude)(const float* x, int64_t count);                  // NaN if there is one
  bool (*round_to_grid)(const float* x, int64_t count, Grid, int8_t* bytes);  // true if x has NaN
  // Takes bytes that fill whole chunks, with a scale for each block and the grid's shift.
  void (*stage_row)(const int8_t* bytes, const float* scales, int64_t block, int shift, int64_t row,
                    const QuantizedRows&);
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
  void (*multiply_floats)(PageProduct, int64_t rows);
  float (*weigh_scores)(const Scores&);
  // to[c][r] = from[r][c], for up to kPageSlots rows. Zeros stand for the others.
  void (*transpose_page)(const float* from, int64_t stride, int64_t rows, int64_t columns,
                         float* to);
  // These write 32 weights of each column as floats, [column][32].
  void (*expand_stored)(const StoredRows&, float* to);
  void (*expand_tile)(const TileFormat&, const std::byte* chunk, int group, float* to);
};

}  // namespace bnnjax
