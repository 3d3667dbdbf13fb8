// Floats by prepared weights, with a norm, biases, a gate and a residual.
#include <cmath>

#include "checks.h"
#include "driver/float16.h"
#include "driver/serving.h"
#include "random.h"

namespace bnnjax {
namespace {

struct Weighted {
  double value, magnitude;  // the second bounds the rounding errors
};

struct AnyMatrix {
  TileFormat f = {};
  int64_t columns, depth, chunks;
  std::vector<uint8_t> codes;
  std::vector<std::byte> tiles;
  std::vector<float> bias, out;

  AnyMatrix(int64_t columns, int64_t depth, int mood) : columns(columns), depth(depth) {
    f.bits = std::array{1, 1, 2, 3, 4, 4, 5, 6, 8}[between(0, 8)];
    f.factor_bits = between(0, 2) ? 0 : 4 * between(1, 2);
    f.chunk = f.factor_bits || between(0, 1) ? 256 : 32 * between(1, 7);
    f.block = 16 << between(0, f.factor_bits ? 1 : 4);
    if (f.chunk % f.block) f.block = f.chunk;
    f.scale_bytes = 2 * between(1, 2), f.offset_bytes = 2 * between(0, 2);
    f.has_codebook = f.bits == 4 && between(0, 1);
    f.step = f.has_codebook ? 1 : between(1, 2), f.centre = f.has_codebook ? 0 : between(0, 1);
    for (int8_t& value : f.codebook) value = between(0, 3) ? between(-128, 127) : -128;
    place_sections(f);
    chunks = ceil_div(depth, f.chunk);
    tiles.resize(ceil_div(columns, kTileColumns) * chunks * f.end);
    for (size_t chunk = 0; chunk < tiles.size(); chunk += f.end) {
      for (int i = 0; i < f.codes; ++i) {
        // Whether in float16 or float32, the top byte keeps a scale near 1.
        const bool is_top = i < f.scale_factors && i % 2;
        tiles[chunk + i] = std::byte(is_top ? between(0x3C, 0x3F) | between(0, 1) << 7 : rng());
      }
    }
    codes.resize(columns * depth);
    for (uint8_t& code : codes) code = any_bits({f.bits}, mood);
    write_codes(f, codes.data(), columns, depth, 0, tiles.data());
    bias = any_floats(between(0, 1) * columns);
  }

  double real(int64_t column, int64_t k, int start, int bytes, int factors) const {
    const std::byte* chunk = &tiles[(column / kTileColumns * chunks + k / f.chunk) * f.end];
    const int64_t block = k % f.chunk / f.block, lane = column % kTileColumns;
    uint32_t word = 0;
    std::memcpy(&word, chunk + start + ((f.factor_bits ? 0 : block) * kTileColumns + lane) * bytes,
                bytes);
    const float value = bytes == 2 ? float16_value(word) : bits_as<float>(word);
    if (!f.factor_bits) return value;
    std::memcpy(&word, chunk + factors + 4 * (block * f.factor_bits / 32 * kTileColumns + lane), 4);
    word >>= block * f.factor_bits % 32;
    return value * (f.factor_bits == 4 ? int(word & 15) : int8_t(word));
  }

