// The block scales of a worker's strip of columns, run by run, for one block of words.
#pragma once

#include "plan.h"
#include "scratch.h"

namespace bnnjax {

class Scales {
 public:
  Scales(const Plan&, Scratch&);

  // One tap's runs, for the columns [first, first + count). The caller fills in their code sums.
  Runs select(int64_t tap, int64_t depth_block, int64_t first, int64_t count);
  float* code_sums(int64_t tap, int64_t run) { return code_sums_ + slot(tap, run) * stride_; }
  // A panel's runs, once each tap has been selected.
  Runs of_all_taps() const { return runs(0, plan_.product.taps() * count_); }

 private:
  // A stream needs one tap's runs at a time.
  int64_t slot(int64_t tap, int64_t run) const {
    return plan_.method.stream ? run : tap * count_ + run;
  }

  Runs runs(int64_t first, int64_t count) const;

  const Plan& plan_;
  const Blocks& blocks_;
  const int64_t slots_, stride_;
  const bool needs_code_sums_;
  Run* const runs_;
  float* const code_sums_;
  std::byte* const copies_;  // [slot][scale, offset][column]
  float* const lowest_;
  float per_weight_;
  Runs shared_;        // the fields that all have in common
  int64_t count_ = 0;  // runs per tap
};

}  // namespace bnnjax
