// What the driver asks of an instruction set: a table of micro-kernels.
//
// Plain data only. This header is compiled for every instruction set, so an inline function here
// could be linked in its AVX form and then called on a processor without AVX.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "serving.h"

namespace bnnjax {

constexpr int kWordBits = 32;
constexpr int kStripColumns = 64;  // every tile's width divides this
// Rounding errors add up along a float32 sum, so a register sums at most this many steps.
constexpr int kMostFloatSteps = 64;

// With block scales the depth is cut into runs, each with scales of its own. For a staged signed
// byte b and an unsigned code u, a run adds to the result of one row and column
//
//   row.scale * scale * sum((b + row.shift) * (u + lowest)) + row.scaled_sum * offset
//
// times the block's multiplier, where `lowest` takes in the zero point. A float activation stands
// for `b + row.shift`, and the kernels' own sums hold `lowest` already.
struct RowTerms {
  float sum;  // of b + shift
  float shift, scale, scaled_sum;
};

struct Run {
  int64_t steps;
  int64_t row_terms;  // bytes from a row's start to its RowTerms
  // By column. All but the scale may be null.
  const std::byte *scale, *offset;
  const float* lowest;     // null if it is that of Runs for all
  const float* code_sums;  // of u; only needed if some row has a shift
};

struct Runs {
  const Run* first;
  int64_t count;
  int size;                       // the elements in a whole run; 0 without scales
  int scale_bytes, offset_bytes;  // per column
  bool has_row_scales;
  float lowest;
};

// Weights in the stored layout. A weight is `step * u + lowest` for the unsigned code u that the
// planes spell once the top one is xored with `flip`.
struct Weights {
  const uint32_t* words;
  int64_t word_stride, plane_stride;
  int64_t count;    // words per plane
  int64_t columns;  // a whole number of tiles
  int planes;
  uint32_t flip;
  float step;
  Runs runs;  // without scales, only `lowest` is set
  // Words from the first of these to the first that will be read after them. Prefetches go there.
  int64_t next;
};

// A span of pixels, and where their staged form goes. Strides are in bytes.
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
  int run_size;  // 0 without scales
  // Staging as tables: a weight is `step * u + lowest`.
  float step, lowest;
};

// sums[r][c] (+)= multiplier * the product of row r with column c. Unscaled floats take no
// multiplier.
struct Block {
  const std::byte* staged;
  const int64_t* row_offsets;  // bytes from `staged`
  int64_t rows;
  uint32_t* sums;  // the bits of int32 or float
  int64_t sums_stride;
  int32_t multiplier;
  bool accumulate;
  std::byte* workspace;  // for row tables
  // For a scaled stream of one run: null, or the integer sums of its first part, laid out as above.
  const uint32_t* begun;
};

// Weights unpacked for reuse by many rows: [column tile][step][the tile's columns].
struct Panel {
  std::byte* data;
  const int64_t* step_offsets;  // bytes from a row's start to each step's activations
  int64_t steps;
  int64_t columns;
  int64_t first_step, end_step;  // the steps to multiply; for integer sums, always all of them
  Runs runs;                     // that cover those steps
  int64_t most_steps;            // as in Method
};

constexpr int kPairedRows = 32, kPairingSlack = 32;

// One method of multiplying. A word of weights is consumed in `steps_per_word` steps, each of which
// meets `step_bytes` of staged activations per row.
struct Method {
  int steps_per_word, step_bytes;
  int panel_bytes;     // per step and column
  int64_t most_steps;  // that a register can sum
  int tile_rows, tile_columns;
  bool takes_pairs;                // of words
  bool has_column_terms;           // which follow its panel, in the room of one more step
  int (*steps_for)(int elements);  // the steps that cover a partly used word
  void (*stage)(const Pixels&);
  // For bytes: the sum of each staged pixel. For popcounts: the part that `multiply` leaves out.
  void (*sum_pixels)(const Pixels&, uint32_t* sums);
  // For bytes and floats: sets `sum` in the RowTerms that start `terms` bytes into each pixel.
  void (*sum_runs)(const Pixels&, int64_t terms);
  // If there is one: merges the windows of each two rows into one row of the panel's steps. It may
  // read and write kPairingSlack bytes too many. `multiply` then gets such rows one after another,
  // for at most kPairedRows, and takes panels that are larger than the L1 cache.
  void (*pair_rows)(const Block&, const Panel&, std::byte* to);
  // Either these two,
  void (*unpack)(const Weights&, const Panel&, int64_t first_step, int64_t steps);
  void (*multiply)(const Block&, const Panel&);
  // or this one, which unpacks in registers and reads each row's steps in order.
  void (*stream)(const Block&, const Weights&);
};

