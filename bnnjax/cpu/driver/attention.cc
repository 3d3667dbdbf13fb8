// Attention over a paged cache, which is read in spans of a fixed length.
//
// Pieces of several tokens are first written to the cache, and then a task takes one head of one
// piece through all its spans. Single tokens have too few heads to share, so a task takes one span.
// Either way the spans are merged in order, and so give the same bits.
#include <algorithm>
#include <cmath>

#include "scratch.h"
#include "serving.h"

namespace bnnjax {
namespace {

// One head of keys and values of one piece.
class HeadOfPiece {
 public:
  HeadOfPiece(const Attention& p, const ServingKernels& kernels, int64_t index)
      : p_(p),
        kernels_(kernels),
        piece_(index / p.kv_heads),
        head_(index % p.kv_heads),
        group_(p.heads / p.kv_heads),
        first_(p.first[piece_]),
        count_(p.count[piece_]) {}

  int64_t spans() const { return count_ ? ceil_div(first_ + count_, kSpanSlots) : 0; }

  void write_to_cache(float* workspace) const {
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t token = piece_ * p_.tokens + i, own = (token * p_.kv_heads + head_) * p_.size;
      const int64_t page = (first_ + i) / kPageSlots, slot = (first_ + i) % kPageSlots;
      kernels_.rotate_head(head(p_.keys + own, p_.key_gains, token, 1), workspace);
      kernels_.store_in_cache(workspace, p_.size, keys(page) + slot * p_.bytes, kPageSlots,
                              p_.bytes);
      std::byte* const value = values(page) + slot * p_.width() * p_.bytes;
      kernels_.store_in_cache(p_.values + own, p_.size, value, 1, p_.bytes);
    }
  }

  void rotate_queries(float* queries) const {
    const float factor = 1 / std::sqrt(float(p_.size));
    for (int64_t row = 0; row < count_ * group_; ++row) {
      const int64_t token = piece_ * p_.tokens + row / group_;
      kernels_.rotate_head(head(p_.queries + place(row), p_.query_gains, token, factor),
                           queries + row * p_.width());
    }
  }

  void attend(int64_t span, const float* queries, float* scores, float* out) const {
    Span s = {};
    s.queries = queries, s.scores = scores, s.out = out, s.bytes = p_.bytes;
    s.tokens = count_, s.group = group_, s.size = p_.size, s.width = p_.width();
    s.seen = first_ + 1 - span * kSpanSlots;
    const int64_t pages = ceil_div(first_ + count_, kPageSlots) - span * kSpanPages;
    for (int i = 0; i < std::min<int64_t>(pages, kSpanPages); ++i) {
      s.keys[i] = keys(span * kSpanPages + i), s.values[i] = values(span * kSpanPages + i);
    }
    kernels_.attend_span(s);
  }

  void merge(float* total, const float* span) const {
    const int64_t stride = p_.width() + kAfterSums;
    for (int64_t row = 0; row < count_ * group_; ++row) {
      kernels_.merge_spans(total + row * stride, span + row * stride, p_.width());
    }
  }

  // The tokens that only pad the piece get zeros.
  void write_result(const float* total) const {
    for (int64_t row = 0; row < p_.tokens * group_; ++row) {
      float* const out = p_.out + place(row);
      if (row >= count_ * group_) {
        std::fill_n(out, p_.size, 0);
        continue;
      }
      const float* const sums = total + row * (p_.width() + kAfterSums);
      const float factor = 1 / sums[p_.width() + 1];
      for (int64_t i = 0; i < p_.size; ++i) out[i] = sums[i] * factor;
    }
  }

 private:
  Head head(const float* x, const float* gains, int64_t token, float factor) const {
    const int64_t angles = token * p_.size / 2;
    return {x, p_.size, gains, p_.epsilon, p_.cos + angles, p_.sin + angles, factor};
  }

  // Of a query, and of its result.
  int64_t place(int64_t row) const {
    const int64_t token = piece_ * p_.tokens + row / group_;
    return (token * p_.heads + head_ * group_ + row % group_) * p_.size;
  }

