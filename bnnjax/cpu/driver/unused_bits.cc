#include "unused_bits.h"

namespace bnnjax {
namespace {

// `words` is [planes][words of `p.depth` elements][inner]. Returns it, or its cleared `copy`.
const uint32_t* cleared(const Product& p, const uint32_t* words, int64_t planes, int64_t inner,
                        std::vector<uint32_t>& copy) {
  const uint32_t unused = UINT32_MAX << p.depth % kWordBits;
  const int64_t stride = p.words() * inner, end = planes * stride;
  uint32_t seen = 0;
  for (int64_t last = stride - inner; last < end; last += stride) {
    for (int64_t i = 0; i < inner; ++i) seen |= words[last + i];
  }
  if (!(seen & unused)) return words;
  copy.assign(words, words + end);
  for (int64_t last = stride - inner; last < end; last += stride) {
    for (int64_t i = 0; i < inner; ++i) copy[last + i] &= ~unused;
  }
  return copy.data();
}

}  // namespace

ClearedProduct::ClearedProduct(const Product& p) : product(p) {
  // Float activations are staged with zeros past their end, which hides the weights' unused bits.
  if (p.depth % kWordBits == 0 || p.storage == Storage::kFloats) return;
  product.weights = cleared(p, p.weights, p.taps() * p.rhs.bits, p.channels_out(), weights_);
  if (p.storage != Storage::kPacked) return;
  const int64_t pixels = p.batch * p.axes[0].input * p.axes[1].input * p.axes[2].input;
  const auto* words = reinterpret_cast<const uint32_t*>(p.activations);
  words = cleared(p, words, pixels * p.lhs.bits * p.groups, 1, activations_);
  product.activations = reinterpret_cast<const std::byte*>(words);
}

}  // namespace bnnjax
