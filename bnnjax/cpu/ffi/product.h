// Reads a call of a matmul or a convolution.
//
// Exported programs hold these calls, so an attribute that is added later must be optional.
#pragma once

#include <cmath>
#include <utility>

#include "../driver/stack.h"
#include "checks.h"

namespace bnnjax {

// Hands out a call's arguments or its results in order, as arrays of a stack.
template <class Buffers>
class Arrays {
 public:
  Arrays(Buffers buffers, Stack& stack) : buffers_(buffers), stack_(stack) {}

  size_t left() const { return buffers_.size() - taken_; }

  // `shape` is that of an item. It may have either type; the result is an element's bytes.
  template <class T>
  int take(T*& pointer, const char* name, const std::vector<int64_t>& shape, ffi::DataType type,
           ffi::DataType other = ffi::DataType::INVALID) {
    const ffi::AnyBuffer buffer = buffer_at(buffers_, taken_++);
    const std::vector<int64_t>& items = stack_.shape();
    if (buffer.element_type() == other) type = other;
    require_buffer(name, buffer, type, shape, items.size());
    const Numbers lengths = buffer.dimensions();
    for (size_t i = 0; i < items.size(); ++i) {
      require(lengths[i] == items[i] || (lengths[i] == 1 && std::is_const_v<T>),
              "the leading axes of the arrays must broadcast to those of the result");
    }
    int64_t bytes = ffi::ByteWidth(type);
    for (const int64_t length : shape) bytes *= length;
    stack_.bind(pointer, buffer.untyped_data(), lengths.begin(), bytes);
    return ffi::ByteWidth(type);
  }

  void take(Array& array, const char* name, const std::vector<int64_t>& shape, ffi::DataType type,
            ffi::DataType other) {
    array.bytes = take(array.data, name, shape, type, other);
  }