// kSmallBytes is as kBytes, but by tables: for one plane as it is stored, one tap and no scales.
// kFloats looks up tables of partial sums where that is faster. kFloatProducts never does.
enum class Arithmetic { kXor, kAnd, kBytes, kSmallBytes, kFloats, kFloatProducts };
constexpr int kLargestSmallByte = UINT8_MAX / 4;  // in magnitude: four add up within a byte

// Panels are half a strip wide, or a whole one. Row tables are for one plane of weights.
enum class Form { kStream, kNarrowPanel, kWidePanel, kRowTables };
enum class Stage { kSums, kScale, kThreshold, kEpilogue, kTopK };

constexpr int kLineBytes = 64, kLineLanes = kLineBytes / 4;
// The workspace of row tables, in cache lines: the tables, and then some for each column.
constexpr int kTableLines = 256, kLinesPerColumn = 3;

// Which method is wanted.
struct Request {
  Arithmetic arithmetic;
  int weight_planes;
  Form form;
  bool is_scaled;  // not for popcounts, nor for narrow panels
  bool has_even_words = false;
  int64_t taps = 1;
  int largest_byte = 128;  // of the staged ones, in magnitude
};

// As Step and Epilogue in _epilogue.py.
enum class Step : uint8_t {
  kAdd,
  kMultiply,
  kMultiplyAdd,
  kMax,
  kMin,
  kPrelu,
  kAddResidual,
  kMultiplyAddResidual,
  kGelu,
  kTanhGelu,
  kSilu,
};

constexpr int kMostEpilogueSteps = 16, kMostEpiloguePlanes = 8, kMostEpilogueBits = 4;

struct Epilogue {
  int step_count, code_count;
  Step steps[kMostEpilogueSteps];
  uint8_t code_bits[kMostEpiloguePlanes];
  const float* residual;
  uint32_t* planes[kMostEpiloguePlanes];  // of all the codes in turn
};

class Candidates;

// As TopK in _top_k.py. The stage's vectors are the columns' scale, their terms and their bias.
//
// A score's rank is an int32 with the same order: an integer itself, or a float's magnitude, as
// bits, with its sign. NaN has the lowest. A candidate's key is its rank, and below that the
// complement of its column, so that the larger key always wins.
struct Search {
  int64_t k;
  int terms, dropped_bits;           // of a float32: 13 for float16, and 16 for bfloat16
  const float* row_scale;            // null without scales
  const uint32_t *row_terms, *bias;  // a bias comes only with scales
  const uint8_t* mask;               // may be null
  int32_t* indices;

  // Threads share these. A key has to beat its row's limit, which only rises.
  const int64_t* limits;
  Candidates* candidates;
};

// Hands in the ranks of the columns from `column` on whose bits are set in `hits`.
void offer(Candidates*, int64_t row, int64_t column, uint32_t hits, const int32_t* ranks);

// Turns a block of sums into results. Integer sums first gain `terms[edges[r]][c] + row_terms[r]`.
struct Finish {
  const uint32_t* sums;
  int64_t sums_stride, rows, columns;
  const uint32_t* terms;  // null for float sums
  int64_t terms_stride;
  const int32_t* edges;
  const uint32_t* row_terms;
  Stage stage;
  const Epilogue* epilogue;
  const Search* search;
  // The stage's operands for these columns, such as scale and bias. Each is readable to a strip.
  // A flip has all of its bits set, or none.
  const uint32_t* vectors;
  int64_t vector_stride;
  uint32_t* out;  // null for an epilogue that writes only bits
  // Where the block lies in an array of the result's shape, and in a packed one.
  int64_t first_value, value_stride, first_word, word_stride;
  // For a search: where the block begins, and a bit for each of its columns that may be chosen.
  int64_t first_row, first_column;
  const uint32_t* allowed;
};