  Weighted product(const std::vector<float>& x, int64_t column) const {
    Weighted sum = {bias.empty() ? 0 : bias[column], 2};
    for (int64_t first = 0; first < depth; first += kLeastBlock) {
      const double scale = real(column, first, 0, f.scale_bytes, f.scale_factors);
      const double offset =
          f.offset_bytes ? real(column, first, f.offsets, f.offset_bytes, f.offset_factors) : 0;
      for (int64_t k = first; k < std::min(first + kLeastBlock, depth); ++k) {
        const int code = codes[column * depth + k];
        const double integer =
            f.has_codebook ? f.codebook[code] : f.step * (code - (1 << (f.bits - 1)));
        sum.value += x[k] * (scale * (integer + f.centre) + offset);
        sum.magnitude +=
            std::abs(x[k]) * (std::abs(scale) * (std::abs(integer) + 1) + std::abs(offset));
      }
    }
    return sum;
  }
};

// A norm is tried only with float inputs, since its last bit could move a rounding.
std::vector<float> as_multiplied(const Dense& p, int64_t row) {
  std::vector<float> x(p.x + row * p.depth, p.x + (row + 1) * p.depth);
  double squares = 0;
  for (const float value : x) squares += value * value;
  for (int64_t k = 0; p.gains && k < p.depth; ++k) {
    x[k] *= p.gains[k] / std::sqrt(squares / p.depth + p.epsilon);
  }
  const int64_t block = p.input_block ? p.input_block : p.depth;
  for (int64_t first = 0; p.input_bits && first < p.depth; first += block) {
    const int64_t end = std::min(first + block, p.depth);
    float scale = 0;
    for (int64_t k = first; k < end; ++k) scale = std::max(scale, std::abs(x[k]));
    scale /= (1 << (p.input_bits - 1)) - 1;
    for (int64_t k = first; scale && k < end; ++k) x[k] = std::round(x[k] / scale) * scale;
  }
  return x;
}

}  // namespace

bool check_dense(const Kernels& kernels) {
  const int64_t large = between(0, 11), mood = between(0, 7);
  Dense p = {};
  p.rows = between(1, large == 0 ? 300 : between(0, 1) ? 3 : 40);
  p.depth = between(1, large < 2 ? 130 : 600);
  p.input_bits = between(0, 3) ? (between(0, 1) ? 8 : between(2, 7)) : 0;
  p.input_block = 16 * std::array{0, 0, 1, 2, 6, 8}[between(0, 5)];
  p.gate = Gate(between(0, 1) * between(1, 2)), p.epsilon = 0.5;
  const bool is_gated = p.gate != Gate::kNone;
  const int64_t count = is_gated ? 2 : between(1, 3), columns = between(1, large == 1 ? 600 : 70);
  std::vector<float> x = any_floats(p.rows * p.depth);
  if (mood < 3) std::fill(x.begin(), x.end(), between(0, 1) ? 1 : -1);
  const std::vector<float> gains = any_floats(p.depth), residual = any_floats(p.rows * columns);
  p.x = x.data(), p.gains = !p.input_bits && between(0, 1) ? gains.data() : nullptr;
  p.residual = (is_gated || count == 1) && between(0, 1) ? residual.data() : nullptr;
  std::vector<AnyMatrix> matrices;
  for (int i = 0; i < count; ++i)
    matrices.emplace_back(i && !is_gated ? between(1, 70) : columns, p.depth, mood);
  for (AnyMatrix& m : matrices) {
    if (!is_gated || &m != &matrices[0]) m.out.assign(p.rows * m.columns, NAN);
    p.matrices.push_back({m.f, m.tiles.data(), m.columns, m.bias.data(), m.out.data()});
  }
  run_on_threads(p, kernels);

  for (int64_t row = 0; row < p.rows; ++row) {
    const std::vector<float> own = as_multiplied(p, row);
    for (const AnyMatrix& m : matrices) {
      for (int64_t column = 0; !m.out.empty() && column < m.columns; ++column) {
        auto [y, magnitude] = m.product(own, column);
        if (is_gated) {
          const auto [gate, size] = matrices[0].product(own, column);
          y *= p.gate == Gate::kSilu ? gate / (1 + std::exp(-gate)) : gate > 0 ? gate * gate : 0;
          magnitude *= p.gate == Gate::kSilu ? size : size * size;
        }
        if (p.residual) y += p.residual[row * columns + column];
        if (!(std::abs(m.out[row * m.columns + column] - y) <= 2e-6 * magnitude)) return false;
      }
    }
  }
  return true;
}

}  // namespace bnnjax
