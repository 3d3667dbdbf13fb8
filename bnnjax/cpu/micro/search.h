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

// A score below this has a lower rank. No score is below NaN.
BNNJAX_INLINE Floats score_of(Ints rank) {
  return Floats(rank < 0 ? (-Words(rank) | 1u << 31) | Words(rank == INT32_MIN) : Words(rank));
}

// If kPlain, the scores are the integer sums themselves.
template <bool kFloat, bool kPlain>
__attribute__((noinline)) void search_as(const Finish f) {
  constexpr int kVectors = kWordBits / kLanes;
  const Search s = *f.search;
  const uint32_t* const bias = f.vectors + (1 + s.terms) * f.vector_stride;
  for (int64_t r = 0, row = f.first_row; r < f.rows; ++r, ++row) {
    const RowSums<kFloat> sums(f, r);
    const Floats row_scale = splat(s.row_scale ? s.row_scale[row] : 1);
    const auto find_scores = [&](int64_t c, Words(&scores)[kVectors]) BNNJAX_INLINE_LAMBDA {
      const auto each = [&](auto update) BNNJAX_INLINE_LAMBDA {
        BNNJAX_UNROLL
        for (int v = 0; v < kVectors; ++v) scores[v] = Words(update(scores[v], c + v * kLanes));
      };
      each([&](Words, int64_t at) { return sums.at(at); });
      if (kPlain) return;
      for (int i = 0; !kFloat && i < s.terms; ++i) {
        const uint32_t* const of_columns = f.vectors + (1 + i) * f.vector_stride;
        const uint32_t of_row = s.row_terms[row * s.terms + i];
        each([&](Words x, int64_t at) { return x - of_row * load<Words>(of_columns + at); });
      }
      if (!kFloat) each([](Words x, int64_t) { return to_floats(x); });
      if (s.row_scale) {
        each([&](Words x, int64_t at) {
          return Floats(x) * (row_scale * load<Floats>(f.vectors + at));
        });
      }
      if (s.bias) {  // not fused with the product, so that every instruction set gives the same
        each([&](Words x, int64_t at) { return Floats(in_register(x)) + load<Floats>(bias + at); });
      }
    };
    Ints least = least_rank(s, row, f.first_column);
    Floats bound = score_of(least);
    for (int64_t c = 0; c < f.columns; c += kWordBits) {
      Words scores[kVectors] = {};
      find_scores(c, scores);
      if (!kPlain && !s.dropped_bits) {  // most are ruled out without their ranks
        Ints are_below = Floats(scores[0]) < bound;
        BNNJAX_UNROLL
        for (int v = 1; v < kVectors; ++v) are_below &= Floats(scores[v]) < bound;
        if (__builtin_expect(lane_bits(are_below) == (1u << kLanes) - 1, true)) continue;
      }
      Ints ranks[kVectors];
      uint32_t misses = 0;
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        ranks[v] = kPlain ? Ints(scores[v]) : ranks_of(Floats(scores[v]), s.dropped_bits);
        misses |= lane_bits(ranks[v] < least) << v * kLanes;
      }
      const uint32_t hits = f.allowed[uint64_t(c) / kWordBits] & ~misses;
      if (__builtin_expect(hits == 0, true)) continue;
      int32_t stored[kWordBits];
      for (int v = 0; v < kVectors; ++v) store(stored + v * kLanes, ranks[v]);
      offer(s.candidates, row, f.first_column + c, hits, stored);
      least = least_rank(s, row, f.first_column + c), bound = score_of(least);
    }
  }
}

template <bool kFloat>
void search(const Finish& f) {
  kFloat || f.search->row_scale ? search_as<kFloat, false>(f) : search_as<false, true>(f);
}
