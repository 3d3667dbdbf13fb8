// Xor-popcounts of many rows, with one popcount for every two words.
//
// Take two words of activations and of weights, with x1 = a1 ^ w1 and x2 = a2 ^ w2, and let
// a12 = a1 ^ a2 and w12 = w1 ^ w2. A full adder on x1, x2 and w12 gives, in each bit,
//
//   x1 + x2 + w12 = 2 * majority(x1, x2, w12) + a12.
//
// The popcount of w12 belongs to the column and that of a12 to the row, as in Winograd's inner
// product, so only the majority is counted for each result. It is x1 where a12 equals w12, because
// x2 then equals x1, and w12 elsewhere. That makes four instructions in place of six.
//
// Rows are staged as (a1, a12), and the panel holds (w1, w12). The counts of w12 follow the panel.

inline void stage_pairs(const Pixels& in) {
  const bool dense = in.source_stride == 4 * in.steps && in.staged_stride == in.source_stride;
  const int64_t runs = dense ? 1 : in.count, words = in.steps * (dense ? in.count : 1);
  using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));
  for (int64_t i = 0; i < runs; ++i) {
    const std::byte* const from = in.source + i * in.source_stride;
    std::byte* const to = in.staged + i * in.staged_stride;
    for (int64_t word = 0; word < words; word += kLanes) {
      const Pairs pairs = Pairs(load_first(from + 4 * word, words - word));
      store_first(to + 4 * word, Words(pairs ^ pairs << kWordBits), words - word);
    }
  }
}

BNNJAX_INLINE Words* column_counts(const Panel& panel) {
  return reinterpret_cast<Words*>(panel.data + 4 * panel.steps * panel.columns);
}

// A tile is as wide as its panel.
template <int kVectors>
void unpack_pairs(const Weights& weights, const Panel& panel, int64_t first_step, int64_t) {
  const Weights w = weights;
  Words *out = reinterpret_cast<Words*>(panel.data) + first_step * kVectors, counts[kVectors] = {};
  for (int64_t word = 0; word < w.count; word += 2, out += 2 * kVectors) {
    const uint32_t *const first = w.words + word * w.word_stride, *second = first + w.word_stride;
    prefetch<kVectors * kVectorBytes, false>(first, 4 * w.next);
    prefetch<kVectors * kVectorBytes, false>(second, 4 * w.next);
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Words w1 = load<Words>(first + v * kLanes), w12 = w1 ^ load<Words>(second + v * kLanes);
      out[v] = w1, out[kVectors + v] = w12, counts[v] += count_bits(w12);
    }
  }
  Words* const totals = column_counts(panel);
  for (int v = 0; v < kVectors; ++v) totals[v] = first_step ? totals[v] + counts[v] : counts[v];
}

template <int kRows, int kVectors>
BNNJAX_INLINE void pair_tile(const Block& block, const Panel& panel, int64_t row) {
  const std::byte* rows[kRows];
  BNNJAX_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = block.staged + block.row_offsets[row + r];
  Words sums[kRows][kVectors] = {};
  uint32_t row_counts[kRows] = {};
  const Words* w = reinterpret_cast<const Words*>(panel.data);
  const int64_t *offset = panel.step_offsets, *const end = offset + panel.steps;
  do {
    Words weights[2 * kVectors];
    BNNJAX_UNROLL
    for (int v = 0; v < 2 * kVectors; ++v) weights[v] = in_register(*w++);
    BNNJAX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const std::byte* const at = rows[r] + *offset;
      // Were the two loads of a12 merged, the vector would come from a scalar register, slowly.
      row_counts[r] += __builtin_popcount(*reinterpret_cast<const volatile uint32_t*>(at + 4));
      const Words a1 = in_register(splat(load<uint32_t>(at)));
      const Words a12 = in_register(splat(load<uint32_t>(at + 4)));
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        constexpr int kFirstIfEqualElseThird = 0xB2;
        sums[r][v] += count_bits(Words(
            _mm512_ternarylogic_epi32(__m512i(a1 ^ weights[v]), __m512i(a12),
                                      __m512i(weights[kVectors + v]), kFirstIfEqualElseThird)));
      }
    }
  } while ((offset += 2) != end);

  const Words* const of_column = column_counts(panel);
  const auto write = [&](bool accumulate) BNNJAX_INLINE_LAMBDA {
    BNNJAX_EACH(write_sums(block.sums + (row + r) * block.sums_stride + v * kLanes,
                           2 * in_register(sums[r][v]) + row_counts[r] - of_column[v],
                           block.multiplier, accumulate));
  };
  block.accumulate ? write(true) : write(false);
}

constexpr int kPairRows = 4;

template <int kVectors>
void multiply_pairs(const Block& block_in, const Panel& panel_in) {
  const Block block = block_in;
  const Panel panel = panel_in;
  int64_t row = 0;
  for (; row + kPairRows <= block.rows; row += kPairRows) {
    pair_tile<kPairRows, kVectors>(block, panel, row);
  }
  for (; row < block.rows; ++row) pair_tile<1, kVectors>(block, panel, row);
}

template <class = void>
Method method_with_pairs(Request request) {
  Method method = popcount_method(request);
  if (request.arithmetic != Arithmetic::kXor || method.stream || !request.has_even_words) {
    return method;
  }
  constexpr int kWide = kStripColumns / kLanes;
  const bool wide = request.form == Form::kWidePanel;
  method.takes_pairs = method.has_column_terms = true;
  method.tile_rows = kPairRows;
  method.stage = stage_pairs;
  method.unpack = wide ? unpack_pairs<kWide> : unpack_pairs<kWide / 2>;
  method.multiply = wide ? multiply_pairs<kWide> : multiply_pairs<kWide / 2>;
  return method;
}
