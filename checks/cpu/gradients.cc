// The two products of a backward pass.
#include <cmath>

#include "checks.h"
#include "random.h"

namespace bnnjax {

// The cotangent holds small integers, so that every sum is exact.
bool check_gradient(const Kernels& kernels) {
  Gradient p = {};
  p.of_kernel = between(0, 1);
  p.code = {1, Encoding(between(0, 2))};
  const int rank = between(0, 3), large = between(0, 7);
  p.batch = between(1, rank ? 3 : large == 0 ? 5000 : 70);
  p.depth = between(1, large == 1 && rank < 2 ? 1500 : 90);
  p.columns = between(1, large == 2 && rank < 2 ? 3000 : 90);
  for (int i = 3 - rank; i < 3; ++i) p.axes[i] = any_axis(rank == 1 && large == 0 ? 400 : 8 - rank);

  const int64_t rows = p.batch * p.outputs(), pixels = p.batch * p.inputs();
  const int64_t words = p.depth_words(), taps_by_columns = p.taps() * p.columns;
  std::vector<float> cotangent(rows * p.columns);
  for (float& value : cotangent) value = between(-3, 3);
  std::vector<uint32_t> bits(words * (p.of_kernel ? pixels : taps_by_columns));
  for (uint32_t& word : bits) word = rng();
  std::vector<float> expected(p.depth * (p.of_kernel ? taps_by_columns : pixels));
  for (int64_t row = 0; row < rows; ++row) {
    const float* const own = &cotangent[row * p.columns];
    for (int64_t tap = 0; tap < p.taps(); ++tap) {
      const int64_t pixel = pixel_under(p, row, tap);
      for (int64_t k = 0; k < p.depth; ++k) {
        const auto value = [&](uint32_t word) { return value_of(p.code, word >> k % 32 & 1); };
        for (int64_t c = 0; c < p.columns; ++c) {
          if (p.of_kernel) {
            const uint32_t word = pixel < 0 ? 0 : bits[pixel * words + k / 32];
            expected[(tap * p.depth + k) * p.columns + c] += own[c] * value(word);
          } else if (pixel >= 0) {
            const uint32_t word = bits[(tap * words + k / 32) * p.columns + c];
            expected[pixel * p.depth + k] += own[c] * value(word);
          }
        }
      }
    }
  }
  std::vector<float> out(expected.size(), NAN);
  p.cotangent = cotangent.data(), p.words = bits.data(), p.out = out.data();
  run_on_threads(p, kernels);
  return out == expected;
}

}  // namespace bnnjax
