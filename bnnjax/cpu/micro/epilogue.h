// The output stage that is a list of steps: see Epilogue in _epilogue.py.
//
// A tile of values stays in registers from the sums to the last bit.

template <bool kFloat, int kRows, int kColumns>
BNNJAX_INLINE void epilogue_tile(const Finish& f, const Epilogue& e, int64_t row, int64_t column) {
  constexpr int kVectors = kColumns / kLanes;
  // Only the narrowest tile can overhang.
  const int64_t columns = kColumns > kWordBits ? kColumns : least(kColumns, f.columns - column);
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
  const auto write_plane = [&](auto is_set) BNNJAX_INLINE_LAMBDA {
    uint32_t words[kRows][kColumns / kWordBits] = {};
    BNNJAX_EACH(words[r][v * kLanes / kWordBits] |= lane_bits(is_set(r, v))
                                                    << v * kLanes % kWordBits);
    for_tile<kRows, kColumns / kWordBits>([&](int r, int w) BNNJAX_INLINE_LAMBDA {
      (*plane)[first_word + r * f.word_stride + w] = first_bits(words[r][w], columns);
    });
    ++plane;
  };
  const auto passes = [&](int r, int v)
                          BNNJAX_INLINE_LAMBDA { return (x[r][v] >= a[v]) ^ (Ints(b[v]) != 0); };
  for (int i = 0; i < e.code_count; ++i) {
    if (e.code_bits[i] == 1) {
      take(a), take(b), write_plane(passes);
      continue;
    }
    Ints codes[kRows][kVectors] = {};
    for (int level = 1; level < 1 << e.code_bits[i]; ++level) {
      take(a), take(b);
      BNNJAX_EACH(codes[r][v] -= passes(r, v));
    }
    for (int bit = 0; bit < e.code_bits[i]; ++bit) {
      write_plane([&](int r, int v) BNNJAX_INLINE_LAMBDA { return (codes[r][v] & 1 << bit) != 0; });
    }
  }
}

template <bool kFloat, int kRows>
BNNJAX_INLINE void epilogue_rows(const Finish& f, const Epilogue& e, int64_t row) {
  constexpr int kWide = 4 * kLanes > kWordBits ? 4 * kLanes : kWordBits;
  int64_t column = 0;
  for (; kWide > kWordBits && column + kWide <= f.columns; column += kWide) {
    epilogue_tile<kFloat, kRows, kWide>(f, e, row, column);
  }
  for (; column < f.columns; column += kWordBits) {
    epilogue_tile<kFloat, kRows, kWordBits>(f, e, row, column);
  }
}

template <bool kFloat>
__attribute__((noinline)) void finish_epilogue(const Finish f) {
  constexpr int kRows = kLanes < 8 ? 1 : kRegisters / 8;
  int64_t row = 0;
  for (; row + kRows <= f.rows; row += kRows) epilogue_rows<kFloat, kRows>(f, *f.epilogue, row);
  for (; kRows > 1 && row < f.rows; ++row) epilogue_rows<kFloat, 1>(f, *f.epilogue, row);
}
