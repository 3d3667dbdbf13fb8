// AVX-512 with VPOPCNTDQ and VNNI: Ice Lake, Zen 4 and later.
#include <immintrin.h>

#include "../kernels.h"

namespace bnnjax {
namespace {

constexpr int kLanes = 16, kRegisters = 32;
#include "../micro/vectors.h"

template <class Vector>
BNNJAX_INLINE Vector in_register(Vector v) {
#ifdef __AVX512F__  // the tests also build this file on emulated intrinsics
  asm("" : "+v"(v));
#endif
  return v;
}

constexpr int64_t kMostCountSteps = kUnlimited;

BNNJAX_INLINE Words count_bits(Words v) { return Words(_mm512_popcnt_epi32(__m512i(v))); }
BNNJAX_INLINE Words total_count(Words v) { return v; }

using Dots = Ints;

BNNJAX_INLINE Dots add_dots(Dots sum, Words a, Words w) {
  return Dots(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(a)));
}

BNNJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
}

BNNJAX_INLINE uint32_t lane_bits(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }

struct Tables {
  static constexpr int kIndexBits = 4;
  static BNNJAX_INLINE Words load_table(const std::byte* at) { return load<Words>(at); }
  static BNNJAX_INLINE Floats look_up(Floats table, Words index) {
    return Floats(_mm512_maskz_permutexvar_ps(0xFFFF, __m512i(index), __m512(table)));
  }
};

#include "../micro/all.h"

}  // namespace

const Kernels kAvx512 = kernels("avx512", 4);

}  // namespace bnnjax
