// Holds the native kernels to plain loops on seeded, ragged problems, without JAX, so that they
// can run under sanitizers and emulators. Every buffer has its exact size.
//
// Usage: ragged ISA PROBLEMS, where ISA may be "best"
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "driver/problem.h"

using namespace bnnjax;

namespace {

std::mt19937 rng;

int64_t between(int64_t low, int64_t high) { return low + rng() % (high - low + 1); }

template <class To, class From>
To bits_as(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

int value_of(Code code, int bits) {
  const int levels = 1 << code.bits;
  if (code.encoding == Encoding::kBipolar) return 2 * bits - (levels - 1);
  return code.encoding == Encoding::kSigned && 2 * bits >= levels ? bits - levels : bits;
}

Code any_code() { return {int(between(1, between(0, 1) ? 2 : 8)), Encoding(between(0, 2))}; }

// Extreme codes are the ones that overflow a narrow accumulator.
int any_bits(Code code, int mood) {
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

Product any_product() {
  Product p = {};
  p.storage = between(0, 1) ? Storage::kPacked : Storage(between(1, 2));
  p.lhs = p.storage == Storage::kPacked ? any_code() : Code{8, Encoding(between(1, 2))};
  p.rhs = any_code();
  p.has_float_weights = p.storage == Storage::kFloats && between(0, 3) == 0;
  p.stage = Stage(between(0, 2));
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
    return p;
  }
  p.batch = between(1, 3);
  if (between(0, 3) == 0) p.groups = between(2, 3);
  if (between(0, 5) == 0) p.depth = p.columns = 1, p.groups = between(2, 150);
  if (p.stage == Stage::kThreshold && p.groups > 1 && !p.is_depthwise()) {
    p.columns = round_up(p.columns, kWordBits);
  }
  for (int i = 3 - rank; i < 3; ++i) {
    Axis& axis = p.axes[i];
    const int64_t longest[] = {400, 24, 8};
    axis = {between(1, large == 2 ? longest[rank - 1] : 8 - rank),
            0,
            between(1, 3),
            between(1, 3),
            between(1, 2),
            between(0, 1) * between(0, 3)};
    const int64_t slack = axis.before + axis.input - (axis.window - 1) * axis.dilation - 1;
    axis.output = std::max<int64_t>(slack + between(0, 1) * between(0, 3), 0) / axis.stride + 1;
  }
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

Numbers any_reals(int64_t count, bool as_float16) {
  const std::pair<float, uint16_t> choices[] = {
      {0, 0}, {1, 0x3C00}, {-1, 0xBC00}, {0.5, 0x3800}, {-3, 0xC200}};
  Numbers reals;
  while (count--) {
    const auto [value, bits] = choices[between(0, 4)];
    as_float16 ? reals.add(value, bits) : reals.add(value, value);
  }
  return reals;
}

Numbers any_zero_points(int64_t count, Code code, int bytes) {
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

// The source pixel under a tap of an output row, or -1 outside the image.
int64_t pixel_under(const Product& p, int64_t row, int64_t tap) {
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

bool check_product(const Kernels& kernels) {
  Product p = any_product();
  const bool is_float = p.storage == Storage::kFloats;
  const int64_t pixels = p.batch * p.axes[0].input * p.axes[1].input * p.axes[2].input;
  const int64_t channels = p.groups * p.depth, outputs = p.channels_out(), words = p.words();

  // Floats are small integers too, so that every sum is exact.
  const AnyBlocks b(p, pixels);
  std::vector<double> a(pixels * channels), w(p.taps() * outputs * p.depth);
  const int64_t plane_words = p.is_depthwise() ? ceil_div(channels, 32) : p.groups * words;
  std::vector<uint32_t> packed(pixels * p.lhs.bits * plane_words);
  std::vector<uint32_t> weights(p.taps() * p.rhs.bits * words * outputs);
  std::vector<uint32_t> float_weights(w.size());
  std::vector<uint8_t> bytes(a.size());
  std::vector<float> floats(a.size());
  const int a_mood = between(0, 9), w_mood = a_mood < 3 ? between(0, 3) : 3;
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

  if (p.depth % 32 && !p.is_depthwise()) {  // unused bits must not matter
    const uint32_t unused = UINT32_MAX << p.depth % 32;
    const bool in_activations = between(0, 3) == 0, in_weights = between(0, 3) == 0;
    for (size_t i = 0; in_activations && i < packed.size(); ++i) {
      if (int64_t(i) % words == words - 1) packed[i] |= unused & rng();
    }
    for (size_t i = 0; in_weights && i < weights.size(); ++i) {
      if (int64_t(i) / outputs % words == words - 1) weights[i] |= unused & rng();
    }
  }

  std::vector<double> sums(p.rows() * outputs);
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
  const double slack = p.blocks.size && largest >= 0x1p22 ? 1e-6 * largest : 0;
  if (slack) p.stage = Stage::kSums;
  const auto as_sum = [&](double sum) -> uint32_t {
    return p.has_float_sums() ? bits_as<uint32_t>(float(sum)) : int64_t(sum);
  };
  const bool to_bits = p.stage == Stage::kThreshold;
  const int64_t width = to_bits ? ceil_div(outputs, 32) : outputs;
  std::vector<uint32_t> first(outputs), second(outputs), expected(p.rows() * width);
  for (int64_t column = 0; column < outputs; ++column) {
    const double threshold = sums[between(0, p.rows() - 1) * outputs + column];
    const float scale = between(0, 1) ? 0.5 : -2, bias = between(1, 9);  // so the product is exact
    first[column] = to_bits ? as_sum(threshold) : bits_as<uint32_t>(scale);
    second[column] = to_bits ? between(0, 1) : bits_as<uint32_t>(bias);
    for (int64_t row = 0; row < p.rows(); ++row) {
      const double sum = sums[row * outputs + column];
      if (to_bits) {
        expected[row * width + column / 32] |= ((sum >= threshold) ^ second[column]) << column % 32;
      } else {
        expected[row * width + column] =
            p.stage == Stage::kSums ? as_sum(sum) : bits_as<uint32_t>(float(sum) * scale + bias);
      }
    }
  }

  std::vector<uint32_t> out(expected.size(), 0xDEADBEEF);
  const void* const storages[] = {packed.data(), bytes.data(), floats.data()};
  p.activations = static_cast<const std::byte*>(storages[int(p.storage)]);
  p.weights = (p.has_float_weights ? float_weights : weights).data();
  p.first = first.data(), p.second = second.data(), p.out = out.data();
  run_on_threads(p, kernels);
  return std::equal(out.begin(), out.end(), expected.begin(), [&](uint32_t got, uint32_t wanted) {
    if (to_bits || !p.blocks.size) return got == wanted;
    return std::abs(bits_as<float>(got) - bits_as<float>(wanted)) <= slack;
  });
}

bool check_binarize(const Kernels& kernels) {
  const int64_t large = between(0, 19), inner = between(0, 1) ? 1 : between(2, large ? 70 : 3000);
  const int64_t outer = between(1, large == 1 ? 900 : 5);
  const int64_t length = between(0, 1) ? 32 * between(1, 3) : between(1, large == 2 ? 20000 : 99);
  const int bytes = between(0, 1) ? 4 : 2;
  const uint32_t infinity = bytes == 2 && between(0, 1) ? 0x7C000000 : 0x7F800000;
  const uint32_t one = bytes == 2 ? 1 << 16 : 1, words = ceil_div(length, 32);
  const uint32_t patterns[] = {0, 1u << 31, one, infinity, (1u << 31) + one, infinity + one, ~0u};
  std::vector<std::byte> x(outer * length * inner * bytes);
  std::vector<uint32_t> expected(outer * words * inner), out(expected.size(), 0xDEADBEEF);
  for (int64_t i = 0; i < outer * length * inner; ++i) {
    const int64_t choice = between(0, 6), k = i / inner % length;
    std::memcpy(&x[i * bytes], reinterpret_cast<const char*>(&patterns[choice]) + 4 - bytes, bytes);
    expected[(i / inner / length * words + k / 32) * inner + i % inner] |= uint32_t(choice < 4)
                                                                           << k % 32;
  }
  run_on_threads(Binarize{x.data(), outer, length, inner, bytes, infinity, out.data()}, kernels);
  return out == expected;
}

// An exception from the pool or from a task must reach the caller, after the last use of the work.
bool check_failure(bool in_pool) {
  std::vector<std::thread> pool;
  std::atomic<int> running{0};
  const Threads threads = {3, [&](std::function<void()> task) {
                             if (in_pool && !pool.empty()) {
                               while (running == 0) std::this_thread::yield();
                               throw std::runtime_error("no more threads");
                             }
                             pool.emplace_back(task);
                           }};
  bool passed = false;
  try {
    share(threads, 3, 30, [&](const NextTask& next) {
      ++running;
      int64_t task;
      do {
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
        task = next();
      } while (task >= 0 && (in_pool || task != 15));
      --running;
      if (task >= 0) throw std::runtime_error("a task failed");
    });
  } catch (const std::runtime_error&) {
    passed = running == 0;
  }
  for (std::thread& thread : pool) thread.join();
  return passed;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return std::puts("usage: ragged ISA PROBLEMS"), 2;
  const bool wants_best = std::string(argv[1]) == "best";
  const Kernels* kernels = best_kernels(wants_best ? "" : argv[1]);
#ifdef BNNJAX_EMULATE
  for (const Kernels* emulated : {&kAvx2Vnni, &kAvx512Bw, &kAvx512Vnni, &kAvx512}) {
    if (std::string(argv[1]) == emulated->name) kernels = emulated;
  }
#endif
  if (!kernels || (!wants_best && std::string(argv[1]) != kernels->name)) {
    return std::printf("%s does not run here\n", argv[1]), 2;
  }
  if (!check_failure(true) || !check_failure(false)) return std::puts("an exception is lost"), 1;
  int failed = 0;
  const int problems = std::atoi(argv[2]);
  for (int seed = 0; seed < problems; ++seed) {
    rng.seed(seed);
    if (seed % 8 ? check_product(*kernels) : check_binarize(*kernels)) continue;
    if (++failed <= 10) std::printf("seed %d differs\n", seed);
  }
  std::printf("%s: %d passed, %d failed\n", kernels->name, problems - failed, failed);
  return failed > 0;
}
