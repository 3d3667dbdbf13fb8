// Lays activations out as the steps that the kernels read, and sums them.

inline void copy_pixels(const Pixels& pixels, int64_t bytes) {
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

using WordBytes = uint8_t __attribute__((vector_size(kWordBits)));
using WordSteps = uint32_t __attribute__((vector_size(kWordBits)));
using HalfSteps = uint32_t __attribute__((vector_size(kWordBits / 2)));

BNNJAX_INLINE WordBytes interleave(const std::byte* from) {
  const auto x = load<WordBytes>(from);
#define BNNJAX_STEP(s) x[s], x[s + 8], x[s + 16], x[s + 24]
  return WordBytes{BNNJAX_STEP(0), BNNJAX_STEP(1), BNNJAX_STEP(2), BNNJAX_STEP(3),
                   BNNJAX_STEP(4), BNNJAX_STEP(5), BNNJAX_STEP(6), BNNJAX_STEP(7)};
#undef BNNJAX_STEP
}

// The bits of a word as bytes, in the order of `interleave`.
BNNJAX_INLINE WordSteps spread_bits(uint32_t bits) {
  return (WordSteps{} + bits) >> WordSteps{0, 1, 2, 3, 4, 5, 6, 7} & 0x01010101;
}

// Whole words of packed codes. Several go in step, to share the loop over their planes.
template <int kWords>
BNNJAX_INLINE void stage_planes(const Pixels& in, const std::byte* source, std::byte* staged) {
  WordBytes sums[kWords];
  BNNJAX_UNROLL
  for (WordBytes& sum : sums) sum = WordBytes{} + in.byte_bias;
  for (int plane = 0; plane < in.planes; ++plane, source += in.plane_stride) {
    const uint32_t weight = in.plane_bytes[plane];
    BNNJAX_UNROLL
    for (int i = 0; i < kWords; ++i)
      sums[i] += WordBytes(spread_bits(load<uint32_t>(source + 4 * i)) * weight);
  }
  BNNJAX_UNROLL
  for (int i = 0; i < kWords; ++i) store(staged + i * kWordBits, sums[i]);
}

// Step s holds elements s, s + 8, s + 16 and s + 24 as the four bytes of a lane. For runs of half
// a word, elements 4 to 7 first trade places with 16 to 19, and 12 to 15 with 24 to 27, so that
// each run has four steps of its own.
inline void stage_bytes(const Pixels& pixels) {
  const Pixels in = pixels;
  const bool is_halved = in.run_size == kWordBits / 2;
  const int64_t whole = is_halved ? 0 : least(in.elements / kWordBits, in.steps / 8);
  for (int64_t i = 0; i < in.count; ++i) {
    const std::byte* const source = in.source + i * in.source_stride;
    std::byte* const staged = in.staged + i * in.staged_stride;
    int64_t word = 0;
    for (; in.planes && word + 4 <= whole; word += 4) {
      stage_planes<4>(in, source + 4 * word, staged + word * kWordBits);
    }
#pragma GCC unroll 1
    for (const int64_t end = in.planes ? 0 : whole; word < end; ++word) {
      store(staged + word * kWordBits,
            interleave(source + opaque(word) * kWordBits) + in.byte_bias);
    }
    for (; 8 * word < in.steps; ++word) {
      const int64_t used = least(kWordBits, in.elements - word * kWordBits);
      WordBytes sum = {};
      if (in.planes) {
        stage_planes<1>(in, source + 4 * word, reinterpret_cast<std::byte*>(&sum));
        if (used < kWordBits) sum -= WordBytes(spread_bits(UINT32_MAX << used) * in.byte_bias);
      } else if (used == kWordBits) {
        sum = interleave(source + word * kWordBits) + in.byte_bias;
      } else {
        const auto* from = reinterpret_cast<const uint8_t*>(source) + word * kWordBits;
        for (int k = 0; k < used; ++k) sum[k % 8 * 4 + k / 8] = from[k] + in.byte_bias;
      }
      if (is_halved) {
        const auto first = load<HalfSteps>(&sum),
                   second = load<HalfSteps>(reinterpret_cast<std::byte*>(&sum) + 16);
        const HalfSteps halves[] = {(first & 0xFFFF) | second << 16,
                                    first >> 16 | (second & 0xFFFF0000)};
        sum = load<WordBytes>(halves);
      }
      if (8 * word + 8 <= in.steps) {
        store(staged + word * kWordBits, sum);
      } else {
        __builtin_memcpy(staged + word * kWordBits, &sum, 4 * (in.steps % 8));
      }
    }
  }
}

BNNJAX_INLINE int32_t sum_bytes(const std::byte* staged, int64_t steps) {
  const auto* const bytes = reinterpret_cast<const int8_t*>(staged);
  using Quad = uint32_t __attribute__((vector_size(16)));  // as short as the shortest run
  Quad lanes = {};                                         // of bytes that are raised by 128
  int64_t k = 0;
  int32_t sum = 0;
  if (steps >= 4 * kLanes) {
    Words wide = {};
    for (; k + kVectorBytes <= 4 * steps; k += kVectorBytes) {
      wide += total_dots(add_dots(Dots{}, load<Words>(bytes + k), splat(0x01010101u)));
    }
    for (int lane = 0; lane < kLanes; ++lane) sum += wide[lane];
  }
  for (; k + 16 <= 4 * steps; k += 16, sum -= 128 * 16) {
    const Quad raised = load<Quad>(bytes + k) ^ 0x80808080;
    const Quad pairs = (raised & 0x00FF00FF) + (raised >> 8 & 0x00FF00FF);
    lanes += (pairs + (pairs << 16)) >> 16;
  }
  sum += lanes[0] + lanes[1] + lanes[2] + lanes[3];
  for (; k < 4 * steps; ++k) sum += bytes[k];
  return sum;
}

BNNJAX_INLINE float sum_floats(const float* x, int64_t count) {
  Floats lanes = {};
  double sum = 0;
  int64_t k = 0;
  for (; k + kLanes <= count; k += kLanes) lanes += load<Floats>(x + k);
  for (; k < count; ++k) sum += x[k];
  for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  return sum;
}

template <class Scheme>
void sum_pixels(const Pixels& in, uint32_t* sums) {
  for (int64_t i = 0; i < in.count; ++i)
    sums[i] = Scheme::sum(in.staged + i * in.staged_stride, in.steps);
}

// Floats are summed from the source, since their staged form may be tables.
template <class Scheme>
void sum_runs(const Pixels& pixels, int64_t terms) {
  const Pixels in = pixels;
  const int64_t run_steps = in.run_size * Scheme::kRounds * Scheme::kPlanes / kWordBits;
  for (int64_t i = 0; i < in.count; ++i) {
    std::byte* const staged = in.staged + i * in.staged_stride;
    auto* run = reinterpret_cast<RowTerms*>(staged + terms);
    if constexpr (Scheme::kIsFloat) {
      const auto* floats = reinterpret_cast<const float*>(in.source + i * in.source_stride);
      for (int64_t k = 0; k < in.elements; k += in.run_size) {
        run++->sum = sum_floats(floats + k, least(in.run_size, in.elements - k));
      }
    } else {
      for (int64_t s = 0; s < in.steps; s += run_steps) {
        run++->sum = Scheme::sum(staged + s * Scheme::kStepBytes, least(run_steps, in.steps - s));
      }
    }
  }
}
