// The schemes that multiply activations by packed weights. Output columns lie across the lanes.
//
// The kPlanes plane words of a column are transposed, so that field f of word j holds the whole
// code of element f * kPlanes + j. They are then consumed in kRounds rounds: each word gives one
// step, and is shifted down by kShift. So step `round * kPlanes + j` starts at element
// `round * kShift + j`, and `stage` lays the activations out to match.
//
// Each scheme has `weights` (a step's weights, from the low bits of a word), `activations` (one
// row's step), `step` (multiply and add) and `total` (32-bit sums, due every kMostSteps steps).

// popcount(a ^ w) or popcount(a & w), a word at a time.
template <bool kXor>
struct Popcounts {
  static constexpr int kPlanes = 1, kRounds = 1, kShift = 0, kStepBytes = 4;
  static constexpr int64_t kMostSteps = kMostCountSteps;
  static constexpr bool kIsFloat = false;
  using Sum = Words;

  static BNNJAX_INLINE Words weights(Words word, float, Floats) { return word; }
  static BNNJAX_INLINE Words activations(const std::byte* at) { return splat(load<uint32_t>(at)); }
  static BNNJAX_INLINE Words step(Words sum, Words a, Words w) {
    return sum + count_bits(kXor ? a ^ w : a & w);
  }
  static BNNJAX_INLINE Words total(Words sum) { return total_count(sum); }

  static void stage(const Pixels& in) { copy_pixels(in, 4 * in.steps); }
};

// Signed bytes times unsigned codes of up to four bits, four to a lane.
template <int kBits>
struct ByteDots {
  static constexpr int kPlanes = kBits, kRounds = 8 / kBits, kShift = kBits, kStepBytes = 4;
  static constexpr uint32_t kHighest = (1 << kBits) - 1;
  static constexpr bool kShort = sizeof(Dots{}[0]) == 2, kIsFloat = false;
  static constexpr int64_t kMostSteps = kShort ? INT16_MAX / (256 * kHighest) / 8 * 8 : kUnlimited;
  using Sum = Dots;

  static BNNJAX_INLINE Words weights(Words word, float, Floats) {
    return word & kHighest * 0x01010101;
  }
  static BNNJAX_INLINE Words activations(const std::byte* at) { return splat(load<uint32_t>(at)); }
  static BNNJAX_INLINE Dots step(Dots sum, Words a, Words w) { return add_dots(sum, a, w); }
  static BNNJAX_INLINE Words total(Dots sum) { return total_dots(sum); }
  static constexpr auto stage = stage_bytes;
  static BNNJAX_INLINE int32_t sum(const std::byte* at, int64_t steps) {
    return sum_bytes(at, steps);
  }
};

// The same for five bits or more, of which 16 bits hold only one step. If `kSplits`, the dot
// product does not take a code's top bit, which gets one of its own.
template <bool kSplits>
struct WideByteDots : ByteDots<8> {
  static constexpr int64_t kMostSteps = kUnlimited;
  using Sum = Words;

  static BNNJAX_INLINE Words step(Words sum, Words a, Words w) {
    if constexpr (kSplits) {
      const Words top = total_dots(add_dots(Dots{}, a, w >> 7 & 0x01010101));
      return WideByteDots<false>::step(sum + (top << 7), a, w & 0x7F7F7F7F);
    }
    return kShort ? sum + total_dots(add_dots(Dots{}, a, w)) : Words(add_dots(Dots(sum), a, w));
  }
  static BNNJAX_INLINE Words total(Words sum) { return sum; }
};

// Each weight is converted to a float.
template <int kBits>
struct FloatProducts {
  static constexpr int kPlanes = kBits, kRounds = kWordBits / kBits, kShift = kBits, kStepBytes = 4;
  static constexpr int64_t kMostSteps = kMostFloatSteps;
  static constexpr bool kIsFloat = true;
  using Sum = Floats;

  static BNNJAX_INLINE Words weights(Words word, float step, Floats lowest) {
    return Words(multiply_add(to_floats(word & ((1 << kBits) - 1)), splat(step), lowest));
  }
  static BNNJAX_INLINE Words activations(const std::byte* at) { return splat(load<uint32_t>(at)); }
  static BNNJAX_INLINE Floats step(Floats sum, Words a, Words w) {
    return multiply_add(Floats(a), Floats(w), sum);
  }
  static BNNJAX_INLINE Floats total(Floats sum) { return sum; }

  static void stage(const Pixels& in) {
    for (int64_t i = 0; in.elements < in.steps && i < in.count; ++i) {
      std::byte* const end = in.staged + i * in.staged_stride + 4 * in.elements;
      __builtin_memset(end, 0, 4 * (in.steps - in.elements));
    }
    copy_pixels(in, 4 * in.elements);
  }
};

// kIndexBits of weights index a table of the sums that their activations can give, so one permute
// and one add do the work of kIndexBits / kBits multiply-adds.
template <class Tables, int kBits>
struct FloatLookups {
  static constexpr int kIndexBits = Tables::kIndexBits, kTerms = kIndexBits / kBits;
  static constexpr int kPlanes = kBits, kRounds = kWordBits / kIndexBits, kShift = kIndexBits;
  static constexpr int kEntries = 1 << kIndexBits, kStepBytes = 4 * kEntries;
  static constexpr int64_t kMostSteps = kMostFloatSteps;
  static constexpr bool kIsFloat = true;
  using Sum = Floats;

  static BNNJAX_INLINE Words weights(Words word, float, Floats) { return word; }
  static BNNJAX_INLINE Words activations(const std::byte* at) { return Tables::load_table(at); }
  static BNNJAX_INLINE Floats step(Floats sum, Words table, Words index) {
    return sum + Tables::look_up(Floats(table), index);
  }
  static BNNJAX_INLINE Floats total(Floats sum) { return sum; }

  static void stage(const Pixels& pixels) {
    const Pixels in = pixels;
    Floats values[kTerms] = {};  // of each term's weight, by table entry
    for (int term = 0; term < kTerms; ++term) {
      for (int entry = 0; entry < kEntries; ++entry) {
        values[term][entry] = in.step * (entry >> term * kBits & ((1 << kBits) - 1)) + in.lowest;
      }
    }
    for (int64_t i = 0; i < in.count; ++i) {
      const auto* x = reinterpret_cast<const float*>(in.source + i * in.source_stride);
      for (int64_t s = 0; s < in.steps; ++s) {
        const int64_t first = s / kPlanes * kShift + s % kPlanes;
        Floats table = {};
        BNNJAX_UNROLL
        for (int term = 0; term < kTerms; ++term) {
          const int64_t k = first + term * kBits;
          if (k < in.elements) table = multiply_add(splat(x[k]), values[term], table);
        }
        __builtin_memcpy(in.staged + i * in.staged_stride + s * kStepBytes, &table, kStepBytes);
      }
    }
  }
};
