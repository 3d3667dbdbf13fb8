// Popcounts take whole words, so the unused bits of a plane's last word must be 0.
#pragma once

#include <vector>

#include "problem.h"

namespace bnnjax {

// A product whose operands have no unused bit set. Only the last words are read to find that out,
// and only an operand that has one is copied.
class ClearedProduct {
 public:
  explicit ClearedProduct(const Product&);
  ClearedProduct(const ClearedProduct&) = delete;

  Product product;

 private:
  std::vector<uint32_t> activations_, weights_;
};

}  // namespace bnnjax