  int64_t page_start(int64_t page) const {
    return (p_.pages[piece_ * p_.pages_per_piece + page] * p_.kv_heads + head_) * kPageSlots;
  }
  std::byte* keys(int64_t page) const {
    return p_.cached_keys + page_start(page) * p_.size * p_.bytes;
  }
  std::byte* values(int64_t page) const {
    return p_.cached_values + page_start(page) * p_.width() * p_.bytes;
  }

  const Attention& p_;
  const ServingKernels& kernels_;
  const int64_t piece_, head_, group_, first_, count_;
};

struct Workspace {
  explicit Workspace(const Attention& p)
      : rows(p.tokens * p.heads / p.kv_heads),
        queries(scratch.take<float>(rows * p.width())),
        scores(scratch.take<float>(rows * kSpanSlots)),
        total(scratch.take<float>(rows * (p.width() + kAfterSums))),
        span(scratch.take<float>(rows * (p.width() + kAfterSums))) {}

  Scratch scratch;
  const int64_t rows;
  float *const queries, *const scores, *const total, *const span;
};

void attend_pieces(const Attention& p, const ServingKernels& kernels, const Threads& threads,
                   int workers) {
  share(threads, workers, p.pieces * p.kv_heads, [&](const NextTask& next) {
    const Workspace own(p);
    for (int64_t i; (i = next()) >= 0;) HeadOfPiece(p, kernels, i).write_to_cache(own.queries);
  });
  share(threads, workers, p.pieces * p.kv_heads, [&](const NextTask& next) {
    const Workspace own(p);
    for (int64_t task; (task = next()) >= 0;) {
      // A thread stays with one head, whose pages the pieces of a long prompt share.
      const HeadOfPiece head(p, kernels, task % p.pieces * p.kv_heads + task / p.pieces);
      head.rotate_queries(own.queries);
      for (int64_t span = 0; span < head.spans(); ++span) {
        head.attend(span, own.queries, own.scores, span ? own.span : own.total);
        if (span) head.merge(own.total, own.span);
      }
      head.write_result(own.total);
    }
  });
}

void attend_tokens(const Attention& p, const ServingKernels& kernels, const Threads& threads,
                   int workers) {
  const int64_t heads = p.pieces * p.kv_heads;
  const int64_t stride = p.heads / p.kv_heads * (p.width() + kAfterSums);
  std::vector<int64_t> starts(heads + 1);  // of each head's tasks
  for (int64_t i = 0; i < heads; ++i)
    starts[i + 1] = starts[i] + HeadOfPiece(p, kernels, i).spans();
  const std::unique_ptr<float[]> spans(new float[starts[heads] * stride]);
  share(threads, workers, starts[heads], [&](const NextTask& next) {
    const Workspace own(p);
    for (int64_t task; (task = next()) >= 0;) {
      const int64_t i = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
      const HeadOfPiece head(p, kernels, i);
      if (task + 1 == starts[i + 1]) head.write_to_cache(own.queries);
      head.rotate_queries(own.queries);
      head.attend(task - starts[i], own.queries, own.scores, &spans[task * stride]);
    }
  });
  for (int64_t i = 0; i < heads; ++i) {
    const HeadOfPiece head(p, kernels, i);
    float* const total = spans.get() + starts[i] * stride;
    for (int64_t span = 1; span < head.spans(); ++span) head.merge(total, total + span * stride);
    head.write_result(total);
  }
}

}  // namespace

void run(const Attention& p, const Kernels& kernels, const Threads& threads) {
  double pairs = 0;
  for (int64_t i = 0; i < p.pieces; ++i)
    pairs += p.count[i] * (double(p.first[i]) + 4 * kPageSlots);
  const int workers = threads.worth_using(pairs * p.heads * p.size / 4);
  (p.tokens == 1 ? attend_tokens : attend_pieces)(p, kernels.serving, threads, workers);
}

}  // namespace bnnjax
