// The output stages.

// One row's sums, with the terms that complete integer ones.
template <bool kFloat>
struct RowSums {
  const uint32_t *sums, *terms;
  Words row_term;

  BNNJAX_INLINE RowSums(const Finish& f, int64_t r)
      : sums(f.sums + r * f.sums_stride),
        terms(kFloat ? nullptr : f.terms + f.edges[r] * f.terms_stride),
        row_term(splat(f.row_terms[r])) {}

  BNNJAX_INLINE Words at(int64_t c) const {
    return kFloat ? load<Words>(sums + c)
                  : load<Words>(sums + c) + load<Words>(terms + c) + row_term;
  }
  BNNJAX_INLINE Floats real(int64_t c) const { return kFloat ? Floats(at(c)) : to_floats(at(c)); }
};

// A word of which only so many columns exist, if that is less than all.
BNNJAX_INLINE uint32_t first_bits(uint32_t word, int64_t columns) {
  return word & UINT32_MAX >> (kWordBits - least(kWordBits, columns));
}

template <Stage kStage, bool kFloat>
BNNJAX_INLINE void finish_as(const Finish f) {
  const int64_t whole = f.columns / kLanes * kLanes;
  const uint32_t *const first = f.vectors, *const second = f.vectors + f.vector_stride;
  for (int64_t r = 0; r < f.rows; ++r) {
    const RowSums<kFloat> row(f, r);
    if constexpr (kStage == Stage::kThreshold) {
      uint32_t* out = f.out + f.first_word + r * f.word_stride;
      for (int64_t start = 0; start < f.columns; start += kWordBits) {
        uint32_t word = 0;
        BNNJAX_UNROLL
        for (int lane = 0; lane < kWordBits; lane += kLanes) {
          const int64_t c = start + lane;
          const Ints reached = kFloat ? row.real(c) >= load<Floats>(first + c)
                                      : Ints(row.at(c)) >= load<Ints>(first + c);
          word |= lane_bits(reached ^ load<Ints>(second + c)) << lane;
        }
        *out++ = first_bits(word, f.columns - start);
      }
    } else {
      uint32_t* const out = f.out + f.first_value + r * f.value_stride;
      const auto result_at = [&](int64_t c) {
        if (kStage == Stage::kSums) return row.at(c);
        return Words(multiply_add(row.real(c), load<Floats>(first + c), load<Floats>(second + c)));
      };
#pragma GCC unroll 4
      for (int64_t c = 0; c < whole; c += kLanes) store(out + c, result_at(c));
      if (whole < f.columns) store_first(out + whole, result_at(whole), f.columns - whole);
    }
  }
}

#include "epilogue.h"
#include "search.h"

template <bool kFloat>
void finish_sums(const Finish& f) {
  switch (f.stage) {
    case Stage::kSums: return finish_as<Stage::kSums, kFloat>(f);
    case Stage::kScale: return finish_as<Stage::kScale, kFloat>(f);
    case Stage::kThreshold: return finish_as<Stage::kThreshold, kFloat>(f);
    case Stage::kEpilogue: return finish_epilogue<kFloat>(f);
    case Stage::kTopK: return search<kFloat>(f);
  }
}

void finish(const Finish& f) { f.terms ? finish_sums<false>(f) : finish_sums<true>(f); }
