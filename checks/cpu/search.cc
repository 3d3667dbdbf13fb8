// The best k of each row, against a stable sort.
#include "any_product.h"
#include "checks.h"

namespace bnnjax {

bool check_search(const Kernels& kernels) {
  Product shape;
  do {
    shape = any_shape();
  } while (shape.batch * shape.groups * shape.taps() > 1);
  AnyProduct any(shape);
  if (any.slack) return check_search(kernels);
  Product& p = any.p;
  Search& s = p.search;
  const int64_t rows = p.rows(), columns = p.columns;
  const int64_t k = s.k = between(1, between(0, 1) ? columns : std::min<int64_t>(columns, 9));
  const bool is_scaled = between(0, 1), are_floats = is_scaled || p.has_float_sums();
  s.terms = is_scaled && !p.has_float_sums() ? between(0, 2) : 0;

  std::vector<float> row_scale(rows), column_scale(columns);
  std::vector<uint32_t> row_terms(rows * s.terms), column_terms(s.terms * columns);
  for (auto* scales : {&row_scale, &column_scale}) {
    for (float& scale : *scales) scale = is_scaled ? between(1, 3) : 1;
  }
  for (auto* terms : {&row_terms, &column_terms}) {
    for (uint32_t& term : *terms) term = between(-9, 9);
  }
  std::vector<uint8_t> mask(columns, 1);
  if (const int64_t kind = between(0, 2)) {  // scattered, or with a stretch that is all masked
    const int64_t first = between(0, columns), rarity = between(1, 20);
    for (int64_t c = 0; c < columns; ++c) mask[c] = kind == 1 ? !between(0, rarity) : c >= first;
    s.mask = mask.data();
  }
  std::vector<uint32_t> scores(rows * k, kUnwritten);
  std::vector<int32_t> indices(rows * k, kUnwritten);
  p.stage = Stage::kTopK, p.out = scores.data(), s.indices = indices.data();
  p.first = reinterpret_cast<const uint32_t*>(column_scale.data()), p.second = column_terms.data();
  s.row_scale = is_scaled ? row_scale.data() : nullptr, s.row_terms = row_terms.data();
  std::vector<float> bias(is_scaled * between(0, 1) * columns);
  for (float& value : bias) value = 4096 * between(-9, 9);
  s.bias = bias.empty() ? nullptr : reinterpret_cast<const uint32_t*>(bias.data());
  run_on_threads(p, kernels);

  for (int64_t row = 0; row < rows; ++row) {
    double* const own = &any.sums[row * columns];
    std::vector<int32_t> order;
    for (int64_t c = 0; c < columns; ++c) {
      for (int i = 0; i < s.terms; ++i) {
        own[c] -= int32_t(row_terms[row * s.terms + i] * column_terms[i * columns + c]);
      }
      if (are_floats) own[c] = float(own[c]) * (row_scale[row] * column_scale[c]);
      if (s.bias) own[c] = float(own[c] + bias[c]);
      if (mask[c]) order.push_back(c);
    }
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return own[a] > own[b]; });
    order.resize(k, -1);
    for (int64_t i = 0, at = row * k; i < k; ++i, ++at) {
      const double found = are_floats ? double(bits_as<float>(scores[at])) : int32_t(scores[at]);
      const double worst = are_floats ? -HUGE_VAL : INT32_MIN;
      if (indices[at] != order[i] || found != (order[i] < 0 ? worst : own[order[i]])) return false;
    }
  }
  return true;
}

}  // namespace bnnjax
