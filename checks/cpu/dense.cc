// Floats by prepared weights, with a norm or a window, biases, a gate and an epilogue; and by their
// transpose.
#include <cmath>
#include <numeric>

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
  std::vector<Weighted> weights;
  std::vector<float> bias, sums, out;

  AnyMatrix(int64_t columns, int64_t depth, int mood, bool has_grid = false)
      : columns(columns), depth(depth) {
    f.bits = std::array{6, 1, 1, 2, 3, 4, 4, 5, 8, 8, 8, 8}[between(has_grid, 11)];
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
    for (int64_t i = 0; i < columns * depth; ++i) weights.push_back(weight(i / depth, i % depth));
    for (int64_t c = 0; has_grid && c < columns; ++c)
      sums.push_back(product(std::vector<float>(depth, 1), c).value);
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

  Weighted weight(int64_t column, int64_t k) const {
    const double scale = real(column, k, 0, f.scale_bytes, f.scale_factors);
    const double offset =
        f.offset_bytes ? real(column, k, f.offsets, f.offset_bytes, f.offset_factors) : 0;
    const int code = codes[column * depth + k];
    const double integer =
        f.has_codebook ? f.codebook[code] : f.step * (code - (1 << (f.bits - 1)));
    return {scale * (integer + f.centre) + offset,
            std::abs(scale) * (std::abs(integer) + 1) + std::abs(offset)};
  }

  // The kernel may take `shift` off each element, and add its product back.
  Weighted product(const std::vector<float>& x, int64_t column, double shift = 0) const {
    Weighted sum = {bias.empty() ? 0 : bias[column], 2};
    for (int64_t k = 0; k < depth; ++k) {
      const Weighted& own = weights[column * depth + k];
      sum.value += x[k] * own.value;
      sum.magnitude += (std::abs(x[k]) + std::abs(shift)) * own.magnitude;
    }
    return sum;
  }
};

void round_by_blocks(float* x, int64_t count, int64_t block, int bits) {
  for (int64_t first = 0; first < count; first += block) {
    const int64_t end = std::min(first + block, count);
    float scale = 0;
    for (int64_t k = first; k < end; ++k) scale = std::max(scale, std::abs(x[k]));
    scale /= (1 << (bits - 1)) - 1;
    for (int64_t k = first; scale && k < end; ++k) x[k] = std::round(x[k] / scale) * scale;
  }
}

// A norm is tried only with float inputs, since its last bit could move a rounding.
std::vector<float> as_multiplied(const Dense& p, std::vector<float> x) {
  const int64_t size = p.pixels() * p.channels;
  for (float* item = x.data(); item < x.data() + x.size(); item += size) {
    const double squares = std::inner_product(item, item + size, item, 0.0);
    for (int64_t k = 0; k < size; ++k) {
      if (p.gains) item[k] *= p.gains[k] / std::sqrt(squares / size + p.epsilon);
      if (const Grid* g = p.grid)
        item[k] = g->scale * std::clamp(std::round(item[k] / g->scale), g->lowest, g->highest);
    }
    if (p.input_bits && !p.grid)
      round_by_blocks(item, size, p.input_block ? p.input_block : size, p.input_bits);
  }
  return x;
}

double activated(Step step, double x) {
  if (step == Step::kGelu) return x * std::erfc(-x / std::sqrt(2)) / 2;
  const double of = step == Step::kSilu ? x : std::sqrt(8 / M_PI) * (x + 0.044715 * x * x * x);
  return x / (1 + std::exp(-of));
}

}  // namespace

