// Attention over a span of a paged cache. A query's result does not depend on the queries beside
// it.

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

// Turns the first `seen` of `length` scores into weights, and the rest into zeros. Those may be
// anything, since a slot that is not in use has never been written. `read` gives some scores.
template <class Read>
BNNJAX_INLINE void weigh(float* scores, Read read, int64_t seen, int64_t length,
                         float* highest_and_total) {
  const Floats unseen = splat(-__builtin_inff());
  Ints slots = {};
  for (int lane = 0; lane < kLanes; ++lane) slots[lane] = lane;
  Floats most = unseen, total = {};
  const auto keep = [&](int64_t i, Floats score) BNNJAX_INLINE_LAMBDA {
    store(scores + i, score);
    most = score > most ? score : most;
  };
  int64_t i = 0;
  for (; i + kLanes <= seen; i += kLanes) keep(i, read(i, kLanes));
  for (; i < length; i += kLanes) keep(i, slots < int(seen - i) ? read(i, length - i) : unseen);
  const float highest = lane_max<float>(most), shift = seen > 0 ? highest : 0;
  const auto exponentiate = [&](auto count) BNNJAX_INLINE_LAMBDA {
    Floats x[count()], weights[count()];
    for (int v = 0; v < count; ++v)
      weights[v] = x[v] = load<Floats>(scores + i + v * kLanes) - shift;
    bounded_exponentials(weights);
    for (int v = 0; v < count; ++v, i += kLanes) {
      const Floats weight = in_register(x[v] < -87 ? Floats{} : weights[v]);
      store(scores + i, weight);
      total += weight;
    }
  };
  for (i = 0; i + 3 * kLanes < length;) exponentiate(std::integral_constant<int, 4>());
  while (i < length) exponentiate(std::integral_constant<int, 1>());
  highest_and_total[0] = highest, highest_and_total[1] = lane_sum(total);
}

float weigh_scores(const Scores& scores) {
  const Scores s = scores;
  const auto read = [&](int64_t i, int64_t count) BNNJAX_INLINE_LAMBDA {
    const Floats bias = s.bias ? load_floats(s.bias + i, count) : Floats{};
    return bias == s.hidden ? bias : multiply_add(load<Floats>(s.x + i), splat(s.scale), bias);
  };
  float highest_and_total[2];
  weigh(s.x, read, s.count, s.count, highest_and_total);
  return highest_and_total[1];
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
    float* const scores = s.scores + row * kSpanSlots;
    weigh(
        scores, [&](int64_t i, int64_t) { return load<Floats>(scores + i); },
        least(s.seen + row / s.group, slots), pages * kPageSlots, s.out + row * stride + s.width);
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
