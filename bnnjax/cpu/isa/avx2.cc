// AVX2 with FMA: Haswell, Zen and later.
#include <immintrin.h>

#include "../kernels.h"

namespace bnnjax {
namespace {

constexpr int kLanes = 8, kRegisters = 16;
#include "../micro/vectors.h"

template <class Vector>
BNNJAX_INLINE Vector in_register(Vector v) {
  asm("" : "+x"(v));
  return v;
}

BNNJAX_INLINE Words load_twice(const void* at) {
  return Words(_mm256_broadcastsi128_si256(load<__m128i>(at)));
}

BNNJAX_INLINE Words shuffle_bytes(Words table, Words index) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

constexpr int64_t kMostCountSteps = 31;  // a byte gains at most 8 per step

BNNJAX_INLINE Words count_bits(Words v) {
  static constexpr uint8_t kCounts[] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
  const Words counts = load_twice(kCounts);
  return shuffle_bytes(counts, v & 0x0F0F0F0F) + shuffle_bytes(counts, v >> 4 & 0x0F0F0F0F);
}

BNNJAX_INLINE Words total_count(Words v) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(v), _mm256_set1_epi8(1));
  return Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

using Dots = Shorts;

BNNJAX_INLINE Dots add_dots(Dots sum, Words a, Words w) {
  return sum + Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(a)));
}

BNNJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

BNNJAX_INLINE uint32_t lane_bits(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }

struct Tables {
  static constexpr int kIndexBits = 2;  // the eight-entry permute is slow before Zen 4
  static BNNJAX_INLINE Words load_table(const std::byte* at) { return load_twice(at); }
  static BNNJAX_INLINE Floats look_up(Floats table, Words index) {
    return _mm256_permutevar_ps(table, __m256i(index));
  }
};

#include "../micro/all.h"
#include "avx2_nibbles.h"

Method avx2_method(Arithmetic arithmetic, int planes, Form form) {
  if (form != Form::kStream) {
    if (arithmetic == Arithmetic::kXor) return nibble_method<true>(form);
    if (arithmetic == Arithmetic::kAnd) return nibble_method<false>(form);
  }
  return method(arithmetic, planes, form);
}

}  // namespace

const Kernels kAvx2 = kernels("avx2", 4, avx2_method);

}  // namespace bnnjax
