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
  const std::vector<float> scale(rows, 0.5);
  const float lowest = -between(0, 128), highest = between(0, 255);
  const Rounding how = {between(0, 1) ? scale.data() : nullptr,
                        between(0, 1),
                        lowest,
                        highest,
                        0,
                        between(0, 1) == 1,
                        between(0, 1) == 1};
  const int bytes = how.scale ? 4 : 1;
  std::vector<std::byte> x(rows * length * bytes);
  std::vector<uint32_t> expected(rows * planes * words), out(expected.size(), kUnwritten);
  for (int64_t i = 0; i < rows * length; ++i) {
    const float value = between(0, 30) ? between(-900, 900) / 4.0f : NAN;
    const float steps = std::clamp(value * (how.multiplies ? 0.5f : 2), lowest, highest);
    const int32_t code = value != value     ? 0
                         : how.ties_to_even ? std::rint(steps)
                                            : std::round(steps);
    std::memcpy(&x[i * bytes], how.scale ? static_cast<const void*>(&value) : &code, bytes);
    for (int p = 0, k = i % length; p < planes; ++p)
      expected[(i / length * planes + p) * words + k / 32] |= (uint32_t(code) >> p & 1) << k % 32;
  }
  run_on_threads(Binarize{x.data(), rows, length, 1, bytes, {}, out.data(), planes, how}, kernels);
  return out == expected;
}

bool check_binarize(const Kernels& kernels) {
  if (!between(0, 2)) return check_planes(kernels);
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
