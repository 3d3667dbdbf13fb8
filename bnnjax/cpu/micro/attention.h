// Attention over a span of a paged cache. A query's result does not depend on the queries beside
// it.

constexpr int kPageVectors = kPageSlots / kLanes;

// `out` has room for whole vectors.
void rotate_head(const Head& head, float* out) {
  copy_normalized(head.x, head.size, head.gains, head.epsilon, out);
  const int64_t half = head.size / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t count = half - i;
    const Floats a = load_floats(out + i, count), b = load_floats(out + half + i, count);
    const Floats cos = load_floats(head.cos + i, count), sin = load_floats(head.sin + i, count);
    store_first(out + i, Words(multiply_add(a, cos, -b * sin) * head.factor), count);
    store_first(out + half + i, Words(multiply_add(b, cos, a * sin) * head.factor), count);
  }
}

void store_in_cache(const float* x, int64_t count, std::byte* to, int64_t stride, int bytes) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats values = load_floats(x + i, count - i);
    const Words halves = float16_bits(values);
    for (int lane = 0; lane < least(kLanes, count - i); ++lane, to += stride * bytes) {
      bytes == 2 ? store(to, uint16_t(halves[lane])) : store(to, values[lane]);
    }
  }
}

// out[row][c] (+)= the sum over k of a[row][k] * b[k][c], for kPageSlots columns c. Strides count
// elements.
struct PageProduct {
  const float* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t b_stride, steps;
  float* out;
  int64_t out_stride;
  bool accumulates;
  const std::byte* next;  // as much of this is prefetched as is read of b
};

template <int kBytes, int kRows = (kPageVectors < 4 ? 6 : 3)>
void multiply_page(PageProduct p, int64_t rows) {
  for (; rows >= kRows; rows -= kRows) {
    Floats sums[kRows][kPageVectors];
    const auto each_sum = [&](auto visit) BNNJAX_INLINE_LAMBDA {
      BNNJAX_UNROLL
      for (int v = 0; v < kPageVectors; ++v) {
        BNNJAX_UNROLL
        for (int r = 0; r < kRows; ++r) visit(sums[r][v], r, v * kLanes);
      }
    };
    each_sum([&](Floats& sum, int r, int c) BNNJAX_INLINE_LAMBDA {
      sum = p.accumulates ? load<Floats>(p.out + r * p.out_stride + c) : Floats{};
    });
    for (int64_t k = 0; k < p.steps; ++k) {
      prefetch<kPageSlots * kBytes, true>(p.next, k * kPageSlots * kBytes);
      const std::byte* const b = p.b + k * p.b_stride * kBytes;
      each_sum([&](Floats& sum, int r, int c) BNNJAX_INLINE_LAMBDA {
        sum = multiply_add(splat(p.a[r * p.a_stride + k]), load_reals<kBytes>(b + c * kBytes), sum);
      });
    }
    each_sum([&](Floats& sum, int r, int c)
                 BNNJAX_INLINE_LAMBDA { store(p.out + r * p.out_stride + c, sum); });
    p.a += kRows * p.a_stride, p.out += kRows * p.out_stride;
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_page<kBytes, kRows - 1>(p, rows);
  }
}

// Turns the first `seen` of `length` scores into weights, and the rest into zeros. Those may be
// anything, since a slot that is not in use has never been written.
BNNJAX_INLINE void weigh(float* scores, int64_t seen, int64_t length, float* highest_and_total) {
  const Floats unseen = splat(-__builtin_inff());
  Ints slots = {};
  for (int lane = 0; lane < kLanes; ++lane) slots[lane] = lane;
  Floats most = unseen, total = {};
  for (int i = 0; i < length; i += kLanes) {
    const Floats score = slots + i < int(seen) ? load<Floats>(scores + i) : unseen;
    store(scores + i, score);
    most = score > most ? score : most;
  }
  const float highest = lane_max<float>(most), shift = seen > 0 ? highest : 0;
  for (int i = 0; i < length; i += kLanes) {
    const Floats weight = in_register(exponential(load<Floats>(scores + i) - shift));
    store(scores + i, weight);
    total += weight;
  }
  highest_and_total[0] = highest, highest_and_total[1] = lane_sum(total);
}

void attend_span(const Span& s) {
  const int64_t rows = s.tokens * s.group, stride = s.width + kAfterSums;
  const int64_t slots = least(s.seen + s.tokens - 1, kSpanSlots);
  const int pages = int((slots + kPageSlots - 1) / kPageSlots);
  const auto multiply = s.bytes == 2 ? multiply_page<2> : multiply_page<4>;
  for (int page = 0; page < pages; ++page) {
    multiply({s.queries, s.width, s.keys[page], kPageSlots, s.size, s.scores + page * kPageSlots,
              kSpanSlots, false, page + 1 < pages ? s.keys[page + 1] : s.values[0]},
             rows);
  }
  for (int64_t row = 0; row < rows; ++row) {
    weigh(s.scores + row * kSpanSlots, least(s.seen + row / s.group, slots), pages * kPageSlots,
          s.out + row * stride + s.width);
  }
  for (int page = 0; page < pages; ++page) {
    const int64_t steps = least(slots - page * kPageSlots, kPageSlots);
    const std::byte* const next = s.values[page + 1 < pages ? page + 1 : page];
    for (int64_t c = 0; c < s.width; c += kPageSlots) {
      multiply({s.scores + page * kPageSlots, kSpanSlots, s.values[page] + c * s.bytes, s.width,
                steps, s.out + c, stride, page > 0, next + c * kPageSlots * s.bytes},
               rows);
    }
  }
}

void merge_spans(float* total, const float* span, int64_t width) {
  if (span[width + 1] == 0) return;  // the query sees none of it
  const float highest = total[width] > span[width] ? total[width] : span[width];
  const Floats kept = exponential(splat(total[width] - highest));
  const Floats added = exponential(splat(span[width] - highest));
  for (int64_t i = 0; i <= width; i += kLanes) {  // the last vector holds the sum of the weights
    const Floats own = load<Floats>(span + i) * added;
    store(total + i, multiply_add(load<Floats>(total + i), kept, own));
  }
  total[width] = highest;
}
