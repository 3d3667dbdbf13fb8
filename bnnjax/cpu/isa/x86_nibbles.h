// Popcounts of many rows on x86 processors that have a byte shuffle but no vector popcount.
//
// A panel holds one nibble of weights per byte. The activation nibbles `a` and `b` of two rows pick
// one of 256 tables, `table[a][b][w] = 16 * popcount(a ^ w) + popcount(b ^ w)`, so one shuffle does
// eight products in every byte. Three such bytes add up without a carry between their halves.
// Byte `4 * lane + q` of a vector is column `q * kLanes + lane`, so that widening the sums by masks
// and shifts leaves them in order.

constexpr int kNibbles = kWordBits / 4, kNibbleColumns = 4 * kLanes;

using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

template <bool kXor>
struct NibbleTables {
  alignas(64) uint8_t counts[16 * 16 * 16] = {};
  constexpr NibbleTables() {
    for (int i = 0; i < 16 * 16 * 16; ++i) {
      const int a = i >> 8, b = i >> 4 & 15, w = i & 15;
      counts[i] =
          16 * __builtin_popcount(kXor ? a ^ w : a & w) + __builtin_popcount(kXor ? b ^ w : b & w);
    }
  }
};

// Each nibble fills both halves of a byte.
inline void stage_nibbles(const Pixels& in) {
  const bool dense = in.source_stride == 4 * in.steps && in.staged_stride == 2 * in.source_stride;
  const int64_t runs = dense ? 1 : in.count, bytes = 4 * in.steps * (dense ? in.count : 1);
  for (int64_t i = 0; i < runs; ++i) {
    const auto* __restrict from =
        reinterpret_cast<const uint8_t*>(in.source + i * in.source_stride);
    auto* __restrict to = reinterpret_cast<uint16_t*>(in.staged + i * in.staged_stride);
    for (int64_t b = 0; b < bytes; ++b) to[b] = ((from[b] | from[b] << 4) & 0x0F0F) * 0x11;
  }
}

template <int kVectors>
void unpack_nibbles(const Weights& weights, const Panel& panel, int64_t first_step, int64_t) {
  const Weights w = weights;
  Words* out = reinterpret_cast<Words*>(panel.data) + first_step * kNibbles * kVectors;
  for (int64_t word = 0; word < w.count; ++word, out += kNibbles * kVectors) {
    prefetch<4 * kVectors * kNibbleColumns, false>(w.words + word * w.word_stride, 4 * w.next);
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Words bytes[4];
      BNNJAX_UNROLL
      for (int q = 0; q < 4; ++q) {
        bytes[q] = load<Words>(w.words + word * w.word_stride + v * kNibbleColumns + q * kLanes);
      }
      transpose<4, 8>(bytes);
      BNNJAX_UNROLL
      for (int n = 0; n < kNibbles; ++n) {
        out[n * kVectors + v] = bytes[n / 2] >> n % 2 * 4 & 0x0F0F0F0F;
      }
    }
  }
}

// The counts of two rows, for up to seven words. Looked-up bytes are added to `whole` as they are,
// and to `shifted` four bits down, which spares masks. In each 16 bits, with bytes 0 and 1,
//
//   whole   = [second0 + 16 first0, second1 + 16 first1]
//   shifted = [first0 + 16 second1, first1]
//
// modulo 256, and that is solved from the last entry back.
struct PairCounts {
  Bytes whole, shifted;

  BNNJAX_INLINE void add(Bytes counts) {
    whole = in_register(whole + counts);
    shifted = in_register(shifted + Bytes(Halves(counts) >> 4));
  }

  // totals[row][byte] += that count
  BNNJAX_INLINE void add_to(Halves (&totals)[2][2]) const {
    const Halves first1 = Halves(shifted) >> 8;
    const Halves second1 = (Halves(whole) - (first1 << 12)) >> 8;
    const Halves first0 = (Halves(shifted) - (second1 << 4)) & 0xFF;
    const Halves second0 = (Halves(whole) - (first0 << 4)) & 0xFF;
    totals[0][0] += first0, totals[0][1] += first1;
    totals[1][0] += second0, totals[1][1] += second1;
  }
};

// The offsets of one word's tables. They pass through memory: a load is the cheapest extraction.
BNNJAX_INLINE void table_offsets(const std::byte* first, const std::byte* second,
                                 uint16_t (&offsets)[kNibbles]) {
  const __m128i both = _mm_unpacklo_epi8(_mm_loadu_si64(second), _mm_loadu_si64(first));
  store(offsets, both & _mm_set1_epi16(0x0FF0));
  asm("" : "+m"(offsets));
}

template <bool kXor, int kPairs, int kVectors>
BNNJAX_INLINE void add_word(const uint16_t (&offsets)[kPairs][kNibbles], const Words* w,
                            PairCounts (&counts)[kPairs][kVectors]) {
  static constexpr NibbleTables<kXor> kTables;
  Bytes three[kPairs][kVectors];
  BNNJAX_UNROLL
  for (int n = 0; n < kNibbles; ++n) {
    Words weights[kVectors];
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = in_register(*w++);
    BNNJAX_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      const Words table = repeat_16_bytes(kTables.counts + offsets[p][n]);
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Bytes found = Bytes(shuffle_bytes(table, weights[v]));
        three[p][v] = in_register(n % 3 ? three[p][v] + found : found);
        if (n % 3 == 2 || n == kNibbles - 1) counts[p][v].add(three[p][v]);
      }
    }
  }
}

