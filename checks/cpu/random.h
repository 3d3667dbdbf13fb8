// Seeded choices, and what else every check needs.
#pragma once

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "driver/problem.h"

namespace bnnjax {

inline std::mt19937 rng;

inline int64_t between(int64_t low, int64_t high) { return low + rng() % (high - low + 1); }

template <class To, class From>
To bits_as(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

inline std::vector<float> any_floats(int64_t count) {
  std::vector<float> floats(count);
  for (float& x : floats) x = between(-4096, 4096) / 2048.0f;
  return floats;
}

inline int value_of(Code code, int bits) {
  const int levels = 1 << code.bits;
  if (code.encoding == Encoding::kBipolar) return 2 * bits - (levels - 1);
  return code.encoding == Encoding::kSigned && 2 * bits >= levels ? bits - levels : bits;
}

inline Code any_code() { return {int(between(1, between(0, 1) ? 2 : 8)), Encoding(between(0, 2))}; }

// Extreme codes are the ones that overflow a narrow accumulator.
inline int any_bits(Code code, int mood) {
  const int top = (1 << code.bits) - 1;
  return mood == 0 ? top : mood == 1 ? (top + 1) / 2 : mood == 2 ? 0 : between(0, top);
}

template <class Problem>
void run_on_threads(const Problem& problem, const Kernels& kernels) {
  std::vector<std::thread> pool;
  run(problem, kernels,
      {int(between(1, 4)), [&](std::function<void()> task) { pool.emplace_back(task); }});
  for (std::thread& thread : pool) thread.join();
}

inline Axis any_axis(int64_t longest) {
  Axis axis = {between(1, longest),          0, between(1, 3), between(1, 3), between(1, 2),
               between(0, 1) * between(0, 3)};
  const int64_t slack = axis.before + axis.input - (axis.window - 1) * axis.dilation - 1;
  axis.output = std::max<int64_t>(slack + between(0, 1) * between(0, 3), 0) / axis.stride + 1;
  return axis;
}

// The source pixel under a tap of an output row, or -1 outside the image.
template <class Problem>
int64_t pixel_under(const Problem& p, int64_t row, int64_t tap) {
  int64_t pixel = 0, scale = 1;
  for (int i = 2; i >= 0; --i) {
    const Axis& a = p.axes[i];
    const int64_t at = row % a.output * a.stride + tap % a.window * a.dilation - a.before;
    if (at < 0 || at >= a.input) return -1;
    pixel += at * scale;
    scale *= a.input, row /= a.output, tap /= a.window;
  }
  return pixel + row * scale;
}

}  // namespace bnnjax
