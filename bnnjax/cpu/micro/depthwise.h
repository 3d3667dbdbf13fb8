// Depthwise convolution. Channels lie across the lanes, and each value takes a whole lane.

// A value is `offset` plus its planes' weights, or plus its plain byte xored with `byte_bias`.
void widen(const Pixels& pixels, const int32_t* plane_weights, int32_t offset) {
  const Pixels in = pixels;
  Words lane_bit = {};
  for (int lane = 0; lane < kLanes; ++lane) lane_bit[lane] = 1u << lane;
  for (int64_t i = 0; i < in.count; ++i) {
    const auto* __restrict from =
        reinterpret_cast<const uint8_t*>(in.source + i * in.source_stride);
    auto* __restrict to = reinterpret_cast<int32_t*>(in.staged + i * in.staged_stride);
    if (!in.planes) {
      for (int64_t c = 0; c < in.elements; ++c) to[c] = (from[c] ^ in.byte_bias) + offset;
      continue;
    }
    for (int64_t c = 0; c < in.elements; c += kLanes) {
      Ints values = Ints{} + offset;
      for (int plane = 0; plane < in.planes; ++plane) {
        const auto word = load<uint32_t>(from + plane * in.plane_stride + c / kWordBits * 4);
        values += ((lane_bit & word >> c % kWordBits) != 0) & plane_weights[plane];
      }
      store(to + c, values);
    }
  }
}

template <bool kFloat, int kRows>
BNNJAX_INLINE void depthwise_tile(const Depthwise& d, int64_t row, int64_t column) {
  Words sums[kRows] = {};
  for (int64_t tap = 0; tap < d.tap_count; ++tap) {
    const Words w = load<Words>(d.taps + tap * kStripColumns + column);
    const uint32_t* pixels = d.pixels + d.tap_offsets[tap] * d.width + column;
    BNNJAX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words a = load<Words>(pixels + d.origins[row + r]);
      sums[r] =
          kFloat ? Words(multiply_add(Floats(a), Floats(w), Floats(sums[r]))) : sums[r] + a * w;
    }
  }
  BNNJAX_UNROLL
  for (int r = 0; r < kRows; ++r) {
    store(d.sums + (row + r) * kStripColumns + column, sums[r]);
  }
}

template <bool kFloat>
void depthwise_of(const Depthwise d) {
  constexpr int kRows = 8;
  for (int64_t column = 0; column < d.columns; column += kLanes) {
    int64_t row = 0;
    for (; row + kRows <= d.rows; row += kRows) depthwise_tile<kFloat, kRows>(d, row, column);
    for (; row < d.rows; ++row) depthwise_tile<kFloat, 1>(d, row, column);
  }
}

void depthwise(const Depthwise& d) { d.is_float ? depthwise_of<true>(d) : depthwise_of<false>(d); }