 private:
  Buffers buffers_;
  Stack& stack_;
  size_t taken_ = 0;
};

using Operands = Arrays<ffi::RemainingArgs>;
using Results = Arrays<ffi::RemainingRets>;

// `blocks` holds the two sizes of `Blocks` in _problem.py, and then for each of its four optional
// operands whether it is there.
inline void read_blocks(Product& p, Numbers blocks, Numbers image, Numbers kernel,
                        Operands& operands) {
  require(blocks.size() == 6, "blocks must be two sizes and four flags");
  const int64_t size = blocks[0], rhs_size = blocks[1];
  require(16 <= size && size <= kMostRunWords * kWordBits && !(size & (size - 1)) && 0 < rhs_size &&
              rhs_size < int64_t{1} << 41 && rhs_size % size == 0,
          "a run must be a power of two from 16 to 256, and divide the block");
  const bool is_float = p.storage == Storage::kFloats;
  require(!p.has_float_weights, "blocks need packed weights");
  require(!blocks[4] || !is_float, "lhs_scale needs integer activations");
  require(!blocks[5] || blocks[4], "lhs_zero_point needs lhs_scale");
  require(is_float || !p.is_depthwise(), "a depthwise convolution with blocks needs floats");
  Blocks& b = p.blocks;
  b.size = size, b.rhs_size = rhs_size;
  std::vector<int64_t> shape(kernel.begin(), kernel.end());
  shape[shape.size() - 2] = ceil_div(p.depth, rhs_size);
  operands.take(b.scale, "rhs_scale", shape, ffi::F32, ffi::F16);
  if (blocks[2]) operands.take(b.zero_point, "rhs_zero_point", shape, ffi::S8, ffi::S16);
  if (blocks[3]) operands.take(b.offset, "rhs_offset", shape, ffi::F32, ffi::F16);
  shape.assign(image.begin(), image.end());
  shape.back() = p.groups * ceil_div(p.depth, size);
  if (blocks[4]) operands.take(b.lhs_scale, "lhs_scale", shape, ffi::F32);
  if (blocks[5]) operands.take(b.lhs_zero_point, "lhs_zero_point", shape, ffi::S32);
}

// `shape` is that of the sums. `steps` and `codes` are those of Epilogue in _epilogue.py.
inline void read_epilogue(Product& p, Numbers steps, Numbers codes, std::vector<int64_t> shape,
                          Operands& operands, Results& results) {
  Epilogue& e = p.epilogue;
  const bool has_residual = read_steps(e, steps);
  size_t planes = 0;
  for (const int64_t bits : codes) {
    require(1 <= bits && bits <= kMostEpilogueBits && (planes += bits) <= kMostEpiloguePlanes,
            "the epilogue has too many bits");
    e.code_bits[e.code_count++] = bits;
  }
  if (const int vectors = p.stage_vectors()) {
    operands.take(p.first, "the epilogue's vectors", {vectors, shape.back()}, ffi::F32);
  }
  if (has_residual) operands.take(e.residual, "the residual", shape, ffi::F32);
  if (results.left() > planes) results.take(p.out, "the result", shape, ffi::F32);
  shape.back() = ceil_div(shape.back(), kWordBits);
  for (size_t i = 0; i < planes; ++i) results.take(e.planes[i], "a packed result", shape, ffi::U32);
}

// `search` holds whether there are scales, the count of terms, whether there is a mask, the bits
// that rounding drops from a score, and a fifth number if there is a bias.
inline void read_search(Product& p, Numbers search, const std::vector<int64_t>& shape, int64_t k,
                        Operands& operands, Results& results) {
  require((search.size() == 4 || (search.size() == 5 && search[0])) && shape.size() == 2 &&
              p.groups == 1,
          "a search is of one matmul");
  const int64_t rows = shape[0], columns = shape[1], terms = search[1], dropped_bits = search[3];
  require(1 <= k && k <= columns && columns <= INT32_MAX, "k must be from 1 to the columns");
  require(!terms || (search[0] && !p.has_float_sums() && 1 <= terms && terms <= 2),
          "a search takes up to two terms, with scales and integer sums");
  require(!dropped_bits || dropped_bits == 13 || dropped_bits == 16, "no dtype drops so many bits");
  Search& s = p.search;
  s.k = k, s.terms = terms, s.dropped_bits = dropped_bits;
  if (search[0]) {
    operands.take(s.row_scale, "row_scale", {rows, 1}, ffi::F32);
    operands.take(p.first, "column_scale", {columns}, ffi::F32);
  }
  if (terms) {
    operands.take(s.row_terms, "row_terms", {rows, terms}, ffi::S32);
    operands.take(p.second, "column_terms", {terms, columns}, ffi::S32);
  }
  if (search.size() == 5) operands.take(s.bias, "the bias", {columns}, ffi::F32);
  if (search[2]) operands.take(s.mask, "the mask", {columns}, ffi::PRED);
  results.take(p.out, "the scores", {rows, k},
               search[0] || p.has_float_sums() ? ffi::F32 : ffi::S32);
  results.take(s.indices, "the indices", {rows, k}, ffi::S32);
}

// `shape` is that of the sums, and `width` the length of the first result's last axis.
inline void read_stage(Product& p, const ffi::Dictionary& attributes, std::vector<int64_t> shape,
                       int64_t width, Operands& operands, Results& results) {
  const int64_t stage = attribute<int64_t>(attributes, "stage"), columns = shape.back();
  require(0 <= stage && stage <= int(Stage::kTopK), "the stage must be from 0 to 4");
  p.stage = Stage(stage);
  const bool to_bits = p.stage == Stage::kThreshold, scales = p.stage == Stage::kScale;
  if (p.stage == Stage::kEpilogue) {
    read_epilogue(p, attribute<Numbers>(attributes, "steps"),
                  attribute<Numbers>(attributes, "codes"), shape, operands, results);
  } else if (p.stage == Stage::kTopK) {
    read_search(p, attribute<Numbers>(attributes, "search"), shape, width, operands, results);
  } else {
    const ffi::DataType values = scales || p.has_float_sums() ? ffi::F32 : ffi::S32;
    if (p.stage != Stage::kSums) {
      operands.take(p.first, "a stage's operand", {columns}, values);
      operands.take(p.second, "a stage's operand", {columns}, scales ? ffi::F32 : ffi::S32);
    }
    if (to_bits) shape.back() = ceil_div(columns, kWordBits);
    results.take(p.out, "the result", shape, to_bits ? ffi::U32 : values);
  }
  require(!(to_bits || p.epilogue.code_count) || p.groups == 1 || p.is_depthwise() ||
              p.columns % kWordBits == 0,
          "a packed result needs whole words per group");
}

// The arguments are the activations, the weights, the operands of any blocks, and the stage's.
inline Stack read_product(ffi::RemainingArgs arguments, ffi::RemainingRets returns,
                          const ffi::Dictionary& attributes) {
  const auto numbers = [&](const char* name) { return attribute<Numbers>(attributes, name); };
  const auto number = [&](const char* name) { return attribute<int64_t>(attributes, name); };
  const Numbers window = numbers("window");
  const int64_t depth = number("depth"), groups = number("groups");
  const double pad_value = attribute<double>(attributes, "pad_value");
  const ffi::AnyBuffer lhs = buffer_at(arguments, 0), rhs = buffer_at(arguments, 1);
  const Numbers out = buffer_at(returns, 0).dimensions();
  const size_t rank = window.size() / 4 + 2;
  require(out.size() >= rank && lhs.dimensions().size() == out.size() &&
              rhs.dimensions().size() == out.size(),
          "the arrays need as many axes: at least two, and one more for each of the window's");
  const auto of_item = [&](Numbers all) { return Numbers(all.end() - rank, rank); };
  const Numbers image = of_item(lhs.dimensions()), kernel = of_item(rhs.dimensions());
  Stack stack({out.begin(), out.end() - rank});
  Product& p = stack.first;
  read_geometry(p, image, kernel, window);
  const ffi::DataType type = lhs.element_type();
  const bool is_float = type == ffi::F32;
  p.has_float_weights = is_float && rhs.element_type() == ffi::F32;
  if (!is_float) p.lhs = read_code(numbers("lhs_code"));
  if (!p.has_float_weights) p.rhs = read_code(numbers("rhs_code"));
  const int64_t channels_out = kernel.back();
  require(1 <= depth && depth < int64_t{1} << 40 && 1 <= groups && groups < 1 << 23 &&
              channels_out % groups == 0,
          "depth and groups must be positive, and groups must divide the output channels");
  p.depth = depth;
  p.groups = groups;
  p.columns = channels_out / groups;

  p.storage = type == ffi::U32 ? Storage::kPacked : is_float ? Storage::kFloats : Storage::kBytes;
  if (p.storage == Storage::kBytes) {
    require(
        p.lhs.bits == 8 && !p.lhs.is_bipolar() && type == (p.lhs.is_signed() ? ffi::S8 : ffi::U8),
        "activations must be words, float32, or bytes with their own 8-bit code");
  }
  Operands operands(arguments, stack);
  Results results(returns, stack);
  std::vector<int64_t> shape(image.begin(), image.end());
  const int64_t words = p.is_depthwise() ? ceil_div(groups, kWordBits) : groups * p.words();
  shape.back() = p.storage == Storage::kPacked ? p.lhs.bits * words : groups * depth;
  operands.take(p.activations, "the activations", shape, type);
  shape.assign(kernel.begin(), kernel.end());
  shape[rank - 2] = p.has_float_weights ? depth : p.rhs.bits * p.words();
  operands.take(p.weights, "the weights", shape, p.has_float_weights ? ffi::F32 : ffi::U32);
  if (attributes.contains("blocks")) read_blocks(p, numbers("blocks"), image, kernel, operands);
  require(p.has_float_sums() || std::abs(pad_value) <= 255, "pad_value is out of range");
  p.pad_value = pad_value;

  shape.assign(image.begin(), image.end());
  for (size_t i = 1; i + 1 < rank; ++i) shape[i] = p.axes[4 + i - rank].output;
  shape.back() = channels_out;
  read_stage(p, attributes, shape, out.back(), operands, results);
  require(!operands.left() && !results.left(), "there are more arrays than the stage takes");
  if (window.size() == 0) {  // a matmul's rows are one line of an image
    p.axes[2].input = p.axes[2].output = std::exchange(p.batch, 1);
  }
  return stack;
}

}  // namespace bnnjax
