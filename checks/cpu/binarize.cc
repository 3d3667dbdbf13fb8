// Signs and magnitudes of floats, packed along any axis.
#include <algorithm>
#include <cmath>

#include "checks.h"
#include "random.h"

namespace bnnjax {

bool check_planes(const Kernels& kernels) {
  const int64_t large = between(0, 19), rows = between(1, large == 1 ? 900 : 5);
  const int64_t length = between(0, 1) ? 32 * between(1, 3) : between(1, large == 2 ? 40000 : 99);
  const int planes = between(1, 8), words = ceil_div(length, 32);
  const bool rounds = between(0, 2);
  Rounding how = {};
  how.block_size = between(0, 1) ? length : std::min<int64_t>(16 * between(1, 7), length);
  const int64_t blocks = ceil_div(length, how.block_size);
  std::vector<float> scale(rows * blocks), zero_point(scale.size());
  how.scale_stride = blocks > 1 || between(0, 1) ? blocks : 0;
  how.lowest = -between(0, 1) * between(0, 128), how.highest = between(0, how.lowest ? 127 : 255);
  how.ties_to_even = between(0, 1), how.multiplies = between(0, 1);
  how.gain = between(1, 2), how.bias = between(-1, 1);
  how.writes_bytes = rounds && !between(0, 2);
  if (rounds) how.scale = scale.data();
  if (rounds && between(0, 1)) how.zero_point = zero_point.data();
  for (float& one : scale) one = between(0, 1) ? 0.5 : 2;
  for (float& one : zero_point) one = how.zero_point ? between(how.lowest, how.highest) : 0;
  const int bytes = rounds ? 4 : 1;
  std::vector<std::byte> x(rows * length * bytes);
  std::vector<uint8_t> expected(how.writes_bytes ? rows * length : 4 * rows * planes * words);
  for (int64_t i = 0; i < rows * length; ++i) {
    const int64_t row = i / length, k = i % length,
                  at = row * how.scale_stride + k / how.block_size;
    const float value = between(0, 30) ? between(-900, 900) / 4.0f : NAN;
    const float moved = value * how.gain + how.bias;
    const float steps = how.multiplies ? moved * scale[at] : moved / scale[at];
    const float level = (how.ties_to_even ? std::rint(steps) : std::round(steps)) + zero_point[at];
    const int32_t code = value != value ? 0 : std::clamp(level, how.lowest, how.highest);
    std::memcpy(&x[i * bytes], rounds ? static_cast<const void*>(&value) : &code, bytes);
    if (how.writes_bytes) expected[i] = code;
    for (int p = 0; !how.writes_bytes && p < planes; ++p) {
      expected[4 * (row * planes + p) * words + k / 8] |= (code >> p & 1) << k % 8;
    }
  }
  std::vector<uint8_t> out(expected.size(), 0xA5);
  run_on_threads(Binarize{x.data(),
                          rows,
                          length,
                          1,
                          bytes,
                          {},
                          reinterpret_cast<uint32_t*>(out.data()),
                          planes,
                          how},
                 kernels);
  return out == expected;
}

bool check_extent(const Kernels& kernels) {
  const int64_t large = between(0, 19), rows = between(1, large == 1 ? 900 : 5);
  const int64_t length = between(1, large == 2 ? 40000 : 99);
  const int64_t size = between(0, 1) ? length : between(1, length), blocks = ceil_div(length, size);
  const bool sums = between(0, 1);
  std::vector<float> x(rows * length), low(rows * blocks), high(low.size());
  for (int64_t i = 0; i < rows * length; ++i) {
    const int64_t at = i / length * blocks + i % length / size;
    x[i] = between(0, 500) ? between(-99, 99) : between(0, 1) ? NAN : -NAN;
    low[at] = x[i] != x[i] ? NAN : sums ? low[at] + std::abs(x[i]) : std::min(low[at], x[i]);
    high[at] = sums ? 0 : x[i] != x[i] ? NAN : std::max(high[at], x[i]);
  }
  std::vector<float> found_low(low.size(), 7), found_high(low.size(), sums ? 0 : -7);
  run_on_threads(
      Extent{x.data(), rows, length, size, found_low.data(), sums ? nullptr : found_high.data()},
      kernels);
  const auto same = [](float a, float b) { return a == b || (a != a && b != b); };
  return std::equal(low.begin(), low.end(), found_low.begin(), same) &&
         std::equal(high.begin(), high.end(), found_high.begin(), same);
}

bool check_binarize(const Kernels& kernels) {
  if (!between(0, 2)) return between(0, 3) ? check_planes(kernels) : check_extent(kernels);
  const int64_t large = between(0, 19), inner = between(0, 1) ? 1 : between(2, large ? 70 : 3000);
  const int64_t outer = between(1, large == 1 ? 900 : 5);
  const int64_t length = between(0, 1) ? 32 * between(1, 3) : between(1, large == 2 ? 20000 : 99);
  const int bytes = between(0, 1) ? 4 : 2;
  const uint32_t infinity = bytes == 2 && between(0, 1) ? 0x7C000000 : 0x7F800000;
  const uint32_t one = bytes == 2 ? 1 << 16 : 1, words = ceil_div(length, 32);
  const uint32_t patterns[] = {0, 1u << 31, one, infinity, (1u << 31) + one, infinity + one, ~0u};
  const bool by_magnitude = between(0, 3) == 0;
  const BitTest test = by_magnitude ? BitTest{INT32_MAX, one} : BitTest{UINT32_MAX, infinity};
  std::vector<std::byte> x(outer * length * inner * bytes);
  std::vector<uint32_t> expected(outer * words * inner), out(expected.size(), kUnwritten);
  for (int64_t i = 0; i < outer * length * inner; ++i) {
    const int64_t choice = between(0, 6), k = i / inner % length;
    std::memcpy(&x[i * bytes], reinterpret_cast<const char*>(&patterns[choice]) + 4 - bytes, bytes);
    const bool passes = by_magnitude ? choice < 3 || choice == 4 : choice < 4;
    expected[(i / inner / length * words + k / 32) * inner + i % inner] |= uint32_t(passes)
                                                                           << k % 32;
  }
  run_on_threads(Binarize{x.data(), outer, length, inner, bytes, test, out.data()}, kernels);
  return out == expected;
}

}  // namespace bnnjax
