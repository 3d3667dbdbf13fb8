// Popcounts of many rows for an instruction set that has a byte shuffle but no vector popcount.
//
// A panel holds one nibble of weights per byte. An activation nibble `a` picks one of 16 tables,
// `table[a][w] = popcount(a ^ w)`, so one shuffle and one add do four products in every byte: four
// times fewer instructions than counting bits. Byte `4 * lane + q` of a vector is column
// `q * kLanes + lane`, so that widening the sums by masks and shifts leaves them in order.

constexpr int kNibbles = kWordBits / 4, kNibbleColumns = 4 * kLanes;

template <bool kXor>
struct NibbleTables {
  alignas(64) uint8_t counts[16 * 16] = {};
  constexpr NibbleTables() {
    for (int a = 0; a < 16; ++a) {
      for (int w = 0; w < 16; ++w) counts[16 * a + w] = __builtin_popcount(kXor ? a ^ w : a & w);
    }
  }
};

// Each nibble becomes a byte: its table's offset.
void stage_nibbles(const Pixels& in) {
  const bool dense = in.source_stride == 4 * in.steps && in.staged_stride == 2 * in.source_stride;
  const int64_t runs = dense ? 1 : in.count, bytes = 4 * in.steps * (dense ? in.count : 1);
  for (int64_t i = 0; i < runs; ++i) {
    const auto* __restrict from =
        reinterpret_cast<const uint8_t*>(in.source + i * in.source_stride);
    auto* __restrict to = reinterpret_cast<uint16_t*>(in.staged + i * in.staged_stride);
    for (int64_t b = 0; b < bytes; ++b) to[b] = (from[b] << 4 | from[b] << 8) & 0xF0F0;
  }
}

template <int kVectors>
void unpack_nibbles(const Weights& weights, const Panel& panel, int64_t first_step, int64_t) {
  const Weights w = weights;
  Words* out = reinterpret_cast<Words*>(panel.data) + first_step * kNibbles * kVectors;
  for (int64_t word = 0; word < w.count; ++word, out += kNibbles * kVectors) {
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

template <bool kXor, int kRows, int kVectors>
BNNJAX_INLINE void nibble_tile(const Block& block, const Panel& panel, int64_t row) {
  static constexpr NibbleTables<kXor> kTables;
  constexpr int kWordsPerByte = UINT8_MAX / kWordBits, kWordsPerHalf = UINT16_MAX / kWordBits;
  const std::byte* rows[kRows];
  BNNJAX_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = block.staged + block.row_offsets[row + r];
  const Words* w = reinterpret_cast<const Words*>(panel.data);
  for (int64_t first = 0; first < panel.steps; first += kWordsPerHalf) {
    const int64_t last = least(first + kWordsPerHalf, panel.steps);
    Words even[kRows][kVectors] = {}, odd[kRows][kVectors] = {};
    for (int64_t word = first; word < last;) {
      Words counts[kRows][kVectors] = {};
      for (const int64_t end = least(word + kWordsPerByte, last); word < end; ++word) {
        const int64_t at = panel.step_offsets[word];
        BNNJAX_UNROLL
        for (int n = 0; n < kNibbles; ++n) {
          Words weights[kVectors];
          BNNJAX_UNROLL
          for (int v = 0; v < kVectors; ++v) weights[v] = in_register(*w++);
          BNNJAX_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Words table = load_twice(kTables.counts + uint8_t(rows[r][at + n]));
            BNNJAX_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              counts[r][v] = in_register(counts[r][v] + shuffle_bytes(table, weights[v]));
            }
          }
        }
      }
      BNNJAX_UNROLL
      for (int r = 0; r < kRows; ++r) {
        BNNJAX_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          even[r][v] += counts[r][v] & 0x00FF00FF;
          odd[r][v] += Words(Halves(counts[r][v]) >> 8);
        }
      }
    }
    BNNJAX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      BNNJAX_UNROLL
      for (int i = 0; i < 4 * kVectors; ++i) {
        const Words halves = i % 2 ? odd[r][i / 4] : even[r][i / 4];
        write_sums(block.sums + (row + r) * block.sums_stride + i * kLanes,
                   i & 2 ? halves >> 16 : halves & 0xFFFF, block.multiplier,
                   block.accumulate || first > 0);
      }
    }
  }
}

constexpr int kNibbleRows = 4;

template <bool kXor, int kVectors>
void multiply_nibbles(const Block& block_in, const Panel& panel_in) {
  const Block block = block_in;
  const Panel panel = panel_in;
  int64_t row = 0;
  for (; row + kNibbleRows <= block.rows; row += kNibbleRows) {
    nibble_tile<kXor, kNibbleRows, kVectors>(block, panel, row);
  }
  for (; row < block.rows; ++row) nibble_tile<kXor, 1, kVectors>(block, panel, row);
}

template <bool kXor>
Method nibble_method(Form form) {
  static_assert(2 * kNibbleColumns == kStripColumns, "a tile is as wide as its panel");
  const bool wide = form == Form::kWidePanel;
  Method method = {};
  method.steps_per_word = 1;
  method.step_bytes = method.panel_bytes = kNibbles;
  method.tile_rows = kNibbleRows;
  method.tile_columns = (wide ? 2 : 1) * kNibbleColumns;
  method.steps_for = steps_for<Popcounts<kXor>>;
  method.stage = stage_nibbles;
  method.unpack = wide ? unpack_nibbles<2> : unpack_nibbles<1>;
  method.multiply = wide ? multiply_nibbles<kXor, 2> : multiply_nibbles<kXor, 1>;
  return method;
}
