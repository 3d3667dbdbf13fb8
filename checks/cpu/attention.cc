// Attention over a paged cache: a prompt in pieces, and then one more token.
#include <cmath>
#include <numeric>

#include "checks.h"
#include "driver/serving.h"
#include "random.h"

namespace bnnjax {

bool check_attention(const Kernels& kernels) {
  Attention p = {};
  p.kv_heads = between(1, 2), p.heads = p.kv_heads * between(1, 3), p.size = 2 * between(1, 36);
  p.bytes = 2 * between(1, 2), p.epsilon = 0.25, p.tokens = between(2, 33);
  const int64_t length = between(2, between(0, 5) ? 50 : 560), half = p.size / 2;
  p.pieces = ceil_div(length - 1, p.tokens), p.pages_per_piece = ceil_div(length, kPageSlots);
  const int64_t padded = p.pieces * p.tokens + 1,
                slots = p.pages_per_piece * kPageSlots * p.kv_heads;
  const auto queries = any_floats(padded * p.heads * p.size), gains = any_floats(2 * p.size);
  const auto keys = any_floats(padded * p.kv_heads * p.size), values = any_floats(keys.size());
  const auto cos = any_floats(padded * half), sin = any_floats(padded * half);
  if (between(0, 1)) p.query_gains = gains.data(), p.key_gains = gains.data() + p.size;
  // A slot that is not in use holds NaN.
  std::vector<std::byte> cached_keys(slots * p.size * p.bytes, std::byte{0xFF});
  std::vector<std::byte> cached_values(slots * p.width() * p.bytes, std::byte{0xFF});
  std::vector<int32_t> order(p.pages_per_piece), pages, first, count;
  std::iota(order.rbegin(), order.rend(), 0);
  for (int64_t i = 0; i < p.pieces; ++i) {
    first.push_back(i * p.tokens), count.push_back(std::min(p.tokens, length - 1 - i * p.tokens));
    pages.insert(pages.end(), order.begin(), order.end());
  }
  std::vector<float> out(queries.size(), NAN);
  p.cached_keys = cached_keys.data(), p.cached_values = cached_values.data();
  p.first = first.data(), p.count = count.data(), p.pages = pages.data();
  const auto run_from = [&](int64_t token) {
    const int64_t joined = token * p.heads * p.size, shared = token * p.kv_heads * p.size;
    p.queries = &queries[joined], p.keys = &keys[shared], p.values = &values[shared];
    p.cos = &cos[token * half], p.sin = &sin[token * half], p.out = &out[joined];
    run_on_threads(p, kernels);
  };
  run_from(0);
  const std::vector<float> in_pieces = out;
  p.pieces = p.tokens = count[0] = 1;
  for (const int64_t token : {between(0, length - 2), length - 1})
    first[0] = token, run_from(token);
  if (!std::equal(out.begin(), out.begin() + (length - 1) * p.heads * p.size, in_pieces.begin()))
    return false;

  const auto turned = [&](const float* x, const float* gains, int64_t token) {
    std::vector<double> y(x, x + p.size);
    const double mean = std::inner_product(y.begin(), y.end(), y.begin(), 0.0) / p.size;
    for (int64_t i = 0; gains && i < p.size; ++i) y[i] *= gains[i] / std::sqrt(mean + p.epsilon);
    for (int64_t i = 0; i < half; ++i) {
      const double a = y[i], b = y[half + i], c = cos[token * half + i], s = sin[token * half + i];
      y[i] = a * c - b * s, y[half + i] = b * c + a * s;
    }
    return y;
  };
  for (const int64_t token : {between(0, length - 2), length - 2, length - 1}) {
    for (int64_t head = 0; head < p.heads; ++head) {
      const int64_t own = (token * p.heads + head) * p.size;
      const std::vector<double> query = turned(&queries[own], p.query_gains, token);
      std::vector<double> sums(p.size);
      double total = 0;
      for (int64_t slot = 0; slot <= token; ++slot) {
        const int64_t shared = (slot * p.kv_heads + head * p.kv_heads / p.heads) * p.size;
        const std::vector<double> key = turned(&keys[shared], p.key_gains, slot);
        const double weight = std::exp(
            std::inner_product(key.begin(), key.end(), query.begin(), 0.0) / std::sqrt(p.size));
        for (int64_t i = 0; i < p.size; ++i) sums[i] += weight * values[shared + i];
        total += weight;
      }
      for (int64_t i = 0; i < p.size; ++i) {
        if (!(std::abs(out[own + i] - sums[i] / total) < (p.bytes == 2 ? 1e-2 : 2e-5)))
          return false;
      }
    }
  }
  return true;
}

bool check_softmax_attention(const Kernels& kernels) {
  SoftmaxAttention p = {};
  p.batch = between(1, 2), p.kv_heads = between(1, 2), p.heads = p.kv_heads * between(1, 2);
  p.tokens = between(1, between(0, 9) ? 30 : 200), p.slots = between(1, 70);
  p.size = between(1, 40), p.value_size = between(1, 40), p.scale = 0.25, p.hidden = -1e9;
  const auto queries = any_floats(p.batch * p.tokens * p.heads * p.size);
  const auto keys = any_floats(p.batch * p.slots * p.kv_heads * p.size);
  const auto values = any_floats(p.batch * p.slots * p.kv_heads * p.value_size);
  auto bias = any_floats(between(0, 1) * p.heads * p.tokens * p.slots);
  for (float& value : bias) value = between(0, 3) ? value : p.hidden;
  std::vector<float> out(p.batch * p.tokens * p.heads * p.value_size, NAN);
  p.queries = queries.data(), p.keys = keys.data(), p.values = values.data(), p.out = out.data();
  p.bias = bias.empty() ? nullptr : bias.data(), p.bias_strides = {0, p.tokens * p.slots, p.slots};
  run_on_threads(p, kernels);

  for (int64_t row = 0; row < p.batch * p.tokens * p.heads; ++row) {
    const int64_t head = row % p.heads, token = row / p.heads % p.tokens;
    const int64_t first =
        row / p.heads / p.tokens * p.slots * p.kv_heads + head * p.kv_heads / p.heads;
    std::vector<double> weights(p.slots);
    for (int64_t s = 0; s < p.slots; ++s) {
      const float* const key = &keys[(first + s * p.kv_heads) * p.size];
      const double added = p.bias ? bias[(head * p.tokens + token) * p.slots + s] : 0;
      const double score =
          p.scale * std::inner_product(key, key + p.size, &queries[row * p.size], 0.0);
      weights[s] = added == p.hidden ? added : added + score;
    }
    const double highest = *std::max_element(weights.begin(), weights.end());
    for (double& weight : weights) weight = std::exp(weight - highest);
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (int64_t i = 0; i < p.value_size; ++i) {
      double sum = 0;
      for (int64_t s = 0; s < p.slots; ++s)
        sum += weights[s] * values[(first + s * p.kv_heads) * p.value_size + i];
      if (!(std::abs(out[row * p.value_size + i] - sum / total) <= 1e-5)) return false;
    }
  }
  return true;
}

}  // namespace bnnjax
