// The steps of the backward pass, in which a line of floats meets the bits of many columns.

// `width` floats from each of `count` rows, and zeros up to kCount lines.
template <int kCount>
BNNJAX_INLINE void load_lines(const float* x, int64_t stride, int64_t count, int64_t width,
                              int64_t ahead, Line* lines) {
  if (count < kCount || width < kLineLanes) __builtin_memset(lines, 0, kCount * sizeof(Line));
  for (int64_t i = 0; i < count; ++i, x += stride) {
    prefetch<kLineBytes, false>(x, 4 * ahead);
    if (width < kLineLanes) {
      __builtin_memcpy(lines + i, x, 4 * width);
      continue;
    }
    BNNJAX_UNROLL
    for (int v = 0; v < kLineVectors; ++v) lines[i].vectors[v] = load<Words>(x + v * kLanes);
  }
}

// Calls `write(j, v, vector)` for each vector of the transpose of a square of lines.
template <class Write>
BNNJAX_INLINE void transpose_lines(const Line* lines, Write write) {
  for (int u = 0; u < kLineVectors; ++u) {
    for (int v = 0; v < kLineVectors; ++v) {
      transpose_lanes([&](int i) BNNJAX_INLINE_LAMBDA { return lines[v * kLanes + i].vectors[u]; },
                      [&](int j, Words x) BNNJAX_INLINE_LAMBDA { write(u * kLanes + j, v, x); });
    }
  }
}

template <bool kAccumulate>
__attribute__((noinline)) void look_up_columns(const Line* tables, const uint32_t* words,
                                               int64_t columns, Line* sums) {
#pragma GCC unroll 2
  for (int64_t c = 0; c < columns; ++c) {
    look_up_word<Floats>(tables, words[c], [&](int v, Floats found) BNNJAX_INLINE_LAMBDA {
      sums[c].vectors[v] = Words(kAccumulate ? found + Floats(sums[c].vectors[v]) : found);
    });
  }
}

void multiply_word(const WordProduct& p) {
  Line steps[1][kWordBits];
  if (p.rows_are_lanes) {
    for (int first = 0; first < kWordBits; first += kLineLanes) {
      Line rows[kLineLanes];
      const int64_t count = first < p.elements ? p.lanes : 0;
      load_lines<kLineLanes>(p.x + least(first, p.elements), p.stride, count, p.elements - first,
                             kWordBits, rows);
      transpose_lines(rows, [&](int k, int v, Words x)
                                BNNJAX_INLINE_LAMBDA { steps[0][first + k].vectors[v] = x; });
    }
  } else {
    load_lines<kWordBits>(p.x, p.stride, p.elements, p.lanes, kWordBits * p.stride, steps[0]);
  }
  Weights w = {};
  w.step = p.step, w.runs.lowest = p.lowest;
  Line *const tables = reinterpret_cast<Line*>(p.tables), *const sums =
                                                              reinterpret_cast<Line*>(p.sums);
  fill_tables<FloatRows>(steps, w, tables);
  p.accumulate ? look_up_columns<true>(tables, p.words, p.columns, sums)
               : look_up_columns<false>(tables, p.words, p.columns, sums);
}

void add_to_rows(const float* sums, int64_t columns, float* const* rows, int64_t first) {
  const Line* lines = reinterpret_cast<const Line*>(sums);
  for (; columns >= kLineLanes; columns -= kLineLanes, first += kLineLanes, lines += kLineLanes) {
    transpose_lines(lines, [&](int r, int v, Words x) BNNJAX_INLINE_LAMBDA {
      if (!rows[r]) return;
      float* const to = rows[r] + first + v * kLanes;
      store(to, load<Floats>(to) + Floats(x));
    });
  }
  for (int r = 0; columns && r < kLineLanes; ++r) {
    for (int c = 0; rows[r] && c < columns; ++c) {
      rows[r][first + c] += reinterpret_cast<const float*>(lines + c)[r];
    }
  }
}

// Each lane takes one square, so that a round of the transpose is the same in all.
void transpose_bits(uint32_t* squares, int64_t count) {
  for (; count > 0; count -= kLanes, squares += kLanes * kWordBits) {
    const auto at = [&](int square) { return squares + least(square, count - 1) * kWordBits; };
    Words words[kWordBits];
    for (int first = 0; first < kWordBits; first += kLanes) {
      transpose_lanes([&](int i) BNNJAX_INLINE_LAMBDA { return load<Words>(at(i) + first); },
                      [&](int j, Words x) BNNJAX_INLINE_LAMBDA { words[first + j] = x; });
    }
    transpose(words);
    for (int first = 0; first < kWordBits; first += kLanes) {
      transpose_lanes([&](int j) BNNJAX_INLINE_LAMBDA { return words[first + j]; },
                      [&](int i, Words x) BNNJAX_INLINE_LAMBDA { store(at(i) + first, x); });
    }
  }
}
