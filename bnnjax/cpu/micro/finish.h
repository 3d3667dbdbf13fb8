// The three output stages.

template <Stage kStage, bool kFloat>
BNNJAX_INLINE void finish_as(const Finish f) {
  const int64_t whole = f.columns / kLanes * kLanes;
  for (int64_t r = 0; r < f.rows; ++r) {
    const uint32_t* sums = f.sums + r * f.sums_stride;
    const uint32_t* terms = kFloat ? nullptr : f.terms + f.edges[r] * f.terms_stride;
    const Words row_term = splat(f.row_terms[r]);
    uint32_t* out = f.out + r * f.out_stride;
    const auto sums_at = [&](int64_t c) {
      return kFloat ? load<Words>(sums + c)
                    : load<Words>(sums + c) + load<Words>(terms + c) + row_term;
    };
    if constexpr (kStage == Stage::kThreshold) {
      for (int64_t first = 0; first < f.columns; first += kWordBits) {
        uint32_t word = 0;
        BNNJAX_UNROLL
        for (int lane = 0; lane < kWordBits; lane += kLanes) {
          const int64_t c = first + lane;
          const Ints reached = kFloat ? Floats(sums_at(c)) >= load<Floats>(f.first + c)
                                      : Ints(sums_at(c)) >= load<Ints>(f.first + c);
          word |= lane_bits(reached ^ (load<Ints>(f.second + c) != 0)) << lane;
        }
        out[first / kWordBits] =
            word & UINT32_MAX >> (kWordBits - least(kWordBits, f.columns - first));
      }
    } else {
      const auto result_at = [&](int64_t c) {
        const Words total = sums_at(c);
        if (kStage == Stage::kSums) return total;
        const Floats real = kFloat ? Floats(total) : __builtin_convertvector(Ints(total), Floats);
        return Words(multiply_add(real, load<Floats>(f.first + c), load<Floats>(f.second + c)));
      };
#pragma GCC unroll 4
      for (int64_t c = 0; c < whole; c += kLanes) store(out + c, result_at(c));
      if (whole < f.columns) {
        const Words last = result_at(whole);
        __builtin_memcpy(out + whole, &last, 4 * (f.columns - whole));
      }
    }
  }
}

template <Stage kStage>
void finish_stage(const Finish& f) {
  f.terms ? finish_as<kStage, false>(f) : finish_as<kStage, true>(f);
}

void finish(const Finish& f) {
  switch (f.stage) {
    case Stage::kSums: return finish_stage<Stage::kSums>(f);
    case Stage::kScale: return finish_stage<Stage::kScale>(f);
    case Stage::kThreshold: return finish_stage<Stage::kThreshold>(f);
  }
}
