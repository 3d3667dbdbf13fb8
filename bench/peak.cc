// The inner loop of the 1-bit matmul with nothing around it: registers only, no loads or stores.
// Each function does `products` one-bit products, in independent chains.
#include <immintrin.h>

#include <cstdint>

#define OPAQUE(vector) asm volatile("" : "+v"(vector))

// xor, popcount and add: 512 products.
extern "C" __attribute__((target("avx512f,avx512vpopcntdq"))) void peak_avx512(int64_t products) {
  __m512i rows[4] = {}, columns[4] = {}, sums[16] = {};
  for (; products > 0; products -= 16 * 512) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      OPAQUE(rows[i]);
      OPAQUE(columns[i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      sums[i] = _mm512_add_epi32(sums[i], _mm512_popcnt_epi32(rows[i / 4] ^ columns[i % 4]));
      OPAQUE(sums[i]);
    }
  }
}

// AVX2 has no vector popcount. A table look-up and an add: 128 products.
extern "C" __attribute__((target("avx2"))) void peak_avx2(int64_t products) {
  __m256i tables[4] = {}, columns[2] = {}, sums[8] = {};
  for (; products > 0; products -= 8 * 128) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      OPAQUE(tables[i]);
      OPAQUE(columns[i % 2]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      sums[i] = _mm256_add_epi8(sums[i], _mm256_shuffle_epi8(tables[i / 2], columns[i % 2]));
      OPAQUE(sums[i]);
    }
  }
}
