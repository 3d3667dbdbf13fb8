// A random product: its shape, its operands, and its sums from plain loops.
#pragma once

#include <cmath>

#include "random.h"

namespace bnnjax {

inline Product any_shape() {
  Product p = {};
  p.storage = between(0, 1) ? Storage::kPacked : Storage(between(1, 2));
  p.lhs = p.storage == Storage::kPacked ? any_code() : Code{8, Encoding(between(1, 2))};
  p.rhs = any_code();
  p.has_float_weights = p.storage == Storage::kFloats && between(0, 3) == 0;
  p.stage = Stage(between(0, 3));
  p.batch = p.groups = 1;
  const int rank = between(0, 3), large = between(0, 11);
  p.depth = between(1, large == 0 ? (rank ? 700 : 9000) : between(0, 2) ? 130 : 9);
  p.columns = between(1, large == 1 ? (rank ? 300 : 2500) : 100);
  if (rank == 0) {
    p.axes[2].input = p.axes[2].output = between(1, large == 2 ? 900 : between(0, 1) ? 40 : 7);
    if (large >= 10) {  // for row tables
      p.rhs.bits = 1, p.columns += 250, p.depth = between(128, between(0, 3) ? 600 : 4500);
      p.axes[2].input = p.axes[2].output = 32 * between(1, 2) - between(0, 7);
    }
    if (large == 9) {  // for the tables of small bytes
      p.storage = Storage::kPacked, p.has_float_weights = false;
      p.lhs = {int(between(3, 6)), Encoding(between(0, 2))}, p.rhs.bits = between(1, 2);
      p.columns += 250, p.depth = between(1, between(0, 3) ? 300 : 4500);
    }
    return p;
  }
  if (large == 9 && p.storage == Storage::kPacked) p.rhs.bits = between(1, 2), p.columns += 250;
  p.batch = between(1, 3);
  if (between(0, 3) == 0) p.groups = between(2, 3);
  if (between(0, 5) == 0) p.depth = p.columns = 1, p.groups = between(2, 150);
  if (p.stage >= Stage::kThreshold && p.groups > 1 && !p.is_depthwise()) {
    p.columns = round_up(p.columns, kWordBits);
  }
  const int64_t longest[] = {400, 24, 8};
  for (int i = 3 - rank; i < 3; ++i)
    p.axes[i] = any_axis(large == 2 ? longest[rank - 1] : 8 - rank);
  if (between(0, 1)) p.pad_value = value_of(p.lhs, any_bits(p.lhs, 3));
  return p;
}

// One operand of the blocks: small numbers, and their bytes.
struct Numbers {
  std::vector<double> values;
  std::vector<std::byte> stored;

  template <class T>
  void add(double value, T element) {
    values.push_back(value);
    stored.resize(stored.size() + sizeof element);
    std::memcpy(&stored[stored.size() - sizeof element], &element, sizeof element);
  }
  Array array() {
    stored.shrink_to_fit();
    return {stored.data(), values.empty() ? 0 : int(stored.size() / values.size())};
  }
  double at(int64_t i, double otherwise) const { return values.empty() ? otherwise : values[i]; }
};

inline Numbers any_reals(int64_t count, bool as_float16) {
  const std::pair<float, uint16_t> choices[] = {
      {0, 0}, {1, 0x3C00}, {-1, 0xBC00}, {0.5, 0x3800}, {-3, 0xC200}};
  Numbers reals;
  while (count--) {
    const auto [value, bits] = choices[between(0, 4)];
    as_float16 ? reals.add(value, bits) : reals.add(value, value);
  }
  return reals;
}

inline Numbers any_zero_points(int64_t count, Code code, int bytes) {
  Numbers points;
  while (count--) {
    const int value = value_of(code, any_bits(code, 3));
    bytes == 1   ? points.add(value, int8_t(value))
    : bytes == 2 ? points.add(value, int16_t(value))
                 : points.add(value, int32_t(value));
  }
  return points;
}

struct AnyBlocks {
  Numbers scale, zero_point, offset, lhs_scale, lhs_zero_point;
  int64_t blocks = 0, runs = 0;  // per tap

  // Gives `p` blocks, or none.
  AnyBlocks(Product& p, int64_t pixels) {
    const bool is_float = p.storage == Storage::kFloats;
    if (p.has_float_weights || (p.is_depthwise() && !is_float) || between(0, 1)) return;
    Blocks& b = p.blocks;
    b.size = 16 << between(0, 4);
    b.rhs_size = b.size * (between(0, 2) ? 1 : between(2, 3));
    blocks = ceil_div(p.depth, b.rhs_size), runs = ceil_div(p.depth, b.size);
    const int64_t count = p.taps() * blocks * p.channels_out();
    scale = any_reals(count, between(0, 1));
    if (!between(0, 2)) zero_point = any_zero_points(count, p.rhs, p.rhs.bits < 8 ? 1 : 2);
    if (!between(0, 2)) offset = any_reals(count, between(0, 1));
    if (!is_float && !between(0, 2)) {
      lhs_scale = any_reals(pixels * p.groups * runs, false);
      if (between(0, 1)) lhs_zero_point = any_zero_points(pixels * p.groups * runs, p.lhs, 4);
      p.pad_value /= 2;
    }
    b.scale = scale.array(), b.zero_point = zero_point.array(), b.offset = offset.array();
    b.lhs_scale = lhs_scale.array().as<float>();
    b.lhs_zero_point = lhs_zero_point.array().as<int32_t>();
  }
};

// Floats are small integers too, so that every sum is exact.
struct AnyProduct {
  Product p;
  const int64_t pixels = p.batch * p.axes[0].input * p.axes[1].input * p.axes[2].input;
  const int64_t channels = p.groups * p.depth, outputs = p.channels_out(), words = p.words();
  const AnyBlocks b{p, pixels};
  std::vector<double> a, w, sums;  // the real values
  std::vector<uint32_t> packed, weights, float_weights;
  std::vector<uint8_t> bytes;
  std::vector<float> floats;
  double slack = 0;  // by which a sum may be off

