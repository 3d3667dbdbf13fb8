// How a product is cut up: a pure function of its shape.
//
// A task is a block of rows by a block of columns, in one group. It goes through the depth a block
// of words at a time, and through its columns a strip at a time.
#pragma once

#include "formula.h"
#include "image.h"

namespace bnnjax {

struct Plan {
  const Product& product;
  const Kernels& kernels;
  Formula formula;
  Image image;
  Method method;

  int workers;
  int64_t rows, columns, words;  // per block
  int64_t strip;                 // columns per panel; a streamed block is one strip
  int64_t chunk;                 // rows whose sums are finished while still in the L1 cache
  int64_t row_blocks, column_blocks, depth_blocks;
  int64_t carry_blocks;  // depth blocks between carries (see carry.h); 0 if the sums need none
  int64_t pixel_bytes;   // staged, per part of the activations
  int64_t pixels;        // the most that a block of rows touches

  Plan(const Product&, const Kernels&, const Threads&);

  int64_t tasks() const { return product.groups * row_blocks * column_blocks; }
  // The steps that this many elements of one tap take.
  int64_t steps(int64_t elements) const;

 private:
  void cut_depth();
  void cut_rows_and_columns();
};

}  // namespace bnnjax
