// The best k of each row of a matmul. Search in kernels.h defines ranks and keys.
//
// A row collects up to 2 k candidates, and is then cut back to its best k, the worst of which is
// its new limit. For scores in random order that lets some 1.5 k ln(N / k) of N through, so a lock
// for each row is cheap, and every thread gains from the limits that the others find. No two keys
// are equal, so the order in which they come does not matter.
#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "problem.h"

namespace bnnjax {

class Candidates {
 public:
  Candidates(int64_t rows, int64_t k)
      : k_(k), limits_(rows, INT64_MIN), rows_(rows), keys_(new int64_t[rows * 2 * k]) {}

  const int64_t* limits() const { return limits_.data(); }

  void add(int64_t row, int64_t column, uint32_t hits, const int32_t* ranks) {
    int64_t *const keys = &keys_[row * 2 * k_], &count = rows_[row].count;
    const std::lock_guard<std::mutex> lock(rows_[row].mutex);
    for (; hits; hits &= hits - 1) {
      const int i = __builtin_ctz(hits);
      const int64_t key = ranks[i] * (int64_t{1} << 32) + uint32_t(~(column + i));
      keys[count] = key, count += key > limits_[row];
      if (count < 2 * k_) continue;
      std::nth_element(keys, keys + k_ - 1, keys + count, std::greater<>());
      count = k_;
      __atomic_store_n(&limits_[row], keys[k_ - 1], __ATOMIC_RELAXED);
    }
  }

  void write(int64_t row, bool are_floats, uint32_t* scores, int32_t* indices) {
    int64_t *const keys = &keys_[row * 2 * k_], count = std::min(rows_[row].count, k_);
    std::nth_element(keys, keys + count, keys + rows_[row].count, std::greater<>());
    std::sort(keys, keys + count, std::greater<>());
    for (int64_t i = 0; i < count; ++i) {
      const int32_t rank = keys[i] >> 32;
      scores[i] = !are_floats || rank >= 0 ? rank : rank == INT32_MIN ? kNan : kSign | -rank;
      indices[i] = ~uint32_t(keys[i]);
    }
    std::fill(scores + count, scores + k_, are_floats ? kSign | kInfinity : kSign);
    std::fill(indices + count, indices + k_, -1);
  }

 private:
  static constexpr uint32_t kSign = 1u << 31, kInfinity = 0x7F800000, kNan = 0x7FC00000;
  struct Row {
    std::mutex mutex;
    int64_t count = 0;
  };

  const int64_t k_;
  std::vector<int64_t> limits_;
  std::vector<Row> rows_;
  const std::unique_ptr<int64_t[]> keys_;  // [row][2 k]
};

void offer(Candidates* candidates, int64_t row, int64_t column, uint32_t hits,
           const int32_t* ranks) {
  candidates->add(row, column, hits, ranks);
}

void run_top_k(const Product& product, const Kernels& kernels, const Threads& threads) {
  constexpr double kStepsPerSortedKey = 50;
  Product p = product;
  const int64_t k = p.search.k;
  Candidates candidates(p.rows(), k);
  p.search.candidates = &candidates, p.search.limits = candidates.limits();
  run(p, kernels, threads);
  const bool are_floats = p.has_float_sums() || p.search.row_scale;
  const int workers = threads.worth_using(kStepsPerSortedKey * p.rows() * k);
  share(threads, workers, p.rows(), [&](const NextTask& next) {
    for (int64_t row; (row = next()) >= 0;) {
      candidates.write(row, are_floats, p.out + row * k, p.search.indices + row * k);
    }
  });
}

}  // namespace bnnjax
