// Popcounts of many rows, by the look-ups of x86_nibbles.h.
//
// A nibble's count runs from 0 to 4, but part of it belongs to the row alone, and part to the
// column. What is left for the table runs from 0 to 2:
//
//   popcount(a ^ w) = 2 * entry + parity(a)        - parity(w)
//   popcount(a & w) =     entry + popcount(a) / 2  - popcount(~w) / 2
//
// The nibbles of two rows pick one of 256 tables, with an entry for each row in the halves of its
// bytes. So one shuffle does eight products in every byte, and seven add up without a carry.

template <bool kXor>
struct CountTables {
  static constexpr int kFactor = kXor ? 2 : 1;
  alignas(64) uint8_t pairs[16 * 16 * 16] = {}, of_column[16] = {};

  constexpr CountTables() {
    for (int w = 0; w < 16; ++w) {
      of_column[w] = kXor ? __builtin_parity(w) : (4 - __builtin_popcount(w)) / 2;
    }
    for (int i = 0; i < 16 * 16 * 16; ++i) {
      pairs[i] = 16 * entry(i >> 8, i & 15) + entry(i >> 4 & 15, i & 15);
    }
  }

  constexpr int entry(int a, int w) const {
    return (__builtin_popcount(kXor ? a ^ w : a & w) - of_row(a) + of_column[w]) / kFactor;
  }

  // Summed over the nibbles of two words.
  static constexpr int of_row(uint64_t words) {
    const uint64_t folded = words ^ words >> 2;
    const int odd = __builtin_popcountll((folded ^ folded >> 1) & 0x1111111111111111);
    return kXor ? odd : (__builtin_popcountll(words) - odd) / 2;
  }
};

template <bool kXor>
constexpr CountTables<kXor> kCountTables;

// A nibble is staged as 16 times its value, in 16 bits.
constexpr int kStagedWordBytes = 2 * kNibbles;

inline void stage_nibbles(const Pixels& in) {
  const bool dense = in.source_stride == 4 * in.steps && in.staged_stride == 4 * in.source_stride;
  const int64_t runs = dense ? 1 : in.count, bytes = 4 * in.steps * (dense ? in.count : 1);
  const auto staged = [](auto byte) { return (byte << 4 | byte << 16) & 0x00F000F0; };
  for (int64_t i = 0; i < runs; ++i) {
    const auto* const from = reinterpret_cast<const uint8_t*>(in.source + i * in.source_stride);
    auto* const to = reinterpret_cast<uint32_t*>(in.staged + i * in.staged_stride);
    int64_t b = 0;
    for (; b + 8 <= bytes; b += 8) {
      store(to + b, staged(WordSteps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from + b)))));
    }
    if (b < bytes)
      store(to + b, staged(HalfSteps(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(load<int>(from + b))))));
  }
}

template <bool kXor>
void sum_row_terms(const Pixels& pixels, uint32_t* sums) {
  const Pixels in = pixels;
  for (int64_t i = 0; i < in.count; ++i) {
    const std::byte *at = in.source + i * in.source_stride, *const end = at + in.steps / 2 * 8;
    uint32_t sum = 0;
#pragma GCC unroll 1
    for (; at != end; at += 8) sum += CountTables<kXor>::of_row(load<uint64_t>(at));
    sums[i] = in.steps % 2 ? sum + CountTables<kXor>::of_row(load<uint32_t>(at)) : sum;
  }
}

// Writes the offsets of each pair's tables, for its whole window. An odd row is paired with itself.
inline void pair_rows(const Block& block_in, const Panel& panel, std::byte* to) {
  using TwoWords = uint16_t __attribute__((vector_size(kPairingSlack)));
  const Block block = block_in;
  const int64_t *const offsets = panel.step_offsets, steps = panel.steps;
  int64_t span = 1;  // the steps that lie side by side, as those of a window's row do
  while (span < steps && offsets[span] == offsets[0] + span * kStagedWordBytes) ++span;
  const int64_t bytes = span * kStagedWordBytes;
  for (int64_t row = 0; row < block.rows; row += 2) {
    const std::byte* const first = block.staged + block.row_offsets[row];
    const std::byte* const second =
        block.staged + block.row_offsets[least(row + 1, block.rows - 1)];
    for (int64_t step = 0; step < steps; step += span, to += bytes) {
      const std::byte *const a = first + offsets[step], *const b = second + offsets[step];
#pragma GCC unroll 1
      for (int64_t i = 0; i < bytes; i += sizeof(TwoWords)) {
        store(to + i, load<TwoWords>(a + i) << 4 | load<TwoWords>(b + i));
      }
    }
  }
}

