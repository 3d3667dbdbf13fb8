// Products by table look-up, for x86 processors that have a byte shuffle but no vector popcount.
//
// Each byte of a vector holds one nibble of a column's weights, and indexes a table that belongs to
// four activations. Byte `4 * lane + q` is column `q * kLanes + lane`, so that widening the sums by
// masks and shifts leaves them in order.

constexpr int kNibbles = kWordBits / 4, kNibbleColumns = 4 * kLanes;

using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

// One word of kNibbleColumns columns.
BNNJAX_INLINE void load_bytes(const uint32_t* words, Words (&bytes)[4]) {
  static constexpr uint8_t kByPlace[] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  BNNJAX_UNROLL
  for (int q = 0; q < 4; ++q) {
    bytes[q] = shuffle_bytes(load<Words>(words + q * kLanes), repeat_16_bytes(kByPlace));
  }
  interleave_bytes(bytes[0], bytes[2]), interleave_bytes(bytes[1], bytes[3]);
  interleave_bytes(bytes[0], bytes[1]), interleave_bytes(bytes[2], bytes[3]);
}

BNNJAX_INLINE Words nibble_of(const Words (&bytes)[4], int nibble) {
  return bytes[nibble / 2] >> nibble % 2 * 4 & 0x0F0F0F0F;
}

// Fills a panel as [word][nibble][vector], and calls `visit(v, nibbles)` for each word's.
template <int kVectors, class Visit>
BNNJAX_INLINE void unpack_nibbles(const Weights w, const Panel& panel, int64_t first_step,
                                  Visit visit) {
  Words* out = reinterpret_cast<Words*>(panel.data) + first_step * kNibbles * kVectors;
  for (int64_t word = 0; word < w.count; ++word, out += kNibbles * kVectors) {
    const uint32_t* const words = w.words + word * w.word_stride;
    prefetch<4 * kVectors * kNibbleColumns, false>(words, 4 * w.next);
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Words bytes[4], nibbles[kNibbles];
      load_bytes(words + v * kNibbleColumns, bytes);
      BNNJAX_UNROLL
      for (int n = 0; n < kNibbles; ++n) out[n * kVectors + v] = nibbles[n] = nibble_of(bytes, n);
      visit(v, nibbles);
    }
  }
}

// Looks up `count` nibbles, whose entries must add up within a byte, and adds that to the sums.
// `table(r, n)` is an address, and `nibble(n, v)` a vector.
template <int kRows, int kVectors, class Sums, class Table, class Nibble>
BNNJAX_INLINE void add_nibbles(Sums (&sums)[kRows][kVectors], int first, int count, Table table,
                               Nibble nibble) {
  Bytes group[kRows][kVectors] = {};
  BNNJAX_UNROLL
  for (int n = first; n < first + count; ++n) {
    Words weights[kVectors];
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = in_register(nibble(n, v));
    BNNJAX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words entries = repeat_16_bytes(table(r, n));
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        group[r][v] = in_register(group[r][v] + Bytes(shuffle_bytes(entries, weights[v])));
      }
    }
  }
  BNNJAX_EACH(sums[r][v].add(group[r][v]));
}

#include "x86_nibble_counts.h"
#include "x86_nibble_sums.h"

template <class = void>
Method method_with_nibbles(Request request) {
  const bool counts = wants_popcounts(request) && request.form != Form::kStream &&
                      request.taps <= kMostCountedWords;
  if (!counts && request.arithmetic != Arithmetic::kSmallBytes) return any_method(request);
  // One AVX-512 vector of nibbles is wider than a narrow panel.
  if (request.form == Form::kNarrowPanel && kNibbleColumns > kStripColumns / 2) {
    return kAvx2.method(request);
  }
  if (!counts) return nibble_sum_method(request.form);
  return request.arithmetic == Arithmetic::kXor ? nibble_count_method<true>(request.form)
                                                : nibble_count_method<false>(request.form);
}
