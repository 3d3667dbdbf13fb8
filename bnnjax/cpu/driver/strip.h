// A worker's strip of columns: their weights, and what the output stage needs to know of them.
#pragma once

#include "output.h"
#include "plan.h"
#include "scales.h"
#include "scratch.h"

namespace bnnjax {

class Strip {
 public:
  Strip(const Plan&, Scratch&);

  // The columns [first, first + count) of the output.
  void select(int64_t first, int64_t count);

  // One tap's weights in the stored layout, valid until the next call.
  Weights weights(int64_t tap, const Part&, int64_t depth_block);
  // All taps' weights, unpacked.
  Panel panel(const Part&, int64_t depth_block, int64_t steps_per_tap, const int64_t* step_offsets);
  // Completes a Finish that has its sums and its rows' terms, from this row of the result on.
  void place(Finish&, int64_t row);
  const Output& output() const { return output_; }
  // For when the product's operands have changed.
  void forget() { first_ = -1; }
  // The other forms work in the memory of the panel that they do not have.
  std::byte* workspace() const { return panel_; }

 private:
  Weights stored(int64_t tap, const Part&, int64_t first_word, int64_t words, int64_t unit);
  Runs runs_of(int64_t tap, int64_t depth_block);
  void sum_codes(int64_t tap, int64_t first, int64_t end, float* sums);
  void copy_floats(const Panel&, int64_t depth_block);
  void count_taps();
  void make_terms();

  const Plan& plan_;
  const bool counts_matter_;
  const int64_t terms_stride_;  // rounded up, because `count_taps` writes whole strips
  std::byte* const panel_;
  uint32_t *const ragged_, *const zeros_, *const tap_counts_, *const terms_;
  Output output_;
  Scales scales_;
  int64_t first_ = -1, count_ = 0;
  const Part* panel_part_ = nullptr;
  int64_t panel_depth_block_ = 0;
  bool has_terms_ = false;
};

}  // namespace bnnjax
