// A worker's block of rows: the span of the padded image that they touch, in the form that the
// micro-kernel reads. Each pixel is staged once, however many windows cover it.
#pragma once

#include "plan.h"
#include "scratch.h"

namespace bnnjax {

class Rows {
 public:
  Rows(const Plan&, Scratch&);

  // Does only the work that the last call has not done already.
  void stage(int64_t group, int64_t row_block, int64_t depth_block);
  // For when the product's operands have changed.
  void forget() { group_ = -1; }

  // One part of the activations, for the rows from `row` on.
  void place(Block&, size_t part, int64_t row) const;

  int64_t first = -1, count = 0;
  int64_t steps = 0;      // per tap, in this block of words
  int64_t* step_offsets;  // within a window
  int32_t* edges;
  uint32_t* terms;  // the formula's term for each row, over the depth staged so far

 private:
  void fill_padding_pixel();
  void make_run_terms(const Pixels&, int64_t source, int64_t group, int64_t skipped);
  void add_window_sums(size_t part, int64_t pixels);
  void pair_rows(size_t part);

  const Plan& plan_;
  const int64_t part_bytes_, paired_part_bytes_;
  std::byte *const staged_, *const paired_;
  const bool sums_pixels_;
  uint32_t *const pixel_sums_, *const window_sums_;
  int64_t* const offsets_;  // of each row's window
  std::byte* padding_pixel_ = nullptr;
  int64_t group_ = -1, depth_block_ = -1;
};

}  // namespace bnnjax
