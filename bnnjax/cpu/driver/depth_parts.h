// Adds up the float sums of tasks that share a block of results and split its depth.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "plan.h"

namespace bnnjax {

class DepthParts {
 public:
  explicit DepthParts(const Plan& plan)
      : parts_(plan.depth_parts),
        count_(plan.rows * plan.strip),
        arrived_(parts_ > 1 ? plan.column_blocks : 0),
        sums_(new float[arrived_.size() * parts_ * count_]) {}

  // Hands in one part's sums. The last to arrive gets the whole sums in their place, added in an
  // order that does not depend on the threads, and true.
  bool complete(int64_t column_block, int64_t part, uint32_t* bits) {
    float* __restrict const own = reinterpret_cast<float*>(bits);
    float* __restrict const all = sums_.get() + column_block * parts_ * count_;
    std::copy_n(own, count_, all + part * count_);
    if (++arrived_[column_block] < parts_) return false;
    arrived_[column_block] = 0;  // for the next item of a stack
    std::copy_n(all, count_, own);
    for (int64_t other = 1; other < parts_; ++other) {
      for (int64_t i = 0; i < count_; ++i) own[i] += all[other * count_ + i];
    }
    return true;
  }

 private:
  const int64_t parts_, count_;
  std::vector<std::atomic<int64_t>> arrived_;
  const std::unique_ptr<float[]> sums_;  // [column block][part][row][column]
};

}  // namespace bnnjax
