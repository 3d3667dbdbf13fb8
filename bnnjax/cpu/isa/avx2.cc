// AVX2 with FMA, F16C and BMI2: Haswell, Zen and later. Built again with BNNJAX_VNNI, for Alder
// Lake and later, it holds only the byte dot products.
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

BNNJAX_INLINE Words repeat_16_bytes(const void* at) {
  return Words(_mm256_broadcastsi128_si256(load<__m128i>(at)));
}

BNNJAX_INLINE Words shuffle_bytes(Words table, Words index) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

BNNJAX_INLINE void interleave_bytes(Words& low, Words& high) {
  const __m256i a = __m256i(low), b = __m256i(high);
  low = Words(_mm256_unpacklo_epi8(a, b)), high = Words(_mm256_unpackhi_epi8(a, b));
}

BNNJAX_INLINE LaneBytes low_bytes(Ints v) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  const __m128i bytes = _mm_packs_epi16(shorts, shorts);
  return load<LaneBytes>(&bytes);
}

#define BNNJAX_HAS_FOUR_TO_BYTES
BNNJAX_INLINE Words four_to_bytes(const Ints (&v)[4]) {
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])),
                                           _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3])));
  return Words(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

#include "x86_counts.h"

BNNJAX_INLINE Words add_halves(Shorts v) {
  return Words(_mm256_madd_epi16(__m256i(v), _mm256_set1_epi16(1)));
}

BNNJAX_INLINE Words total_count(Words v) {
  return add_halves(Shorts(_mm256_maddubs_epi16(__m256i(v), _mm256_set1_epi8(1))));
}

#ifdef BNNJAX_VNNI
using Dots = Ints;
constexpr int kDotBits = 8;

BNNJAX_INLINE Dots add_dots(Dots sum, Words a, Words w) {
  return Dots(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(a)));
}

BNNJAX_INLINE Words total_dots(Dots sum) { return Words(sum); }
#else
using Dots = Shorts;
constexpr int kDotBits = 7;  // wider codes could saturate a 16-bit pair of products

BNNJAX_INLINE Dots add_dots(Dots sum, Words a, Words w) {
  return sum + Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(a)));
}

BNNJAX_INLINE Words total_dots(Dots sum) { return add_halves(sum); }
#endif

BNNJAX_INLINE Words pair_dots(Words a, Words w) {
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(w)));
}

BNNJAX_INLINE Floats load_float16(const void* at) { return _mm256_cvtph_ps(load<__m128i>(at)); }

BNNJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

BNNJAX_INLINE uint32_t lane_bits(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }

#define BNNJAX_HAS_PLANE_WORD
BNNJAX_INLINE uint32_t plane_word(const uint8_t* codes, int plane) {
  return _mm256_movemask_epi8(__m256i(load<Words>(codes) << (7 - plane)));
}

struct Tables {
  static constexpr int kIndexBits = 2;  // the eight-entry permute is slow before Zen 4
  static BNNJAX_INLINE Words load_table(const std::byte* at) { return repeat_16_bytes(at); }
  static BNNJAX_INLINE Floats look_up(Floats table, Words index) {
    return _mm256_permutevar_ps(table, __m256i(index));
  }
};

#include "../micro/all.h"
#include "x86_nibbles.h"

}  // namespace

#ifdef BNNJAX_VNNI
const Kernels kAvx2Vnni = kernels("avx2_vnni", {4, 1}, [](Request request) {
  return wants_byte_dots(request) ? byte_method(request) : kAvx2.method(request);
});
#else
const Kernels kAvx2 = kernels("avx2", {4, 2}, method_with_nibbles);
#endif

}  // namespace bnnjax
