// What the driver asks of an instruction set: a table of micro-kernels.
//
// Plain data only. This header is compiled for every instruction set, so an inline function here
// could be linked in its AVX form and then called on a processor without AVX.
#pragma once

#include <cstddef>
#include <cstdint>

namespace bnnjax {

constexpr int kWordBits = 32;
constexpr int kStripColumns = 64;  // every tile's width divides this
// Rounding errors add up along a float32 sum, so a register sums at most this many steps.
constexpr int kFloatRunSteps = 64;

// Weights in the stored layout. A weight is `step * u + lowest[column]` for the unsigned code u
// that the planes spell once the top one is xored with `flip`.
struct Weights {
  const uint32_t* words;
  int64_t word_stride, plane_stride;
  int64_t count;    // words per plane
  int64_t columns;  // a whole number of tiles
  int planes;
  uint32_t flip;
  float step;
  const float* lowest;  // for float activations: of each column, less its zero point
};

// A run of pixels, and where their staged form goes. Strides are in bytes.
struct Pixels {
  const std::byte* source;
  int64_t source_stride;
  std::byte* staged;
  int64_t staged_stride;
  int64_t count;
  int64_t elements;  // to read from each pixel
  int64_t steps;     // to write for each pixel; elements past the end are staged as zeros

  // Staging as bytes: the sum of `plane_bytes[i] * bit[i]`, or the plain byte, plus `byte_bias`.
  int planes;  // 0 for plain bytes
  int64_t plane_stride;
  uint8_t plane_bytes[8], byte_bias;
  // Staging as tables: a weight is `step * u + lowest`.
  float step, lowest;
};

// sums[r][c] (+)= multiplier * the product of row r with column c. Float sums take no multiplier.
struct Block {
  const std::byte* staged;
  const int64_t* row_offsets;  // bytes from `staged`
  int64_t rows;
  uint32_t* sums;  // the bits of int32 or float
  int64_t sums_stride;
  int32_t multiplier;
  bool accumulate;
};

// Weights unpacked for reuse by many rows: [column tile][step][the tile's columns].
struct Panel {
  std::byte* data;
  const int64_t* step_offsets;  // bytes from a row's start to each step's activations
  int64_t steps;
  int64_t columns;
  int64_t first_step, end_step;  // the steps to multiply; for integers, always all of them
};

// One way to multiply. A word of weights is consumed in `steps_per_word` steps, each of which
// meets `step_bytes` of staged activations per row.
struct Method {
  int steps_per_word, step_bytes;
  int panel_bytes;  // per step and column
  int tile_rows, tile_columns;
  int (*steps_for)(int elements);  // the steps that cover a partly used word
  void (*stage)(const Pixels&);
  // Either these two,
  void (*unpack)(const Weights&, const Panel&, int64_t first_step, int64_t steps);
  void (*multiply)(const Block&, const Panel&);
  // or this one, which unpacks in registers and reads each row's steps in order.
  void (*stream)(const Block&, const Weights&);
};

// kFloats looks up tables of partial sums where that is faster. kFloatProducts never does.
enum class Arithmetic { kXor, kAnd, kBytes, kFloats, kFloatProducts };
enum class Form { kStream, kNarrowPanel, kWidePanel };  // panels of half a strip, or a whole one
enum class Stage { kSums, kScale, kThreshold };         // as in _stages.py

// Turns a block of sums into results. Integer sums first gain `terms[edges[r]][c] + row_terms[r]`.
struct Finish {
  const uint32_t* sums;
  int64_t sums_stride, rows, columns;
  const uint32_t* terms;  // null for float sums
  int64_t terms_stride;
  const int32_t* edges;
  const uint32_t* row_terms;
  Stage stage;
  const uint32_t *first, *second;  // scale and bias, or threshold and flip; readable to a strip
  uint32_t* out;
  int64_t out_stride;
};

// The signs of [count, length] floats packed along length, or of [length, count] floats, with
// length at most a word, packed into one row of `count` words.
struct Signs {
  const std::byte* x;
  int64_t count, length, stride;  // `stride` elements lie between rows of x
  int bytes;                      // per element: 2 or 4
  uint32_t infinity;              // its bits, in the top of a word
  uint32_t* out;
};

// A depthwise convolution of one strip of channels, on int32 or float values.
struct Depthwise {
  const uint32_t* pixels;  // [pixel][width]
  const uint32_t* taps;    // [tap][kStripColumns]
  const int64_t *origins, *tap_offsets;
  int64_t rows, tap_count, columns, width;
  bool is_float;
  uint32_t* sums;  // [row][kStripColumns]
};

struct Kernels {
  const char* name;
  int lanes;
  int most_plane_pairs;  // beyond these, bytes multiply faster than bit planes
  Method (*method)(Arithmetic, int weight_planes, Form);
  void (*finish)(const Finish&);
  void (*sum_bytes)(const Pixels&, uint32_t* sums);  // of each staged pixel
  void (*widen)(const Pixels&, const int32_t* plane_weights, int32_t offset);  // to int32
  void (*depthwise)(const Depthwise&);
  void (*pack_rows)(const Signs&);
  void (*pack_columns)(const Signs&);
};

extern const Kernels kPortable, kAvx2, kAvx512, kNeon, kNeonDot;

// The best kernels for this processor, no better than `cap` if that is not empty. Null if `cap`
// names no instruction set of this architecture.
const Kernels* best_kernels(const char* cap);

}  // namespace bnnjax
