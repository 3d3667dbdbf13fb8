// Products of floats with a page: a matrix of kPageSlots columns.

constexpr int kPageVectors = kPageSlots / kLanes;

template <int kBytes, int kRows = (kPageVectors < 4 ? 6 : 3)>
void multiply_page(PageProduct p, int64_t rows) {
  for (; rows >= kRows; rows -= kRows) {
    Floats sums[kRows][kPageVectors];
    const auto each_sum = [&](auto visit) BNNJAX_INLINE_LAMBDA {
      BNNJAX_UNROLL
      for (int v = 0; v < kPageVectors; ++v) {
        BNNJAX_UNROLL
        for (int r = 0; r < kRows; ++r) visit(sums[r][v], r, v * kLanes);
      }
    };
    each_sum([&](Floats& sum, int r, int c) BNNJAX_INLINE_LAMBDA {
      sum = p.accumulates ? load<Floats>(p.out + r * p.out_stride + c) : Floats{};
    });
    for (int64_t k = 0; k < p.steps; ++k) {
      prefetch<kPageSlots * kBytes, true>(p.next, k * kPageSlots * kBytes);
      const std::byte* const b = p.b + k * p.b_stride * kBytes;
      each_sum([&](Floats& sum, int r, int c) BNNJAX_INLINE_LAMBDA {
        sum = multiply_add(splat(p.a[r * p.a_stride + k]), load_reals<kBytes>(b + c * kBytes), sum);
      });
    }
    each_sum([&](Floats& sum, int r, int c)
                 BNNJAX_INLINE_LAMBDA { store(p.out + r * p.out_stride + c, sum); });
    p.a += kRows * p.a_stride, p.out += kRows * p.out_stride;
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_page<kBytes, kRows - 1>(p, rows);
  }
}

void transpose_page(const float* from, int64_t stride, int64_t rows, int64_t columns, float* to) {
  for (int64_t c = 0; c < columns; c += kLanes) {
    for (int r = 0; r < kPageSlots; r += kLanes) {
      transpose_lanes(
          [&](int i) BNNJAX_INLINE_LAMBDA {
            return r + i < rows ? load_first(from + (r + i) * stride + c, columns - c) : Words{};
          },
          [&](int i, Words column) BNNJAX_INLINE_LAMBDA {
            if (c + i < columns) store(to + (c + i) * kPageSlots + r, column);
          });
    }
  }
}