// The columns' terms follow the panel, as [vector][even or odd byte].
BNNJAX_INLINE Halves* column_terms(const Panel& panel) {
  return reinterpret_cast<Halves*>(panel.data + kNibbles * panel.steps * panel.columns);
}

template <bool kXor, int kVectors>
void unpack_for_counts(const Weights& w, const Panel& panel, int64_t first_step, int64_t) {
  Halves terms[2 * kVectors] = {};
  const Words table = repeat_16_bytes(kCountTables<kXor>.of_column);
  unpack_nibbles<kVectors>(w, panel, first_step,
                           [&](int v, const Words(&nibbles)[kNibbles]) BNNJAX_INLINE_LAMBDA {
                             Halves sum = {};
                             BNNJAX_UNROLL
                             for (const Words nibble : nibbles)
                               sum += Halves(shuffle_bytes(table, nibble));
                             terms[2 * v] += sum & 0xFF, terms[2 * v + 1] += sum >> 8;
                           });
  Halves* const totals = column_terms(panel);
  for (int i = 0; i < 2 * kVectors; ++i) totals[i] = first_step ? totals[i] + terms[i] : terms[i];
}

// The entries of two rows. Looked-up bytes are added to `whole` as they are, and to `shifted` four
// bits down, which spares masks. In each 16 bits, with bytes 0 and 1 and modulo 256,
//
//   whole   = [second0 + 16 first0, second1 + 16 first1]
//   shifted = [first0 + 16 second1, first1]
//
// So the low half of each byte is right, and that is all that it takes to clear the others.
struct PairCounts {
  Bytes whole, shifted;

  BNNJAX_INLINE void add(Bytes entries) {
    whole = in_register(whole + entries);
    shifted = in_register(shifted + Bytes(Halves(entries) >> 4));
  }
  BNNJAX_INLINE Halves first() const { return Halves(shifted - Bytes(Halves(whole) >> 4 & 0xF0)); }
  BNNJAX_INLINE Halves second() const {
    return Halves(whole - Bytes(Halves(shifted) << 4 & 0xF0F0));
  }
};

// Sums of vectors of bytes, in 16 bits. `both` wraps around, and saves a mask in each addition.
struct ByteTotals {
  Halves both, odd;

  BNNJAX_INLINE void add(Bytes bytes) {
    both = in_register(both + Halves(bytes));
    odd = in_register(odd + (Halves(bytes) >> 8));
  }
  BNNJAX_INLINE Halves even() const { return both - (odd << 8); }
};

constexpr int kGroupNibbles = 7;                          // whose entries fit half a byte
constexpr int kPieceNibbles = 18 * kGroupNibbles;         // whose entries fit a byte
constexpr int kMostCountedWords = INT16_MAX / kWordBits;  // in a panel
constexpr int kCountRows = kRegisters / 4;

