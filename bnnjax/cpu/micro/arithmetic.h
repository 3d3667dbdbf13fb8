// The four ways to multiply activations by packed weights. Output columns lie across the lanes.
//
// The kPlanes plane words of a column are transposed, so that field f of word j holds the whole
// code of element f * kPlanes + j. They are then consumed in kRounds rounds: each word gives one
// step, and is shifted down by kShift. So step `round * kPlanes + j` starts at element
// `round * kShift + j`, and `stage` lays the activations out to match.
//
// Each way has `weights` (a step's weights, from the low bits of a word), `activations` (one row's
// step), `step` (multiply and add) and `total` (32-bit sums, due every kMostSteps steps).

void copy_pixels(const Pixels& pixels, int64_t bytes) {
  const Pixels in = pixels;
  if (in.source_stride == bytes && in.staged_stride == bytes) {
    __builtin_memcpy(in.staged, in.source, in.count * bytes);
  } else if (bytes <= 64 && !(bytes & (bytes - 1))) {  // the usual sizes, too small for a call
    BNNJAX_UNROLL
    for (int size = 4; size <= 64; size *= 2) {
      for (int64_t i = 0; size == bytes && i < in.count; ++i) {
        __builtin_memcpy(in.staged + i * in.staged_stride, in.source + i * in.source_stride, size);
      }
    }
  } else {
    for (int64_t i = 0; i < in.count; ++i) {
      __builtin_memcpy(in.staged + i * in.staged_stride, in.source + i * in.source_stride, bytes);
    }
  }
}

// popcount(a ^ w) or popcount(a & w), a word at a time.
template <bool kXor>
struct Popcounts {
  static constexpr int kPlanes = 1, kRounds = 1, kShift = 0, kStepBytes = 4;
  static constexpr int64_t kMostSteps = kMostCountSteps;
  using Sum = Words;

  static BNNJAX_INLINE Words weights(Words word, const Weights&, int64_t) { return word; }
  static BNNJAX_INLINE Words activations(const std::byte* at) { return splat(load<uint32_t>(at)); }
  static BNNJAX_INLINE Words step(Words sum, Words a, Words w) {
    return sum + count_bits(kXor ? a ^ w : a & w);
  }
  static BNNJAX_INLINE Words total(Words sum) { return total_count(sum); }

  static void stage(const Pixels& in) { copy_pixels(in, 4 * in.steps); }
};

// Step s holds elements s, s + 8, s + 16 and s + 24 as the four bytes of a lane.
void stage_bytes(const Pixels& pixels) {
  const Pixels in = pixels;
  for (int64_t i = 0; i < in.count; ++i) {
    for (int64_t word = 0; 8 * word < in.steps; ++word) {
      const std::byte* source = in.source + i * in.source_stride;
      const int64_t used = least(kWordBits, in.elements - word * kWordBits);
      alignas(32) uint8_t bytes[kWordBits] = {};
      if (in.planes) {
        using Steps = uint32_t __attribute__((vector_size(kWordBits)));
        using Bytes = uint8_t __attribute__((vector_size(kWordBits)));
        Bytes sum = {};
        for (int plane = 0; plane <= in.planes; ++plane) {  // the bias is a plane of ones
          const bool bias = plane == in.planes;
          const uint32_t bits = bias ? UINT32_MAX >> (kWordBits - used)
                                     : load<uint32_t>(source + plane * in.plane_stride + 4 * word);
          const Steps ones = (Steps{} + bits) >> Steps{0, 1, 2, 3, 4, 5, 6, 7} & 0x01010101;
          sum += Bytes(ones * uint32_t(bias ? in.byte_bias : in.plane_bytes[plane]));
        }
        __builtin_memcpy(bytes, &sum, sizeof bytes);
      } else if (const auto* from = reinterpret_cast<const uint8_t*>(source) + word * kWordBits;
                 used == kWordBits) {
        for (int s = 0; s < 8; ++s) {
          BNNJAX_UNROLL
          for (int b = 0; b < 4; ++b) bytes[4 * s + b] = from[8 * b + s] + in.byte_bias;
        }
      } else {
        for (int k = 0; k < used; ++k) bytes[k % 8 * 4 + k / 8] = from[k] + in.byte_bias;
      }
      std::byte* staged = in.staged + i * in.staged_stride + word * kWordBits;
      if (8 * word + 8 <= in.steps) {
        __builtin_memcpy(staged, bytes, sizeof bytes);
      } else {
        __builtin_memcpy(staged, bytes, 4 * (in.steps % 8));
      }
    }
  }
}

void sum_bytes(const Pixels& in, uint32_t* sums) {
  for (int64_t i = 0; i < in.count; ++i) {
    const auto* bytes = reinterpret_cast<const int8_t*>(in.staged + i * in.staged_stride);
    uint32_t sum = 0;
    for (int64_t k = 0; k < 4 * in.steps; ++k) sum += bytes[k];
    sums[i] = sum;
  }
}

// Signed bytes times unsigned codes of up to four bits, four to a lane.
template <int kBits>
struct ByteDots {
  static constexpr int kPlanes = kBits, kRounds = 8 / kBits, kShift = kBits, kStepBytes = 4;
  static constexpr uint32_t kHighest = (1 << kBits) - 1;
  static constexpr bool kShort = sizeof(Dots{}[0]) == 2;
  static constexpr int64_t kMostSteps = kShort ? INT16_MAX / (256 * kHighest) : kUnlimited;
  using Sum = Dots;

  static BNNJAX_INLINE Words weights(Words word, const Weights&, int64_t) {
    return word & kHighest * 0x01010101;
  }
  static BNNJAX_INLINE Words activations(const std::byte* at) { return splat(load<uint32_t>(at)); }
  static BNNJAX_INLINE Dots step(Dots sum, Words a, Words w) { return add_dots(sum, a, w); }
  static BNNJAX_INLINE Words total(Dots sum) {
    if (!kShort) return Words(sum);
    return Words((Ints(Words(sum) << 16) >> 16) + (Ints(sum) >> 16));
  }
  static constexpr auto stage = stage_bytes;
};

// Each weight is converted to a float.
template <int kBits>
struct FloatProducts {
  static constexpr int kPlanes = kBits, kRounds = kWordBits / kBits, kShift = kBits, kStepBytes = 4;
  static constexpr int64_t kMostSteps = kFloatRunSteps;
  using Sum = Floats;

  static BNNJAX_INLINE Words weights(Words word, const Weights& w, int64_t column) {
    const Floats code = __builtin_convertvector(Ints(word & ((1 << kBits) - 1)), Floats);
    return Words(multiply_add(code, splat(w.step), load<Floats>(w.lowest + column)));
  }
  static BNNJAX_INLINE Words activations(const std::byte* at) { return splat(load<uint32_t>(at)); }
  static BNNJAX_INLINE Floats step(Floats sum, Words a, Words w) {
    return multiply_add(Floats(a), Floats(w), sum);
  }
  static BNNJAX_INLINE Floats total(Floats sum) { return sum; }

  static void stage(const Pixels& in) {
    if (in.elements < in.steps) __builtin_memset(in.staged, 0, in.count * in.staged_stride);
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
  static constexpr int64_t kMostSteps = kFloatRunSteps;
  using Sum = Floats;

  static BNNJAX_INLINE Words weights(Words word, const Weights&, int64_t) { return word; }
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
