// How a product is put together from what the micro-kernels compute.
//
//   sum(a * w) = the sum over parts of lhs multiplier * rhs multiplier * kernel(a part, w part)
//              + per_count * counts[column] + constant + per_byte * sum(staged bytes of the row)
//              + padding_error * sum(weights of the taps that fall outside the image)
//
// where counts[column] is the sum of (w - offset) / step. All of it wraps around in 32 bits.
// With block scales only the first term is left, and RowTerms in kernels.h gives the kernel's.
#pragma once

#include <vector>

#include "problem.h"

namespace bnnjax {

// Some planes of an operand.
struct Part {
  int first_plane, planes;
  int32_t multiplier;
};

struct Formula {
  Arithmetic arithmetic;
  std::vector<Part> lhs, rhs;
  uint32_t per_count = 0, constant = 0, per_byte = 0;
  double padded_with;  // what the staged image is padded with
  uint32_t padding_error = 0;
  int32_t shift = 0;       // with block scales: the activation that is staged as 0
  int largest_byte = 128;  // that is staged, in magnitude
  Pixels staging = {};     // the fields that depend on the codes

  Formula(const Product&, const Kernels&);

  bool counts_bits() const {
    return arithmetic == Arithmetic::kXor || arithmetic == Arithmetic::kAnd;
  }

 private:
  void use_bit_planes(const Product&);
  void use_bytes(const Product&, int planes_per_part);
  void use_small_bytes(const Product&);
  void use_scaled_bytes(const Product&);
  int32_t stage_as_bytes(const Product&);  // returns the activation that is staged as 0
  void add_weight_sums(const Product&, int32_t times);
};

}  // namespace bnnjax
