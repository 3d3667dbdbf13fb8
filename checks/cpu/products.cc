// Products with each output stage, and stacks of them.
#include "any_product.h"
#include "checks.h"
#include "driver/stack.h"

namespace bnnjax {
namespace {

using Words = std::vector<uint32_t>;

bool check_stage(AnyProduct& any, const Kernels& kernels) {
  Product& p = any.p;
  const int64_t outputs = any.outputs;
  const bool to_bits = p.stage == Stage::kThreshold;
  const int64_t width = to_bits ? ceil_div(outputs, 32) : outputs;
  Words first(outputs), second(outputs), expected(p.rows() * width);
  for (int64_t column = 0; column < outputs; ++column) {
    const double threshold = any.sums[between(0, p.rows() - 1) * outputs + column];
    const float scale = between(0, 1) ? 0.5 : -2, bias = between(1, 9);  // so the product is exact
    first[column] = to_bits ? any.bits_of(threshold) : bits_as<uint32_t>(scale);
    second[column] = to_bits ? between(0, 1) : bits_as<uint32_t>(bias);
    for (int64_t row = 0; row < p.rows(); ++row) {
      const double sum = any.sums[row * outputs + column];
      if (to_bits) {
        expected[row * width + column / 32] |= ((sum >= threshold) ^ second[column]) << column % 32;
      } else {
        expected[row * width + column] = p.stage == Stage::kSums
                                             ? any.bits_of(sum)
                                             : bits_as<uint32_t>(float(sum) * scale + bias);
      }
    }
  }

  Words out(expected.size(), kUnwritten);
  p.first = first.data(), p.second = second.data(), p.out = out.data();
  run_on_threads(p, kernels);
  return std::equal(out.begin(), out.end(), expected.begin(), [&](uint32_t got, uint32_t wanted) {
    if (to_bits || !p.blocks.size) return got == wanted;
    return std::abs(bits_as<float>(got) - bits_as<float>(wanted)) <= any.slack;
  });
}

float after(Step step, float x, float a, float b, float residual) {
  switch (step) {
    case Step::kAdd: return x + a;
    case Step::kMultiply: return x * a;
    case Step::kMultiplyAdd: return x * a + b;
    case Step::kMax: return std::max(x, a);
    case Step::kMin: return std::min(x, a);
    case Step::kPrelu: return x >= 0 ? x : x * a;
    case Step::kAddResidual: return x + residual;
    default: return x * a + residual;
  }
}

// Factors are powers of two, so it does not matter whether a multiply-add is fused.
bool check_epilogue(AnyProduct& any, const Kernels& kernels) {
  Epilogue& e = any.p.epilogue;
  const int64_t outputs = any.outputs, words = ceil_div(outputs, 32), count = any.sums.size();
  std::vector<float> x(any.sums.begin(), any.sums.end()), residual(count), vectors;
  for (float& value : residual) value = between(-9, 9);
  const auto new_vector = [&](auto choose) {
    for (int64_t column = 0; column < outputs; ++column) vectors.push_back(choose(column));
    return std::vector<float>(vectors.end() - outputs, vectors.end());
  };
  const auto factor = [](int64_t) { return std::ldexp(between(0, 1) - 0.5, between(0, 2)); };
  for (int left = between(0, 4); left--;) {
    const Step step = e.steps[e.step_count++] = Step(between(0, 7));
    const auto a = step == Step::kAddResidual ? residual : new_vector(factor);
    const auto b = step == Step::kMultiplyAdd ? new_vector(factor) : a;
    for (int64_t i = 0; i < count; ++i) {
      x[i] = after(step, x[i], a[i % outputs], b[i % outputs], residual[i]);
    }
  }
  std::vector<Words> expected, planes;
  for (int left = between(0, 2); left--;) {
    const int bits = e.code_bits[e.code_count++] = between(1, kMostEpilogueBits);
    std::vector<int> codes(count);
    for (int level = 1; level < 1 << bits; ++level) {
      const auto limit =
          new_vector([&](int64_t c) { return x[between(0, any.p.rows() - 1) * outputs + c]; });
      const auto flip = new_vector([](int64_t) { return between(0, 1); });
      for (int64_t i = 0; i < count; ++i)
        codes[i] += (x[i] >= limit[i % outputs]) != flip[i % outputs];
    }
    for (int bit = 0; bit < bits; ++bit) {
      Words& plane = expected.emplace_back(any.p.rows() * words);
      for (int64_t i = 0; i < count; ++i) {
        plane[i / outputs * words + i % outputs / 32] |= (codes[i] >> bit & 1u) << i % outputs % 32;
      }
    }
  }
  planes.assign(expected.size(), Words(any.p.rows() * words, kUnwritten));
  for (size_t i = 0; i < planes.size(); ++i) e.planes[i] = planes[i].data();
  std::vector<float> out(planes.empty() || between(0, 1) ? count : 0, NAN);
  vectors.shrink_to_fit();
  e.residual = residual.data();
  any.p.first = reinterpret_cast<const uint32_t*>(vectors.data());
  any.p.out = out.empty() ? nullptr : reinterpret_cast<uint32_t*>(out.data());
  run_on_threads(any.p, kernels);
  return planes == expected && (out.empty() || out == x);
}

}  // namespace

bool check_product(const Kernels& kernels) {
  AnyProduct any(any_shape());
  if (any.slack) any.p.stage = Stage::kSums;
  return (any.p.stage == Stage::kEpilogue ? check_epilogue : check_stage)(any, kernels);
}

// Every item has weights of its own, and must give what it gives alone.
bool check_stack(const Kernels& kernels) {
  AnyProduct any(any_shape());
  any.p.stage = Stage::kSums;
  const Words& first = any.p.has_float_weights ? any.float_weights : any.weights;
  const int64_t items = between(1, 9), size = first.size(), count = any.sums.size();
  Words weights(items * size), expected(items * count), out(expected.size(), kUnwritten);
  for (int64_t item = 0; item < items; ++item) {
    std::rotate_copy(first.begin(), first.begin() + item % size, first.end(),
                     &weights[item * size]);
    any.p.weights = &weights[item * size], any.p.out = &expected[item * count];
    run_on_threads(any.p, kernels);
  }
  Stack stack({items});
  stack.first = any.p;
  stack.bind(stack.first.weights, weights.data(), &items, 4 * size);
  stack.bind(stack.first.out, out.data(), &items, 4 * count);
  run_on_threads(stack, kernels);
  return out == expected;
}

}  // namespace bnnjax
