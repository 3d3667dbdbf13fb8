// Stands in for the compiler's header, so that the AVX-512 kernels can be tested on any x86.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// Older SIMDe gives this alias the wrong number of arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#ifndef _mm512_maskz_cvtph_ps  // older SIMDe lacks it
inline __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i halves) {
  __m128i parts[2];
  __builtin_memcpy(parts, &halves, sizeof parts);
  const __m256 floats[] = {_mm256_cvtph_ps(parts[0]), _mm256_cvtph_ps(parts[1])};
  __m512 all;
  __builtin_memcpy(&all, floats, sizeof all);
  return _mm512_maskz_mov_ps(mask, all);
}
#endif
