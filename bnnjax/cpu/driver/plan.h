// How a product is cut up: a pure function of its shape.
//
// A task is a block of rows by a block of columns, in one group. It goes through the depth a block
// of words at a time, and through its columns a strip at a time. A few rows under block
// scales also split their depth among tasks.
#pragma once

#include "formula.h"
#include "image.h"

namespace bnnjax {

struct Plan {
  const Product& product;
  const Kernels& kernels;
  Formula formula;
  Image image;
  Form form;
  Method method;
  // If one run has too many rows of words to stream at once: the unscaled kernel, which sums all
  // but the last `piece` words of it, a piece at a time.
  decltype(Method::stream) begin_run = nullptr;
  int64_t piece = 0;

  double work;  // in steps, as Threads counts them
  int workers;
  int64_t rows, columns, words;  // per block
  int64_t strip;                 // columns per panel; without panels, a block is one strip
  int64_t chunk;                 // rows whose sums are finished while still in the L1 cache
  int64_t row_blocks, column_blocks, depth_blocks;
  int64_t depth_parts = 1;  // the tasks that share one block of results
  int64_t carry_blocks;     // depth blocks between carries (see carry.h); 0 if the sums need none
  int64_t tap_steps;        // in a whole block of words
  int64_t tap_runs;         // likewise; 0 without block scales
  int64_t pixel_bytes;  // staged, per part of the activations: the steps, then the runs' RowTerms
  int64_t pixels;       // the most that a block of rows touches

  Plan(const Product&, const Kernels&, const Threads&);

  int64_t tasks() const { return product.groups * row_blocks * column_blocks * depth_parts; }
  // The steps that this many elements of one tap take.
  int64_t steps(int64_t elements) const;
  // The elements of one tap in a block of words.
  int64_t elements(int64_t depth_block) const {
    return std::min(words * kWordBits, product.depth - depth_block * words * kWordBits);
  }
  // Of two rows, after Method::pair_rows.
  int64_t paired_bytes() const { return product.taps() * tap_steps * method.step_bytes; }
  // Whether padding needs a scale and a shift in its RowTerms.
  bool scales_padding() const { return image.is_padded() && product.pad_value != 0; }

 private:
  Form choose_form() const;
  int64_t most_words() const;  // per block, if runs did not have to stay whole
  int64_t additions() const;   // to the float32 sums, in one block of words
  void cut_depth();
  void cut_into_wide_strips();
  void cut_into_panels();
};

}  // namespace bnnjax
