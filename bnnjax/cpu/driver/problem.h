// The calls that the driver runs. A matmul is a convolution with a one-tap window.
#pragma once

#include <array>
#include <cstdint>

#include "../kernels.h"
#include "parallel.h"

namespace bnnjax {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The length of each of the fewest equal pieces that are about `most` long, in whole `unit`s.
constexpr int64_t even_piece(int64_t total, int64_t most, int64_t unit = 1) {
  return round_up(ceil_div(total, ceil_div(total, most > 1 ? most : 1)), unit);
}

enum class Encoding { kBipolar, kUnsigned, kSigned };

// value = offset + the sum of plane_weight(i) * bit[i], as in _code.py.
struct Code {
  int bits = 1;
  Encoding encoding = Encoding::kUnsigned;

  bool is_bipolar() const { return encoding == Encoding::kBipolar; }
  bool is_signed() const { return encoding == Encoding::kSigned; }
  int32_t step() const { return is_bipolar() ? 2 : 1; }
  int32_t offset() const { return is_bipolar() ? 1 - (1 << bits) : 0; }
  int32_t lowest() const { return is_signed() ? -(1 << (bits - 1)) : offset(); }
  int32_t plane_weight(int i) const {
    return is_signed() && i == bits - 1 ? lowest() : step() << i;
  }
};

struct Axis {
  int64_t input = 1, output = 1, window = 1, stride = 1, dilation = 1, before = 0;

  // The part of the padded axis that some window touches.
  int64_t padded() const { return (output - 1) * stride + (window - 1) * dilation + 1; }
};

enum class Storage { kPacked, kBytes, kFloats };

// Numbers of one, two or four bytes each.
struct Array {
  const std::byte* data;  // null if the operand is absent
  int bytes;

  template <class T>
  const T* as() const {
    return reinterpret_cast<const T*>(data);
  }
};

constexpr int kMostRunWords = 8;

// As `Blocks` in _problem.py.
struct Blocks {
  int size;  // of a run; 0 without block scales
  int64_t rhs_size;
  Array scale, zero_point, offset;  // [tap, block, column]
  const float* lhs_scale;           // [pixel, group, run]
  const int32_t* lhs_zero_point;
};

inline int vectors_of_steps(const Epilogue& e) {
  int count = 0;
  for (const Step* step = e.steps; step < e.steps + e.step_count; ++step) {
    count += (*step != Step::kAddResidual && *step < Step::kGelu) + (*step == Step::kMultiplyAdd);
  }
  return count;
}

struct Product {
  Storage storage;  // of the activations
  Code lhs, rhs;    // plain bytes have an 8-bit code
  // For the float layers of a low-bit network: float activations by [*window, depth, columns]
  // floats. The codes of float operands mean nothing.
  bool has_float_weights;
  Stage stage;
  int64_t batch;
  std::array<Axis, 3> axes;
  int64_t groups, depth, columns;  // depth and columns are per group
  double pad_value;

  // [batch, *input, channels]. When packed, each group starts on a word: [plane, group, word].
  // A depthwise convolution reads plain [plane, word], and its threshold takes any channel count.
  const std::byte* activations;
  const uint32_t* weights;         // [*window, plane, word, groups * columns]
  const uint32_t *first, *second;  // the stage's vectors; an epilogue has all in the first
  uint32_t* out;                   // with groups, packed results need whole words per group
  Blocks blocks;                   // a depthwise convolution takes them with float activations
  Epilogue epilogue;
  Search search;

  int stage_vectors() const {
    if (stage == Stage::kTopK) return search.row_scale ? 1 + search.terms + !!search.bias : 0;
    if (stage != Stage::kEpilogue) return stage == Stage::kSums ? 0 : 2;
    int count = vectors_of_steps(epilogue);
    for (int i = 0; i < epilogue.code_count; ++i) count += 2 * ((1 << epilogue.code_bits[i]) - 1);
    return count;
  }
  bool is_flip(int vector) const {
    if (stage != Stage::kEpilogue) return stage == Stage::kThreshold && vector == 1;
    return (vector - vectors_of_steps(epilogue)) % 2 == 1;
  }
  const uint32_t* stage_vector(int i) const {
    if (stage == Stage::kEpilogue) return first + i * channels_out();
    if (stage == Stage::kTopK && i > search.terms) return search.bias;
    return i ? second + (i - 1) * channels_out() : first;
  }

  int64_t words() const { return ceil_div(depth, kWordBits); }
  int64_t taps() const { return axes[0].window * axes[1].window * axes[2].window; }
  int64_t rows() const { return batch * axes[0].output * axes[1].output * axes[2].output; }
  int64_t channels_out() const { return groups * columns; }
  bool has_float_sums() const { return storage == Storage::kFloats || blocks.size; }
  bool is_depthwise() const { return groups > 1 && depth == 1 && columns == 1; }
};

// x [outer, length, inner] to words [outer, ceil(length / 32), inner]. Bytes, and floats that are
// rounded, give each of their lowest `planes` instead, and have no inner axis.
struct Binarize {
  const std::byte* x;
  int64_t outer, length, inner;
  int bytes;
  BitTest test;
  uint32_t* out;
  int planes = 1;
  Rounding rounding = {};
};

// One of the two products of a backward pass, whose other factor is one plane of bits.
struct Gradient {
  bool of_kernel;  // or of the input
  Code code;
  int64_t batch;
  std::array<Axis, 3> axes;
  int64_t depth, columns;  // the input and the output channels

  const float* cotangent;  // [batch, *output, columns]
  // Of the other operand: [batch, *input, word], or [*window, word, columns]. Padding counts as a
  // clear bit.
  const uint32_t* words;
  float* out;  // [*window, depth, columns], or [batch, *input, depth]

  int64_t depth_words() const { return ceil_div(depth, kWordBits); }
  int64_t taps() const { return axes[0].window * axes[1].window * axes[2].window; }
  int64_t inputs() const { return axes[0].input * axes[1].input * axes[2].input; }  // per image
  int64_t outputs() const { return axes[0].output * axes[1].output * axes[2].output; }
};

// None takes an empty problem. They throw std::bad_alloc if scratch memory runs out, and pass on
// what the pool throws.
void run(const Product&, const Kernels&, const Threads&);
void run_depthwise(const Product&, const Kernels&, const Threads&);
void run_top_k(const Product&, const Kernels&, const Threads&);
void run(const Binarize&, const Kernels&, const Threads&);
void run(const Extent&, const Kernels&, const Threads&);
void run(const Gradient&, const Kernels&, const Threads&);

}  // namespace bnnjax
