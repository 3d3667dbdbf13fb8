// Attention without a cache. A task takes some queries of one head, whose scores stay in the cache
// of the processor.
#include <algorithm>

#include "scratch.h"
#include "serving.h"

namespace bnnjax {
namespace {

constexpr int64_t kQueriesAtOnce = 24, kTaskQueries = 192;

class Worker {
 public:
  Worker(const SoftmaxAttention& p, const ServingKernels& kernels)
      : p_(p),
        kernels_(kernels),
        slots_(round_up(p.slots, kPageSlots)),
        width_(round_up(p.value_size, kPageSlots)),
        keys_(scratch_.take<float>(slots_ * p.size)),
        values_(scratch_.take<float>(p.slots * width_)),
        scores_(scratch_.take<float>(kQueriesAtOnce * slots_)),
        sums_(scratch_.take<float>(kQueriesAtOnce * kPageSlots)) {
    if (width_ > p.value_size) std::fill_n(values_, p.slots * width_, 0);
  }

  void attend(int64_t item, int64_t head, int64_t first, int64_t end) {
    read_pages(item * p_.slots * p_.kv_heads + head / (p_.heads / p_.kv_heads));
    for (int64_t token = first; token < end; token += kQueriesAtOnce) {
      const int64_t rows = std::min(kQueriesAtOnce, end - token);
      const int64_t place = (item * p_.tokens + token) * p_.heads + head;
      for (int64_t slot = 0; slot < slots_; slot += kPageSlots) {
        multiply(p_.queries + place * p_.size, p_.heads * p_.size, keys_ + slot * p_.size, p_.size,
                 scores_ + slot, slots_, rows);
      }
      float factors[kQueriesAtOnce];
      for (int64_t r = 0; r < rows; ++r) {
        const auto& [of_item, of_head, of_token] = p_.bias_strides;
        const int64_t offset = item * of_item + head * of_head + (token + r) * of_token;
        const float* const bias = p_.bias ? p_.bias + offset : nullptr;
        factors[r] =
            1 / kernels_.weigh_scores({scores_ + r * slots_, p_.slots, p_.scale, bias, p_.hidden});
      }
      for (int64_t c = 0; c < width_; c += kPageSlots) {
        multiply(scores_, slots_, values_ + c * p_.slots, p_.slots, sums_, kPageSlots, rows);
        const int64_t count = std::min<int64_t>(kPageSlots, p_.value_size - c);
        for (int64_t r = 0; r < rows; ++r) {
          float* const out = p_.out + (place + r * p_.heads) * p_.value_size + c;
          for (int64_t i = 0; i < count; ++i) out[i] = sums_[r * kPageSlots + i] * factors[r];
        }
      }
    }
  }

 private:
  // Takes the place of the head's first key among all heads and slots.
  void read_pages(int64_t place) {
    if (place == std::exchange(place_, place)) return;
    for (int64_t slot = 0; slot < p_.slots; slot += kPageSlots) {
      kernels_.transpose_page(p_.keys + (place + slot * p_.kv_heads) * p_.size,
                              p_.kv_heads * p_.size, p_.slots - slot, p_.size,
                              keys_ + slot * p_.size);
    }
    for (int64_t c = 0; c < width_; c += kPageSlots) {
      for (int64_t slot = 0; slot < p_.slots; ++slot) {
        std::copy_n(p_.values + (place + slot * p_.kv_heads) * p_.value_size + c,
                    std::min<int64_t>(kPageSlots, p_.value_size - c),
                    values_ + c * p_.slots + slot * kPageSlots);
      }
    }
  }

  void multiply(const float* a, int64_t a_stride, const float* page, int64_t steps, float* out,
                int64_t out_stride, int64_t rows) const {
    const auto* const b = reinterpret_cast<const std::byte*>(page);
    kernels_.multiply_floats({a, a_stride, b, kPageSlots, steps, out, out_stride, false, b}, rows);
  }

  const SoftmaxAttention& p_;
  const ServingKernels& kernels_;
  const int64_t slots_, width_;  // in whole pages
  Scratch scratch_;
  float *const keys_, *const values_, *const scores_, *const sums_;
  int64_t place_ = -1;
};

}  // namespace

void run(const SoftmaxAttention& p, const Kernels& kernels, const Threads& threads) {
  const double scores = double(p.batch) * p.heads * p.tokens * p.slots;
  const int workers = threads.worth_using(scores * (p.size + p.value_size + 32) / 16);
  const int64_t queries = even_piece(p.tokens, kTaskQueries, kQueriesAtOnce);
  const int64_t pieces = ceil_div(p.tokens, queries);
  share(threads, workers, p.batch * p.heads * pieces, [&](const NextTask& next) {
    Worker worker(p, kernels.serving);
    for (int64_t task; (task = next()) >= 0;) {
      const int64_t head = task / pieces, first = task % pieces * queries;
      worker.attend(head / p.heads, head % p.heads, first, std::min(first + queries, p.tokens));
    }
  });
}

}  // namespace bnnjax
