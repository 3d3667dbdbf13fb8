// The output stage of a search, which writes nothing. It compares the scores with their row's
// limit, and offers the driver the few that reach it. See Search in kernels.h.

// Scores are rounded first, since two that round to one number are a tie.
BNNJAX_INLINE Ints ranks_of(Floats scores, int dropped_bits) {
  constexpr int32_t kInfinity = 0x7F800000;
  const Words exact = Words(scores) & INT32_MAX;
  Ints magnitude = Ints(exact);
  if (dropped_bits) {  // to nearest, and of two such to the even one
    const Words bias = (exact >> dropped_bits & 1) + ((1 << (dropped_bits - 1)) - 1);
    magnitude = Ints((exact + bias) >> dropped_bits << dropped_bits);
  }
  if (dropped_bits == 13) {  // float16's denormals are multiples of 2^-24, as is a sum with 0.5
    const Floats denormal = in_register(Floats(exact) + 0.5f) - 0.5f;
    magnitude = Floats(exact) < 0x1p-14f ? Ints(denormal) : magnitude;
    magnitude = Floats(magnitude) > 65504.0f ? kInfinity : magnitude;
  }
  return Ints(exact) > kInfinity ? INT32_MIN : Ints(scores) < 0 ? -magnitude : magnitude;
}

// The lowest rank with which this column, or a later one, may beat the row's limit.
BNNJAX_INLINE Ints least_rank(const Search& s, int64_t row, int64_t column) {
  const int64_t limit = __atomic_load_n(s.limits + row, __ATOMIC_RELAXED);
  const bool loses_ties = uint32_t(~column) <= uint32_t(limit);
  return Ints(splat(uint32_t(least((limit >> 32) + loses_ties, INT32_MAX))));
}

// If kPlain, the scores are the integer sums themselves.
template <bool kFloat, bool kPlain>
__attribute__((noinline)) void search_as(const Finish f) {
  constexpr int kVectors = kWordBits / kLanes;
  const Search s = *f.search;
  for (int64_t r = 0, row = f.first_row; r < f.rows; ++r, ++row) {
    const RowSums<kFloat> sums(f, r);
    const auto ranks_at = [&](int64_t c) BNNJAX_INLINE_LAMBDA {
      Words sum = sums.at(c);
      if (kPlain) return Ints(sum);
      for (int i = 0; !kFloat && i < s.terms; ++i) {
        const Words of_columns = load<Words>(f.vectors + (1 + i) * f.vector_stride + c);
        sum -= s.row_terms[row * s.terms + i] * of_columns;
      }
      Floats scores = kFloat ? Floats(sum) : to_floats(sum);
      if (s.row_scale) scores *= s.row_scale[row] * load<Floats>(f.vectors + c);
      const uint32_t* const bias = f.vectors + (1 + s.terms) * f.vector_stride;
      // Not fused with the product, so that every instruction set gives the same scores.
      if (s.bias) scores = Floats(in_register(Words(scores))) + load<Floats>(bias + c);
      return ranks_of(scores, s.dropped_bits);
    };
    Ints least = least_rank(s, row, f.first_column);
    for (int64_t c = 0; c < f.columns; c += kWordBits) {
      Ints ranks[kVectors];
      uint32_t misses = 0;
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        ranks[v] = ranks_at(c + v * kLanes);
        misses |= lane_bits(ranks[v] < least) << v * kLanes;
      }
      const uint32_t hits = f.allowed[uint64_t(c) / kWordBits] & ~misses;
      if (__builtin_expect(hits == 0, true)) continue;
      int32_t stored[kWordBits];
      for (int v = 0; v < kVectors; ++v) store(stored + v * kLanes, ranks[v]);
      offer(s.candidates, row, f.first_column + c, hits, stored);
      least = least_rank(s, row, f.first_column + c);
    }
  }
}

template <bool kFloat>
void search(const Finish& f) {
  kFloat || f.search->row_scale ? search_as<kFloat, false>(f) : search_as<false, true>(f);
}
