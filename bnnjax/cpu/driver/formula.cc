#include "formula.h"

#include <algorithm>

namespace bnnjax {
namespace {

constexpr int kPlanesPerByte = 4;             // up to here, a byte dot product is at its fastest
constexpr int kFewestSmallBits = 3;           // narrower activations are faster as planes
constexpr int64_t kFewestSmallColumns = 256;  // to pay for the tables of kSmallBytes

int largest_staged(const Code& code) {
  return code.is_signed() || code.bits == 8 ? 1 << (code.bits - 1) : (1 << code.bits) - 1;
}

}  // namespace

Formula::Formula(const Product& p, const Kernels& kernels) : padded_with(p.pad_value) {
  staging.step = p.rhs.step();
  staging.lowest = p.rhs.lowest();
  staging.run_size = p.blocks.size;
  if (p.storage == Storage::kFloats) {
    // A row's tables serve every column, so all columns must draw on the same few weights.
    const bool shares_values = !p.has_float_weights && !p.blocks.zero_point.data;
    arithmetic = shares_values ? Arithmetic::kFloats : Arithmetic::kFloatProducts;
    lhs = {{0, 0, 1}};
    rhs = {{0, p.rhs.bits, 1}};
    return;
  }
  if (p.blocks.size) {
    use_scaled_bytes(p);
    return;
  }
  if (p.lhs.is_bipolar() && p.pad_value == 0) {  // no bipolar code stands for zero
    padded_with = p.lhs.lowest();
    padding_error = -p.lhs.lowest();
  }
  const int64_t most_pairs = kernels.most.plane_pairs * ceil_div(p.rhs.bits, kPlanesPerByte);
  if (p.rhs.bits <= kernels.most.weight_planes && p.lhs.bits >= kFewestSmallBits &&
      largest_staged(p.lhs) <= kLargestSmallByte && p.columns >= kFewestSmallColumns &&
      p.taps() == 1) {
    use_small_bytes(p);
  } else if (p.storage == Storage::kPacked && p.lhs.bits * p.rhs.bits <= most_pairs) {
    use_bit_planes(p);
  } else {
    use_bytes(p, p.rhs.bits <= kernels.dot_bits ? p.rhs.bits : kPlanesPerByte);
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
void Formula::use_bytes(const Product& p, int planes_per_part) {
  for (int j = 0; j < p.rhs.bits; j += planes_per_part) {
    rhs.push_back({j, std::min(planes_per_part, p.rhs.bits - j), p.rhs.step() << j});
  }
  per_byte = p.lhs.step() * p.rhs.lowest();
  add_weight_sums(p, stage_as_bytes(p));
}

// The same, with w = offset + sum(weight[j] * w[j]).
void Formula::use_small_bytes(const Product& p) {
  for (int j = 0; j < p.rhs.bits; ++j) rhs.push_back({j, 1, p.rhs.plane_weight(j)});
  per_byte = p.lhs.step() * p.rhs.offset();
  add_weight_sums(p, stage_as_bytes(p));
  arithmetic = Arithmetic::kSmallBytes;
}

// As use_bytes, but the kernels add the other terms themselves, run by run. Padding is staged as
// zeros, and gets its value from its RowTerms.
void Formula::use_scaled_bytes(const Product& p) {
  rhs = {{0, p.rhs.bits, p.rhs.step()}};
  padded_with = shift = stage_as_bytes(p);
}

int32_t Formula::stage_as_bytes(const Product& p) {
  arithmetic = Arithmetic::kBytes;
  lhs = {{0, p.lhs.bits, p.lhs.step()}};
  staging.planes = p.storage == Storage::kPacked ? p.lhs.bits : 0;
  for (int i = 0; i < p.lhs.bits; ++i) {
    staging.plane_bytes[i] = p.lhs.plane_weight(i) / p.lhs.step();
  }
  largest_byte = largest_staged(p.lhs);
  staging.byte_bias = p.lhs.bits == 8 && !p.lhs.is_signed() ? 128 : 0;
  return p.lhs.offset() + p.lhs.step() * staging.byte_bias;
}

void Formula::add_weight_sums(const Product& p, int32_t times) {
  per_count += times * p.rhs.step();
  constant += uint32_t(times * p.rhs.offset()) * uint32_t(p.taps() * p.depth);
}

}  // namespace bnnjax