// Adds a piece of the depth, from nibble `first` on, to the totals of these pairs' rows.
template <bool kXor, int kPairs, int kVectors>
BNNJAX_INLINE void count_piece(const uint16_t* offsets, const Panel& panel, int64_t first,
                               ByteTotals (*totals)[kVectors]) {
  const int64_t nibbles = panel.steps * kNibbles;
  const uint16_t *offset = offsets + first, *const end =
                                                offsets + least(first + kPieceNibbles, nibbles);
  BNNJAX_UNROLL
  for (int p = 0; p < kPairs; ++p) {
    prefetch<2 * kPieceNibbles, true>(offset, 2 * (kPairs + p) * nibbles);
  }
  PairCounts counts[kPairs][kVectors] = {};
  const Words* w = reinterpret_cast<const Words*>(panel.data) + first * kVectors;
  const auto add = [&](int count) BNNJAX_INLINE_LAMBDA {
    add_nibbles(
        counts, 0, count,
        [&](int p, int n)
            BNNJAX_INLINE_LAMBDA { return kCountTables<kXor>.pairs + (offset + p * nibbles)[n]; },
        [&](int n, int v) BNNJAX_INLINE_LAMBDA { return w[n * kVectors + v]; });
    offset += count, w += count * kVectors;
  };
#pragma GCC unroll 1
  while (offset <= end - kGroupNibbles) add(kGroupNibbles);
  if (end - offset >= 4) add(4);
  if (end - offset >= 2) add(2);
  if (offset != end) add(1);
  const auto finish = [&](bool is_first) BNNJAX_INLINE_LAMBDA {
    for_tile<2 * kPairs, kVectors>([&](int r, int v) BNNJAX_INLINE_LAMBDA {
      const Halves bytes = r % 2 ? counts[r / 2][v].second() : counts[r / 2][v].first();
      is_first ? void(totals[r][v] = {bytes, bytes >> 8}) : totals[r][v].add(Bytes(bytes));
    });
  };
  first ? finish(false) : finish(true);
}

template <bool kXor, int kVectors>
BNNJAX_INLINE void write_counts(const Block& block, const Panel& panel,
                                const ByteTotals (*totals)[kVectors], bool accumulate) {
  const uint32_t factor = block.multiplier & 0xFFFF;
  Halves terms[2 * kVectors];
  BNNJAX_UNROLL
  for (int i = 0; i < 2 * kVectors; ++i) terms[i] = column_terms(panel)[i];
  for (int64_t r = 0; r < block.rows; ++r) {
    BNNJAX_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i) {
      const Halves entries = i % 2 ? totals[r][i / 2].odd : totals[r][i / 2].even();
      const Words counts = Words(entries * CountTables<kXor>::kFactor - terms[i]);
      uint32_t* const to = block.sums + r * block.sums_stride + (i / 2 * 4 + i % 2) * kLanes;
      add_or_store(to, pair_dots(counts, splat(factor)), accumulate);
      add_or_store(to + 2 * kLanes, pair_dots(counts, splat(factor << 16)), accumulate);
    }
  }
}

// A piece of the panel stays in the L1 cache while all rows pass it.
template <bool kXor, int kVectors>
void multiply_counts(const Block& block_in, const Panel& panel_in) {
  const Block block = block_in;
  const Panel panel = panel_in;
  const int64_t nibbles = panel.steps * kNibbles;
  const auto* const offsets = reinterpret_cast<const uint16_t*>(block.staged);
  ByteTotals totals[kPairedRows][kVectors];
  for (int64_t first = 0; first < nibbles; first += kPieceNibbles) {
    int64_t r = 0;
    for (; r + kCountRows - 1 <= block.rows; r += kCountRows) {
      count_piece<kXor, kCountRows / 2>(offsets + r / 2 * nibbles, panel, first, totals + r);
    }
    for (; r < block.rows; r += 2) {
      count_piece<kXor, 1>(offsets + r / 2 * nibbles, panel, first, totals + r);
    }
  }
  block.accumulate ? write_counts<kXor>(block, panel, totals, true)
                   : write_counts<kXor>(block, panel, totals, false);
}

template <bool kXor>
Method nibble_count_method(Form form) {
  constexpr int kWide = kStripColumns / kNibbleColumns;  // a tile is as wide as its panel
  const bool wide = form == Form::kWidePanel;
  Method method = {};
  method.steps_per_word = 1;
  method.step_bytes = kStagedWordBytes;
  method.panel_bytes = kNibbles;
  method.tile_rows = kCountRows;
  method.tile_columns = (wide ? kWide : 1) * kNibbleColumns;
  method.has_column_terms = true;
  method.steps_for = steps_for<Popcounts<kXor>>;
  method.stage = stage_nibbles;
  method.sum_pixels = sum_row_terms<kXor>;
  method.pair_rows = pair_rows;
  method.unpack = wide ? unpack_for_counts<kXor, kWide> : unpack_for_counts<kXor, 1>;
  method.multiply = wide ? multiply_counts<kXor, kWide> : multiply_counts<kXor, 1>;
  return method;
}