// For a float's bits, in the top of a word: whether `bits & mask <= limit`, or it is -0.0. With all
// of the mask and infinity for a limit, that is `x >= 0`. Without the sign it is `abs(x) <= limit`.
struct BitTest {
  uint32_t mask, limit;
};

// As Round in _rounding.py.
struct Rounding {
  const float* scale;       // null if nothing is rounded
  const float* zero_point;  // null, or laid out as the scales
  int64_t scale_stride;     // between rows
  int64_t block_size;       // the elements that share a scale; at most a row
  float lowest, highest, of_nan;
  float gain, bias;
  bool ties_to_even, multiplies;
  bool writes_bytes;  // in place of planes
};

constexpr int64_t kMostPackedAtOnce = 1 << 14;  // elements: a multiple of the word size

// The signs of [count, length] floats packed along length, or of [length, count] floats, with
// length at most a word, packed into one row of `count` words. Or the lowest bit planes of [count,
// length] bytes, whose words lie as [count, planes, ceil(stride / 32)].
struct Signs {
  const std::byte* x;
  int64_t count, length, stride;  // `stride` elements lie between rows of x
  int bytes;                      // per element: 1, 2 or 4
  BitTest test;
  uint32_t* out;
  int planes;  // of bytes, or of floats that are rounded to those
  Rounding rounding;
  int64_t first;  // the place of these elements in their rows, for the scales of blocks
};

// As Extent in _rounding.py, for [count, length] floats. The results are [count, blocks].
struct Extent {
  const float* x;
  int64_t count, length, block_size;
  float *low, *high;  // without `high`, `low` gets the sums of magnitudes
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

// sums[c][lane] (+)= the sum over k of x[k][lane] * (lowest + step * bit k of words[c])
struct WordProduct {
  const float* x;
  int64_t stride;           // between its rows
  bool rows_are_lanes;      // if so, x is [lane][k]
  int64_t elements, lanes;  // that x has: at most a word, and a line
  const uint32_t* words;
  int64_t columns;
  float lowest, step;
  float* sums;  // a line for each column
  bool accumulate;
  std::byte* tables;  // kTableLines of workspace
};

// Up to where another method is faster than byte dot products.
struct Crossovers {
  int plane_pairs;    // for popcounts
  int weight_planes;  // for kSmallBytes
};

struct Kernels {
  const char* name;
  int lanes;
  Crossovers most;
  int dot_bits;  // the widest code that one byte dot product takes
  Method (*method)(Request);
  void (*finish)(const Finish&);
  // lowest[i] = start + per_zero_point * zero_points[i], for integers of one or two bytes
  void (*find_lowest)(const std::byte* zero_points, int bytes, int64_t count, float start,
                      float per_zero_point, float* lowest);
  void (*widen)(const Pixels&, const int32_t* plane_weights, int32_t offset);  // to int32
  void (*depthwise)(const Depthwise&);
  void (*pack_rows)(const Signs&);
  void (*pack_columns)(const Signs&);
  void (*round_rows)(const Signs&);
  void (*find_extent)(const Extent&);
  void (*multiply_word)(const WordProduct&);
  // rows[lane][first + c] += sums[c][lane], for each row that is not null
  void (*add_to_rows)(const float* sums, int64_t columns, float* const* rows, int64_t first);
  void (*transpose_bits)(uint32_t* squares, int64_t count);  // of 32 words each, in place
  ServingKernels serving;
};

extern const Kernels kPortable, kAvx2, kAvx2Vnni, kAvx512Bw, kAvx512Vnni, kAvx512, kNeon, kNeonDot;

// The best kernels for this processor, no better than `cap` if that is not empty. Null if `cap`
// names no instruction set of this architecture.
const Kernels* best_kernels(const char* cap);

}  // namespace bnnjax