  explicit AnyProduct(const Product& shape) : p(shape) {
    const int mood = between(0, 9);
    choose_activations(mood);
    choose_weights(mood < 3 ? between(0, 3) : 3);
    if (p.depth % 32 && !p.is_depthwise()) set_unused_bits();
    multiply();
    const void* const storages[] = {packed.data(), bytes.data(), floats.data()};
    p.activations = static_cast<const std::byte*>(storages[int(p.storage)]);
    p.weights = (p.has_float_weights ? float_weights : weights).data();
  }

  uint32_t bits_of(double sum) const {
    return p.has_float_sums() ? bits_as<uint32_t>(float(sum)) : int64_t(sum);
  }

 private:
  void choose_activations(int a_mood) {
    const bool is_float = p.storage == Storage::kFloats;
    const int64_t plane_words = p.is_depthwise() ? ceil_div(channels, 32) : p.groups * words;
    a.resize(pixels * channels), bytes.resize(a.size()), floats.resize(a.size());
    packed.resize(pixels * p.lhs.bits * plane_words);
    for (size_t i = 0; i < a.size(); ++i) {
      const int bits = bytes[i] = any_bits(p.lhs, a_mood);
      floats[i] = a[i] = is_float ? between(-3, 3) : value_of(p.lhs, bits);
      const int64_t c = i % channels,
                    run = b.runs ? i / p.depth * b.runs + i % p.depth / p.blocks.size : 0;
      a[i] = b.lhs_scale.at(run, 1) * (a[i] - b.lhs_zero_point.at(run, 0));
      const int64_t k = p.is_depthwise() ? c : c / p.depth * words * 32 + c % p.depth;
      for (int plane = 0; plane < p.lhs.bits; ++plane) {
        packed[(i / channels * p.lhs.bits + plane) * plane_words + k / 32] |= (bits >> plane & 1u)
                                                                              << k % 32;
      }
    }
    if (is_float) p.pad_value = int(p.pad_value) % 4;
  }

  void choose_weights(int w_mood) {
    w.resize(p.taps() * outputs * p.depth), float_weights.resize(w.size());
    weights.resize(p.taps() * p.rhs.bits * words * outputs);
    for (size_t i = 0; i < w.size(); ++i) {
      const int64_t k = i % p.depth, column = i / p.depth % outputs, tap = i / p.depth / outputs;
      const int bits = any_bits(p.rhs, w_mood);
      const int64_t block =
          b.blocks ? (tap * b.blocks + k / p.blocks.rhs_size) * outputs + column : 0;
      w[i] = b.scale.at(block, 1) * (value_of(p.rhs, bits) - b.zero_point.at(block, 0)) +
             b.offset.at(block, 0);
      float_weights[(tap * p.depth + k) * outputs + column] = bits_as<uint32_t>(float(w[i]));
      for (int plane = 0; plane < p.rhs.bits; ++plane) {
        weights[((tap * p.rhs.bits + plane) * words + k / 32) * outputs + column] |=
            (bits >> plane & 1u) << k % 32;
      }
    }
  }

  void set_unused_bits() {  // which must not matter
    const uint32_t unused = UINT32_MAX << p.depth % 32;
    const bool in_activations = between(0, 3) == 0, in_weights = between(0, 3) == 0;
    for (size_t i = 0; in_activations && i < packed.size(); ++i) {
      if (int64_t(i) % words == words - 1) packed[i] |= unused & rng();
    }
    for (size_t i = 0; in_weights && i < weights.size(); ++i) {
      if (int64_t(i) / outputs % words == words - 1) weights[i] |= unused & rng();
    }
  }

  void multiply() {
    sums.resize(p.rows() * outputs);
    double largest = 0;  // sum of the terms' magnitudes
    for (int64_t row = 0; row < p.rows(); ++row) {
      for (int64_t tap = 0; tap < p.taps(); ++tap) {
        const int64_t pixel = pixel_under(p, row, tap);
        const std::vector<double> padding(channels, p.pad_value);
        for (int64_t column = 0; column < outputs; ++column) {
          const double* x =
              (pixel < 0 ? &padding[0] : &a[pixel * channels]) + column / p.columns * p.depth;
          const double* y = &w[(tap * outputs + column) * p.depth];
          double sum = 0, magnitude = 0;
          for (int64_t k = 0; k < p.depth; ++k) {
            sum += x[k] * y[k], magnitude += std::abs(x[k]) * (std::abs(y[k]) + 6);
          }
          largest = std::max(largest, magnitude * p.taps());
          sums[row * outputs + column] += sum;
        }
      }
    }
    // Scaled terms are multiples of a quarter. Where float32 cannot hold their sums, it may round.
    if (p.blocks.size && largest >= 0x1p22) slack = 1e-6 * largest;
  }
};

}  // namespace bnnjax
