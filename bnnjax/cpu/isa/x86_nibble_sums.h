// Activations of a few bits by one plane of weights, by the look-ups of x86_nibbles.h.
//
// A row is staged as tables of the sums that each four of its activations can give. The entries are
// raised until none is negative. Small activations let several add up within a byte.

struct StagedTables {
  alignas(16) uint8_t tables[kNibbles][16];
  int32_t raised, sum;  // of the whole word
  int32_t group;        // the tables that add up within a byte, anywhere in the pixel: 1, 2, 4 or 8
};

constexpr int kMostSummedWords = UINT16_MAX / (kWordBits * kLargestSmallByte);

// A table's largest entry is the sum of its first and its last.
inline int largest_group(const StagedTables& word) {
  int ranges[kNibbles], group = 1;
  for (int n = 0; n < kNibbles; ++n) ranges[n] = word.tables[n][0] + word.tables[n][15];
  for (; group < kNibbles; group *= 2) {
    for (int n = 0; n < kNibbles; n += 2 * group) {
      if ((ranges[n] += ranges[n + group]) > UINT8_MAX) return group;
    }
  }
  return group;
}

// The activations are first staged as for byte dot products, a few words at a time. That leaves
// bit `i` of nibble `n` in byte `4 * i + n / 2` of half `n % 2`.
inline void stage_tables(const Pixels& pixels) {
  using Entries = uint8_t __attribute__((vector_size(16)));
  constexpr Entries kIndex = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  constexpr int64_t kMostWords = 8;
  const Pixels in = pixels;
  for (int64_t pixel = 0; pixel < in.count; ++pixel) {
    auto* to = reinterpret_cast<StagedTables*>(in.staged + pixel * in.staged_stride);
    int group = kNibbles;
    for (int64_t first = 0; first < in.steps; first += kMostWords) {
      __m128i halves[kMostWords][2];
      const int64_t words = least(kMostWords, in.steps - first);
      Pixels part = in;
      part.source += pixel * in.source_stride + 4 * first;
      part.staged = reinterpret_cast<std::byte*>(halves);
      part.count = 1, part.elements -= first * kWordBits, part.steps = 8 * words;
      stage_bytes(part);
      for (int64_t word = 0; word < words; ++word, ++to) {
        const __m128i zero = _mm_setzero_si128();
        __m128i above = zero, below = zero;
        BNNJAX_UNROLL
        for (int half = 0; half < 2; ++half) {
          const __m128i positive = _mm_max_epi8(halves[word][half], zero);
          const __m128i negative = _mm_sub_epi8(positive, halves[word][half]);
          above = _mm_add_epi8(above, positive), below = _mm_add_epi8(below, negative);
          // Two bits of each nibble: what they add when set, and then when clear.
          const __m128i terms[] = {_mm_unpacklo_epi64(positive, negative),
                                   _mm_unpackhi_epi64(positive, negative)};
          BNNJAX_UNROLL
          for (uint8_t byte = 0; byte < 4; ++byte) {
            Entries table = {};
            BNNJAX_UNROLL
            for (int bit = 0; bit < 4; ++bit) {
              const Entries place = (~kIndex >> bit & 1) * 8 + uint8_t(bit % 2 * 4 + byte);
              table += Entries(_mm_shuffle_epi8(terms[bit / 2], __m128i(place)));
            }
            store(to->tables[2 * byte + half], table);
          }
        }
        const auto total = [&](__m128i bytes) {
          const __m128i sums = _mm_sad_epu8(bytes, zero);
          return _mm_extract_epi16(sums, 0) + _mm_extract_epi16(sums, 4);
        };
        to->raised = total(below), to->sum = total(above) - to->raised;
        if (total(above) + to->raised > UINT8_MAX) group = least(group, largest_group(*to));
      }
    }
    for (int64_t word = 0; word < in.steps; ++word) (--to)->group = group;
  }
}

inline void sum_tables(const Pixels& in, uint32_t* sums) {
  for (int64_t i = 0; i < in.count; ++i) {
    const auto* const words =
        reinterpret_cast<const StagedTables*>(in.staged + i * in.staged_stride);
    sums[i] = 0;
    for (int64_t word = 0; word < in.steps; ++word) sums[i] += words[word].sum;
  }
}

