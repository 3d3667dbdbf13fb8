// The output stage that is a list of steps: see Epilogue in _epilogue.py.
//
// A tile of values stays in registers from the sums to the last bit.

template <bool kFloat, int kRows, int kColumns, bool kOverhangs>
BNNJAX_INLINE void epilogue_tile(const Finish& f, const Epilogue& e, int64_t row, int64_t column) {
  constexpr int kVectors = kColumns / kLanes, kWords = (kColumns + kWordBits - 1) / kWordBits;
  const int64_t columns = kOverhangs ? least(kColumns, f.columns - column) : kColumns;
  const int64_t first_value = f.first_value + row * f.value_stride + column;
  const auto residual = [&](int r, int v) BNNJAX_INLINE_LAMBDA {
    const float* const from = e.residual + first_value + r * f.value_stride;
    if (columns <= v * kLanes) return Floats{};
    return Floats(load_first(from + v * kLanes, columns - v * kLanes));
  };
  const uint32_t* vectors = f.vectors + column;
  const auto take = [&](Floats(&to)[kVectors]) BNNJAX_INLINE_LAMBDA {
    load_vectors(vectors, to), vectors += f.vector_stride;
  };

  Floats x[kRows][kVectors], a[kVectors], b[kVectors];
  BNNJAX_EACH(x[r][v] = RowSums<kFloat>(f, row + r).real(column + v * kLanes));
  apply_steps(x, e, take, residual);
  if (f.out) {
    BNNJAX_EACH(if (v * kLanes < columns)
                    store_first(f.out + first_value + r * f.value_stride + v * kLanes,
                                Words(x[r][v]), columns - v * kLanes));
  }

  const int64_t first_word = f.first_word + row * f.word_stride + column / kWordBits;
  uint32_t* const* plane = e.planes;
  const auto write_words = [&](uint32_t* to, int r, auto is_set) BNNJAX_INLINE_LAMBDA {
    uint32_t words[kWords] = {};
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      words[v * kLanes / kWordBits] |= lane_bits(is_set(v)) << v * kLanes % kWordBits;
    }
    BNNJAX_UNROLL
    for (int w = 0; w < kWords; ++w) {
      to[first_word + r * f.word_stride + w] = first_bits(words[w], columns);
    }
  };
  const auto passes = [&](int r, int v)
                          BNNJAX_INLINE_LAMBDA { return (x[r][v] >= a[v]) ^ Ints(b[v]); };
  for (int i = 0; i < e.code_count; ++i) {
    if (e.code_bits[i] == 1) {
      take(a), take(b);
      BNNJAX_UNROLL
      for (int r = 0; r < kRows; ++r) {
        write_words(*plane, r, [&](int v) BNNJAX_INLINE_LAMBDA { return passes(r, v); });
      }
      ++plane;
      continue;
    }
    // A row at a time, since the registers do not hold both the values and the codes of a tile.
    const int bits = e.code_bits[i];
    const uint32_t* const tests = vectors;
    BNNJAX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Ints codes[kVectors] = {};
      vectors = tests;
      for (int level = 1; level < 1 << bits; ++level) {
        take(a), take(b);
        BNNJAX_UNROLL
        for (int v = 0; v < kVectors; ++v) codes[v] = in_register(codes[v] - passes(r, v));
      }
      for (int bit = 0; bit < bits; ++bit) {
        write_words(plane[bit], r, [&](int v) BNNJAX_INLINE_LAMBDA {
          return Ints(Words(codes[v]) << (31 - bit)) < 0;
        });
      }
    }
    plane += bits;
  }
}

// Whole tiles come first. What is left goes a row and a word at a time.
template <bool kFloat>
__attribute__((noinline)) void finish_epilogue(const Finish f) {
  constexpr int kRows = kLanes < 8 ? 1 : kRegisters / 8;
  constexpr int kColumns = 4 * kLanes > kWordBits ? 4 * kLanes : kWordBits;
  const int64_t rows = f.rows / kRows * kRows, columns = f.columns / kColumns * kColumns;
  for (int64_t row = 0; row < rows; row += kRows) {
    for (int64_t column = 0; column < columns; column += kColumns) {
      epilogue_tile<kFloat, kRows, kColumns, false>(f, *f.epilogue, row, column);
    }
  }
  int64_t row = columns < f.columns ? 0 : rows;
  for (; f.columns == kWordBits / 2 && row + 2 * kRows <= f.rows;
       row += 2 * kRows) {  // a usual stem
    epilogue_tile<kFloat, 2 * kRows, kWordBits / 2, false>(f, *f.epilogue, row, 0);
  }
  for (; row < f.rows; ++row) {
    for (int64_t column = row < rows ? columns : 0; column < f.columns; column += kWordBits) {
      epilogue_tile<kFloat, 1, kWordBits, true>(f, *f.epilogue, row, column);
    }
  }
}
