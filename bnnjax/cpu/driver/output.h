// What the output stage needs to know of a worker's strip of columns.
#pragma once

#include <algorithm>
#include <cstring>

#include "problem.h"
#include "scratch.h"

namespace bnnjax {

class Output {
 public:
  // No strip is wider than `stride`, which is a whole number of kStripColumns.
  Output(const Product& p, int64_t stride, Scratch& scratch)
      : p_(p),
        stride_(stride),
        prefetches_(p.out && p.stage != Stage::kThreshold && p.stage != Stage::kTopK &&
                    p.rows() * p.channels_out() > kCachedValues),
        vectors_(scratch.take<uint32_t>(p.stage_vectors() * stride)),
        allowed_(scratch.take<uint32_t>(stride / kWordBits)) {}

  // The columns [first, first + count) of the result.
  void select(int64_t first, int64_t count) {
    first_ = first, count_ = count;
    for (int i = 0; i < p_.stage_vectors(); ++i) {
      uint32_t* const to = vectors_ + i * stride_;
      std::fill(std::copy_n(p_.stage_vector(i) + first, count, to), to + stride_, 0);
      if (p_.is_flip(i))
        std::transform(to, to + count, to, [](uint32_t flip) { return -uint32_t(flip != 0); });
    }
    if (p_.stage == Stage::kTopK) read_mask();
  }

  // Whether a search's mask leaves none of these columns.
  bool is_masked() const { return is_masked_; }

  // Completes a Finish that has its sums, which start at this row of the result.
  void place(Finish& finish, int64_t row) const {
    finish.columns = count_;
    finish.stage = p_.stage;
    finish.epilogue = &p_.epilogue;
    finish.search = &p_.search, finish.allowed = allowed_;
    finish.first_row = row, finish.first_column = first_;
    finish.vectors = vectors_, finish.vector_stride = stride_;
    finish.out = p_.out;
    finish.value_stride = p_.channels_out();
    finish.first_value = row * finish.value_stride + first_;
    finish.word_stride = ceil_div(p_.channels_out(), kWordBits);
    finish.first_word = row * finish.word_stride + first_ / kWordBits;
  }

  // Asks for the floats that these rows will read and write, while their sums are being formed.
  void prefetch(int64_t row, int64_t rows) const {
    if (!prefetches_) return;
    const int64_t stride = p_.channels_out();
    for (int64_t at = row * stride + first_; rows--; at += stride) {
      for (int64_t c = 0; c < count_; c += kLineLanes) {
        __builtin_prefetch(p_.out + at + c, 1);
        if (p_.epilogue.residual) __builtin_prefetch(p_.epilogue.residual + at + c);
        asm volatile("");  // GCC drops a loop that only prefetches
      }
    }
  }

 private:
  static constexpr int64_t kCachedValues = 1 << 18;  // so few are likely in an L2 cache already

  void read_mask() {
    uint32_t any = 0;
    for (int64_t c = 0; c < count_; c += kWordBits) {
      const int64_t count = std::min<int64_t>(kWordBits, count_ - c);
      const uint32_t word = p_.search.mask ? bits_of(p_.search.mask + first_ + c, count)
                                           : UINT32_MAX >> (kWordBits - count);
      any |= allowed_[c / kWordBits] = word;
    }
    is_masked_ = !any;
  }

  // One multiplication gathers the lowest bits of eight bytes in its top byte.
  static uint32_t bits_of(const uint8_t* bools, int64_t count) {
    uint64_t eights[kWordBits / 8] = {};
    count == kWordBits ? std::memcpy(eights, bools, kWordBits) : std::memcpy(eights, bools, count);
    uint32_t word = 0;
    for (int i = 0; i < kWordBits / 8; ++i) {
      word |= (eights[i] & 0x0101010101010101) * 0x0102040810204080 >> 56 << 8 * i;
    }
    return word;
  }

  const Product& p_;
  const int64_t stride_;
  const bool prefetches_;
  uint32_t *const vectors_, *const allowed_;
  bool is_masked_ = false;
  int64_t first_ = 0, count_ = 0;
};

}  // namespace bnnjax
