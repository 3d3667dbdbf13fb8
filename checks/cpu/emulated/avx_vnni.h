// Replaces AVX-VNNI's byte dot product, so that its kernels can be tested on any x86 with AVX2.
#include <immintrin.h>

inline __m256i emulated_dpbusd(__m256i sums, __m256i codes, __m256i bytes) {
  __v8su lanes = __v8su(sums);
  for (int i = 0; i < 32; ++i) lanes[i / 4] += __v32qu(codes)[i] * __v32qs(bytes)[i];
  return __m256i(lanes);
}

#define _mm256_dpbusd_avx_epi32 emulated_dpbusd