// An odd row is paired with itself.
template <bool kXor, int kRows, int kVectors>
BNNJAX_INLINE void nibble_tile(const Block& block, const Panel& panel, int64_t row) {
  constexpr int kPairs = (kRows + 1) / 2;
  constexpr int kWordsPerByte = UINT8_MAX / kWordBits, kWordsPerHalf = UINT16_MAX / kWordBits;
  const std::byte* rows[2 * kPairs];
  BNNJAX_UNROLL
  for (int r = 0; r < 2 * kPairs; ++r) {
    rows[r] = block.staged + block.row_offsets[row + least(r, kRows - 1)];
  }
  const Words* w = reinterpret_cast<const Words*>(panel.data);
  for (int64_t first = 0; first < panel.steps; first += kWordsPerHalf) {
    const int64_t last = least(first + kWordsPerHalf, panel.steps);
    Halves totals[kPairs][kVectors][2][2];
    BNNJAX_UNROLL
    for (int i = 0; i < 4 * kPairs * kVectors; ++i) {
      totals[i / 4 / kVectors][i / 4 % kVectors][i / 2 % 2][i % 2] = Halves{};
    }
    for (int64_t word = first; word < last; word += kWordsPerByte) {
      const int64_t words = least(kWordsPerByte, last - word);
      uint16_t offsets[kWordsPerByte][kPairs][kNibbles];
      for (int64_t i = 0; i < words; ++i) {
        const int64_t at = panel.step_offsets[word + i];
        BNNJAX_UNROLL
        for (int p = 0; p < kPairs; ++p) {
          table_offsets(rows[2 * p] + at, rows[2 * p + 1] + at, offsets[i][p]);
        }
      }
      PairCounts counts[kPairs][kVectors] = {};
#pragma GCC unroll 1
      for (int64_t i = 0; i < words; ++i, w += kNibbles * kVectors) {
        add_word<kXor>(offsets[i], w, counts);
      }
      BNNJAX_UNROLL
      for (int i = 0; i < kPairs * kVectors; ++i) {
        const PairCounts& pair = counts[i / kVectors][i % kVectors];
        PairCounts{in_register(pair.whole), in_register(pair.shifted)}.add_to(
            totals[i / kVectors][i % kVectors]);
      }
    }
    BNNJAX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      BNNJAX_UNROLL
      for (int i = 0; i < 4 * kVectors; ++i) {
        const Words halves = Words(totals[r / 2][i / 4][r % 2][i % 2]);
        write_sums(block.sums + (row + r) * block.sums_stride + i * kLanes,
                   i & 2 ? halves >> 16 : halves & 0xFFFF, block.multiplier,
                   block.accumulate || first > 0);
      }
    }
  }
}

constexpr int kNibbleRows = kRegisters / 4;

template <bool kXor, int kVectors>
void multiply_nibbles(const Block& block_in, const Panel& panel_in) {
  const Block block = block_in;
  const Panel panel = panel_in;
  int64_t row = 0;
  for (; row + kNibbleRows <= block.rows; row += kNibbleRows) {
    nibble_tile<kXor, kNibbleRows, kVectors>(block, panel, row);
  }
  for (; row + 2 <= block.rows; row += 2) nibble_tile<kXor, 2, kVectors>(block, panel, row);
  if (row < block.rows) nibble_tile<kXor, 1, kVectors>(block, panel, row);
}

template <bool kXor>
Method nibble_method(Form form) {
  constexpr int kWide = kStripColumns / kNibbleColumns;  // a tile is as wide as its panel
  const bool wide = form == Form::kWidePanel;
  Method method = {};
  method.steps_per_word = 1;
  method.step_bytes = method.panel_bytes = kNibbles;
  method.tile_rows = kNibbleRows;
  method.tile_columns = (wide ? kWide : 1) * kNibbleColumns;
  method.steps_for = steps_for<Popcounts<kXor>>;
  method.stage = stage_nibbles;
  method.unpack = wide ? unpack_nibbles<kWide> : unpack_nibbles<1>;
  method.multiply = wide ? multiply_nibbles<kXor, kWide> : multiply_nibbles<kXor, 1>;
  return method;
}

template <class = void>
Method method_with_nibbles(Request request) {
  if (request.form == Form::kStream || !wants_popcounts(request)) return any_method(request);
  // One AVX-512 vector of nibbles is wider than a narrow panel.
  if (request.form == Form::kNarrowPanel && kNibbleColumns > kStripColumns / 2) {
    return kAvx2.method(request);
  }
  return request.arithmetic == Arithmetic::kXor ? nibble_method<true>(request.form)
                                                : nibble_method<false>(request.form);
}
