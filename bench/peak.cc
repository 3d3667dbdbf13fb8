// The inner loop of the 1-bit matmul with nothing around it: registers only, no loads or stores.
// Each function does `products` one-bit products, in independent chains.
#include <immintrin.h>

#include <cstdint>

#define OPAQUE(vector) asm volatile("" : "+v"(vector))

// xor, popcount and add: 512 products.
extern "C" __attribute__((target("avx512f,avx512vpopcntdq"))) void peak_avx512(int64_t products) {
  __m512i rows[4] = {}, columns[4] = {};
  __v16su sums[16] = {};
  for (; products > 0; products -= 16 * 512) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      OPAQUE(rows[i]);
      OPAQUE(columns[i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      sums[i] += __v16su(_mm512_popcnt_epi32(rows[i / 4] ^ columns[i % 4]));
      OPAQUE(sums[i]);
    }
  }
}

// What the kernel does instead: xor, majority, popcount and add, for 1,024 products.
extern "C" __attribute__((target("avx512f,avx512vpopcntdq"))) void peak_pairs(int64_t products) {
  __m512i rows[4] = {}, columns[4] = {};
  __v16su sums[16] = {};
  for (; products > 0; products -= 16 * 1024) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      OPAQUE(rows[i]);
      OPAQUE(columns[i]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      __m512i &row = rows[i / 4], &column = columns[i % 4], differing = row ^ column;
      OPAQUE(differing);
      differing = _mm512_ternarylogic_epi32(differing, row, column, 0xB2);
      sums[i] += __v16su(_mm512_popcnt_epi32(differing));
      OPAQUE(sums[i]);
    }
  }
}

// AVX2 has no vector popcount. Its kernel does seven nibbles of two rows by 32 columns, 1,792
// products, with seven table look-ups, eight adds and a shift.
extern "C" __attribute__((target("avx2"))) void peak_avx2(int64_t products) {
  __m256i table = {}, columns = {};
  __v32qu whole[4] = {}, shifted[4] = {}, seven[4] = {};
  for (; products > 0; products -= 4 * 1792) {
#pragma GCC unroll 28
    for (int step = 0; step < 28; ++step) {
      const int nibble = step / 4, i = step % 4;
      OPAQUE(table);
      OPAQUE(columns);
      const __v32qu found = __v32qu(_mm256_shuffle_epi8(table, columns));
      seven[i] = nibble ? seven[i] + found : found;
      OPAQUE(seven[i]);
      if (nibble == 6) {
        whole[i] += seven[i];
        shifted[i] += __v32qu(__v16hu(seven[i]) >> 4);
        OPAQUE(whole[i]);
        OPAQUE(shifted[i]);
      }
    }
  }
}
