#include "formula.h"

#include <algorithm>

namespace bnnjax {
namespace {

constexpr int kPlanesPerByte = 4;  // wider codes could saturate a 16-bit pair of products

}  // namespace

Formula::Formula(const Product& p, const Kernels& kernels) : padded_with(p.pad_value) {
  staging.step = p.rhs.step();
  staging.lowest = p.rhs.lowest();
  if (p.storage == Storage::kFloats) {
    // A row's tables serve every column, so all columns must draw on the same few weights.
    const bool shares_values = !p.has_float_weights && !p.zero_points;
    arithmetic = shares_values ? Arithmetic::kFloats : Arithmetic::kFloatProducts;
    lhs = {{0, 0, 1}};
    rhs = {{0, p.rhs.bits, 1}};
    return;
  }
  if (p.lhs.is_bipolar() && p.pad_value == 0) {  // no bipolar code stands for zero
    padded_with = p.lhs.lowest();
    padding_error = -p.lhs.lowest();
  }
  const int64_t most_pairs = kernels.most_plane_pairs * ceil_div(p.rhs.bits, kPlanesPerByte);
  if (p.storage == Storage::kPacked && p.lhs.bits * p.rhs.bits <= most_pairs) {
    use_bit_planes(p);
  } else {
    use_bytes(p);
  }
}

// With a = offset + sum(weight[i] * a[i]), the offset meets the sum of the weights. A plane a[i]
// meets a plane b of unsigned or signed weights as popcount(a[i] & b). It meets a bipolar plane as
// sum(a[i] * (2 b - 1)) = popcount(b) - popcount(a[i] ^ b). Neither needs sums of activations, and
// for bipolar activations the counts of the weights cancel too, which leaves K - 2 popcount(a ^ b).
void Formula::use_bit_planes(const Product& p) {
  arithmetic = p.rhs.is_bipolar() ? Arithmetic::kXor : Arithmetic::kAnd;
  for (int i = 0; i < p.lhs.bits; ++i) {
    lhs.push_back({i, 1, p.lhs.plane_weight(i)});
    if (p.rhs.is_bipolar()) per_count += p.lhs.plane_weight(i);
  }
  for (int j = 0; j < p.rhs.bits; ++j) {
    rhs.push_back({j, 1, p.rhs.is_bipolar() ? -(1 << j) : p.rhs.plane_weight(j)});
  }
  add_weight_sums(p, p.lhs.offset());
}

// With a = step * s + shift for a signed byte s, and w = step' * u + lowest for an unsigned u,
// a * w = step * step' * s u + step * lowest * s + shift * w.
void Formula::use_bytes(const Product& p) {
  arithmetic = Arithmetic::kBytes;
  lhs = {{0, p.lhs.bits, p.lhs.step()}};
  for (int j = 0; j < p.rhs.bits; j += kPlanesPerByte) {
    rhs.push_back({j, std::min(kPlanesPerByte, p.rhs.bits - j), p.rhs.step() << j});
  }
  staging.planes = p.storage == Storage::kPacked ? p.lhs.bits : 0;
  for (int i = 0; i < p.lhs.bits; ++i)
    staging.plane_bytes[i] = p.lhs.plane_weight(i) / p.lhs.step();
  staging.byte_bias = p.lhs.bits == 8 && !p.lhs.is_signed() ? 128 : 0;
  per_byte = p.lhs.step() * p.rhs.lowest();
  add_weight_sums(p, p.lhs.offset() + p.lhs.step() * staging.byte_bias);
}

void Formula::add_weight_sums(const Product& p, int32_t times) {
  per_count += times * p.rhs.step();
  constant += uint32_t(times * p.rhs.offset()) * uint32_t(p.taps() * p.depth);
}

}  // namespace bnnjax
