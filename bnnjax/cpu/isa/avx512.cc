// AVX-512, built three times. Each build holds only what it does better than the one before:
//
//   plain                          everything            Skylake
//   BNNJAX_VNNI                    byte dot products     Cascade Lake
//   BNNJAX_VNNI, BNNJAX_VPOPCNTDQ  popcounts             Ice Lake, Zen 4 and later
#include <immintrin.h>

#include "../kernels.h"

namespace bnnjax {
namespace {

constexpr int kLanes = 16, kRegisters = 32;
#ifdef __AVX512F__  // the tests also build this file on emulated intrinsics
#define BNNJAX_HAS_MASKS
#endif
#include "../micro/vectors.h"

template <class Vector>
BNNJAX_INLINE Vector in_register(Vector v) {
#ifdef __AVX512F__
  asm("" : "+v"(v));
#endif
  return v;
}

BNNJAX_INLINE Words repeat_16_bytes(const void* at) {
  return Words(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(at)));
}

BNNJAX_INLINE Words shuffle_bytes(Words table, Words index) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

BNNJAX_INLINE void interleave_bytes(Words& low, Words& high) {
  const __m512i a = __m512i(low), b = __m512i(high);
  low = Words(_mm512_unpacklo_epi8(a, b)), high = Words(_mm512_unpackhi_epi8(a, b));
}

BNNJAX_INLINE LaneBytes low_bytes(Ints v) { return __builtin_convertvector(v, LaneBytes); }

BNNJAX_INLINE Words add_halves(Shorts v) {
  return Words(_mm512_madd_epi16(__m512i(v), _mm512_set1_epi16(1)));
}

#ifdef BNNJAX_VPOPCNTDQ
constexpr int64_t kMostCountSteps = kUnlimited;

BNNJAX_INLINE Words count_bits(Words v) { return Words(_mm512_popcnt_epi32(__m512i(v))); }
BNNJAX_INLINE Words total_count(Words v) { return v; }
#else
#include "x86_counts.h"

BNNJAX_INLINE Words total_count(Words v) {
  return add_halves(Shorts(_mm512_maddubs_epi16(__m512i(v), _mm512_set1_epi8(1))));
}
#endif

#ifdef BNNJAX_VNNI
using Dots = Ints;
constexpr int kDotBits = 8;

BNNJAX_INLINE Dots add_dots(Dots sum, Words a, Words w) {
  return Dots(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(a)));
}

BNNJAX_INLINE Words total_dots(Dots sum) { return Words(sum); }
#else
using Dots = Shorts;
constexpr int kDotBits = 7;  // wider codes could saturate a 16-bit pair of products

BNNJAX_INLINE Dots add_dots(Dots sum, Words a, Words w) {
  return sum + Shorts(_mm512_maddubs_epi16(__m512i(w), __m512i(a)));
}

BNNJAX_INLINE Words total_dots(Dots sum) { return add_halves(sum); }
#endif

BNNJAX_INLINE Words pair_dots(Words a, Words w) {
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(w)));
}

BNNJAX_INLINE Floats load_float16(const void* at) {
  return Floats(_mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(at)));
}

BNNJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
}

// The instruction overwrites its first operand, and callers have no more use for `b`.
#define BNNJAX_HAS_SELECT_BITS
BNNJAX_INLINE Words select_bits(Words mask, Words a, Words b) {
  return Words(_mm512_ternarylogic_epi32(__m512i(b), __m512i(a), __m512i(mask), 0xD8));
}

BNNJAX_INLINE uint32_t lane_bits(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }

#define BNNJAX_HAS_PLANE_WORD
BNNJAX_INLINE uint32_t plane_word(const uint8_t* codes, int plane) {
  return _mm256_movemask_epi8(_mm256_slli_epi32(load<__m256i>(codes), 7 - plane));
}

struct Tables {
  static constexpr int kIndexBits = 4;
  static BNNJAX_INLINE Words load_table(const std::byte* at) { return load<Words>(at); }
  static BNNJAX_INLINE Floats look_up(Floats table, Words index) {
    return Floats(_mm512_maskz_permutexvar_ps(0xFFFF, __m512i(index), __m512(table)));
  }
};

#include "../micro/all.h"
#include "avx512_lookups.h"
#include "avx512_pairs.h"
#include "x86_nibbles.h"

}  // namespace

#if defined(BNNJAX_VPOPCNTDQ)
const Kernels kAvx512 = kernels("avx512", {4, 0}, [](Request request) {
  return wants_popcounts(request) ? method_with_pairs(request) : kAvx512Vnni.method(request);
});
#elif defined(BNNJAX_VNNI)
const Kernels kAvx512Vnni = kernels("avx512_vnni", {4, 1}, [](Request request) {
  return wants_byte_dots(request) ? byte_method(request) : kAvx512Bw.method(request);
});
#else
const Kernels kAvx512Bw = kernels("avx512bw", {4, 2}, [](Request request) {
  if (wants_byte_dots(request) && request.weight_planes == 1 && request.form == Form::kStream) {
    return request.is_scaled ? stream_method<ByteLookups, true>()
                             : stream_method<ByteLookups, false>();
  }
  return method_with_nibbles(request);
});
#endif

}  // namespace bnnjax