bool check_dense(const Kernels& kernels) {
  const int64_t large = between(0, 11), mood = between(0, 7);
  const bool has_window = !between(0, 3), has_grid = !between(0, 3);
  Dense p = {};
  p.batch = between(1, has_window ? 3 : large == 0 ? 900 : between(0, 1) ? 3 : 40);
  p.channels = between(1, has_window ? 40 : large < 2 ? 130 : 600);
  for (int i = between(0, 2); has_window && i < 3; ++i) p.axes[i] = any_axis(7);
  p.input_bits = has_window || has_grid || between(0, 3) ? (between(0, 2) ? 8 : between(2, 7)) : 0;
  p.input_block = has_window || has_grid ? 0 : 16 * std::array{0, 0, 0, 1, 2, 6, 8}[between(0, 6)];
  const int levels = 1 << p.input_bits, zero_point = between(0, 1) * between(0, levels - 1);
  const Grid grid = {1.5f / levels, float(-zero_point), float(levels - 1 - zero_point),
                     float(levels > 128 ? 128 - zero_point : 0)};
  p.grid = has_grid ? &grid : nullptr;
  p.gate = Gate(between(0, 1) * between(1, 2)), p.epsilon = 0.5;
  const bool is_gated = p.gate != Gate::kNone;
  const int64_t count = is_gated ? 2 : between(1, 3), columns = between(1, large == 1 ? 600 : 70);
  const int64_t rows = p.rows(), depth = p.depth();
  std::vector<float> x = any_floats(p.batch * p.pixels() * p.channels);
  if (mood < 3 && between(0, 1)) std::fill(x.begin(), x.end(), between(0, 1) ? 2 : -2);
  const bool has_outliers = between(0, 1);
  for (float& value : x) value /= has_outliers && between(0, 40) ? 8 : 1;
  const auto gains = any_floats(depth), residual = any_floats(rows * columns),
             factors = any_floats(columns);
  p.x = x.data(), p.gains = !p.input_bits && between(0, 1) ? gains.data() : nullptr;
  const Step activation = Step(between(int(Step::kGelu), int(Step::kSilu)));
  if ((is_gated || count == 1) && between(0, 1)) {
    p.epilogue = {2, 0, {activation, Step::kMultiplyAddResidual}, {}, residual.data(), {}};
    p.vectors = factors.data();
  }
  std::vector<AnyMatrix> matrices;
  for (int i = 0; i < count; ++i) {
    matrices.emplace_back(i && !is_gated ? between(1, 70) : columns, depth, mood, has_grid);
  }
  for (AnyMatrix& m : matrices) {
    if (!is_gated || &m != &matrices[0]) m.out.assign(rows * m.columns, NAN);
    p.matrices.push_back(
        {m.f, m.tiles.data(), m.columns, m.bias.data(), m.sums.data(), m.out.data()});
  }
  run_on_threads(p, kernels);

  x = as_multiplied(p, x);
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<float> own(depth);
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t pixel = pixel_under(p, row, k / p.channels);
      own[k] = pixel < 0 ? 0 : x[pixel * p.channels + k % p.channels];
    }
    for (const AnyMatrix& m : matrices) {
      for (int64_t column = 0; !m.out.empty() && column < m.columns; ++column) {
        auto [y, magnitude] = m.product(own, column, p.grid ? grid.scale * grid.shift : 0);
        if (is_gated) {
          const auto [gate, size] =
              matrices[0].product(own, column, p.grid ? grid.scale * grid.shift : 0);
          y *= p.gate == Gate::kSilu ? activated(Step::kSilu, gate) : gate > 0 ? gate * gate : 0;
          magnitude *= p.gate == Gate::kSilu ? size : size * size;
        }
        if (p.vectors)
          y = activated(activation, y) * factors[column] + residual[row * columns + column];
        if (!(std::abs(m.out[row * m.columns + column] - y) <= 2e-6 * magnitude)) return false;
      }
    }
  }
  return true;
}

bool check_transposed(const Kernels& kernels) {
  Transposed p = {};
  p.rows = between(1, between(0, 20) ? 20 : 800), p.depth = between(1, 300),
  p.columns = between(1, p.rows > 20 ? 9 : 200);
  const AnyMatrix m(p.columns, p.depth, 3);
  const auto x = any_floats(p.rows * p.columns);
  p.code = any_code(), p.block = 16 * between(1, 6);
  const int64_t words = ceil_div(p.depth, kWordBits), blocks = ceil_div(p.depth, p.block);
  const auto scale = any_floats(blocks * p.columns), offset = any_floats(scale.size());
  std::vector<uint32_t> planes(p.code.bits * words * p.columns);
  for (uint32_t& word : planes) word = rng();
  std::vector<float> out(p.rows * p.depth, NAN);
  p.x = x.data(), p.out = out.data(), p.words = planes.data(), p.scale = scale.data(),
  p.offset = offset.data();
  if (between(0, 1)) p.format = m.f, p.tiles = m.tiles.data();
  run_on_threads(p, kernels);

  for (int64_t k = 0; k < p.depth; ++k) {
    std::vector<Weighted> weights;
    for (int64_t c = 0; c < p.columns; ++c) {
      int bits = 0;
      for (int i = 0; i < p.code.bits; ++i)
        bits |= (planes[(i * words + k / 32) * p.columns + c] >> k % 32 & 1) << i;
      const int64_t rank = (value_of(p.code, bits) - p.code.lowest()) / p.code.step(),
                    at = k / p.block * p.columns + c;
      weights.push_back(p.tiles ? m.weight(c, k)
                                : Weighted{scale[at] * rank + offset[at], 2.0 * rank + 2});
    }
    for (int64_t row = 0; row < p.rows; ++row) {
      Weighted sum = {};
      for (int64_t c = 0; c < p.columns; ++c) {
        sum.value += x[row * p.columns + c] * weights[c].value,
            sum.magnitude += 2 * weights[c].magnitude;
      }
      if (!(std::abs(out[row * p.depth + k] - sum.value) <= 2e-6 * sum.magnitude)) return false;
    }
  }
  return true;
}

}  // namespace bnnjax