// `nibbles(word)` gives the function that add_nibbles takes.
template <int kRows, int kVectors, class Nibbles>
BNNJAX_INLINE void sum_tile(const Block& block, int64_t row, int64_t column, int64_t words,
                            Nibbles nibbles) {
  const StagedTables* rows[kRows];
  int64_t group = kNibbles;
  BNNJAX_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = reinterpret_cast<const StagedTables*>(block.staged + block.row_offsets[row + r]);
    group = least(group, opaque(rows[r]->group));
  }
  for (int64_t first = 0; first < words; first += kMostSummedWords) {
    const int64_t end = least(first + kMostSummedWords, words);
    ByteTotals totals[kRows][kVectors] = {};
    uint32_t raised[kRows] = {};
    const auto add_in_groups = [&](int size) BNNJAX_INLINE_LAMBDA {
#pragma GCC unroll 1
      for (int64_t word = first; word < end; ++word) {
        const auto table = [&](int r, int n)
                               BNNJAX_INLINE_LAMBDA { return rows[r][word].tables[n]; };
        const auto nibble = nibbles(word);
        BNNJAX_UNROLL
        for (int n = 0; n < kNibbles; n += size) add_nibbles(totals, n, size, table, nibble);
        BNNJAX_UNROLL
        for (int r = 0; r < kRows; ++r) {
          raised[r] = opaque(raised[r] + rows[r][word].raised);
        }
      }
    };
    switch (group) {
      case 8: add_in_groups(8); break;
      case 4: add_in_groups(4); break;
      case 2: add_in_groups(2); break;
      default: add_in_groups(1);
    }
    for_tile<kRows, kVectors>([&](int r, int v) BNNJAX_INLINE_LAMBDA {
      const Words halves[] = {Words(totals[r][v].even()), Words(totals[r][v].odd)};
      uint32_t* const to = block.sums + (row + r) * block.sums_stride + column + v * kNibbleColumns;
      BNNJAX_UNROLL
      for (int q = 0; q < 4; ++q) {
        const Words sums = q < 2 ? halves[q] & 0xFFFF : halves[q - 2] >> 16;
        write_sums(to + q * kLanes, sums - raised[r], block.multiplier, block.accumulate || first);
      }
    });
  }
}

template <int kVectors>
void unpack_for_sums(const Weights& w, const Panel& panel, int64_t first_step, int64_t) {
  unpack_nibbles<kVectors>(w, panel, first_step, [](int, const Words*) {});
}

constexpr int kSumRows = kRegisters / 8;

template <int kVectors>
void multiply_sums(const Block& block_in, const Panel& panel_in) {
  const Block block = block_in;
  const Panel panel = panel_in;
  const auto nibbles = [&](int64_t word) BNNJAX_INLINE_LAMBDA {
    const Words* const w = reinterpret_cast<const Words*>(panel.data) + word * kNibbles * kVectors;
    return [w](int n, int v) BNNJAX_INLINE_LAMBDA { return w[n * kVectors + v]; };
  };
  int64_t row = 0;
  for (; row + kSumRows <= block.rows; row += kSumRows) {
    sum_tile<kSumRows, kVectors>(block, row, 0, panel.steps, nibbles);
  }
  for (; row < block.rows; ++row) sum_tile<1, kVectors>(block, row, 0, panel.steps, nibbles);
}

inline void stream_sums(const Block& block_in, const Weights& weights) {
  const Block block = block_in;
  const Weights w = weights;
  const int64_t distance = prefetch_distance(w);
  for (int64_t column = 0; column < w.columns; column += kNibbleColumns) {
    const int64_t ahead = distance + (column + distance < w.columns ? 0 : w.next - w.columns);
    const auto nibbles = [&](int64_t word) BNNJAX_INLINE_LAMBDA {
      const uint32_t* const words = w.words + word * w.word_stride + column;
      prefetch<4 * kNibbleColumns, true>(words, 4 * ahead);
      Words bytes[4];
      load_bytes(words, bytes);
      return [=](int n, int) BNNJAX_INLINE_LAMBDA { return nibble_of(bytes, n); };
    };
    int64_t row = 0;
    for (; row + 2 <= block.rows; row += 2) {
      sum_tile<2, 1>(block, row, column, w.count, nibbles);
    }
    if (row < block.rows) sum_tile<1, 1>(block, row, column, w.count, nibbles);
  }
}

// The driver asks for this only if there are many columns, and so never for a narrow panel.
template <class = void>
Method nibble_sum_method(Form form) {
  constexpr int kWide = kStripColumns / kNibbleColumns;
  Method method = {};
  method.steps_per_word = 1;
  method.step_bytes = sizeof(StagedTables);
  method.panel_bytes = kNibbles;
  method.tile_rows = kSumRows;
  method.tile_columns = kStripColumns;
  method.steps_for = steps_for<Popcounts<true>>;
  method.stage = stage_tables;
  method.sum_pixels = sum_tables;
  if (form == Form::kStream) {
    method.stream = stream_sums;
  } else {
    method.unpack = unpack_for_sums<kWide>;
    method.multiply = multiply_sums<kWide>;
  }
  return method;
}
