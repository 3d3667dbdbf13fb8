// From floats to codes of several bits: see _rounding.py.

BNNJAX_INLINE Ints rounded_away(Floats x) {
  const Floats half = Floats((Words(x) & 1u << 31) | Words(splat(0x1.fffffep-2f)));
  return __builtin_convertvector(x + half, Ints);
}

// Floats near 1.5 * 2^23 are integers, so this sum is rounded as wanted.
BNNJAX_INLINE Ints rounded_to_even(Floats x) {
  return Ints(x + 0x1.8p23f) - Ints(splat(0x1.8p23f));
}

// Writes whole vectors of codes.
template <bool kTiesToEven, bool kMultiplies>
void round_row(const Signs& rows, int64_t row, uint8_t* __restrict codes) {
  const Rounding how = rows.rounding;
  const float* const x = reinterpret_cast<const float*>(rows.x) + row * rows.stride;
  const int8_t top = how.highest > INT8_MAX ? INT8_MIN : 0;  // so that the codes fit signed bytes
  int64_t block = rows.first / how.block_size;
  for (int64_t i = 0, length = rows.length; i < length; ++block) {
    const int64_t end = least((block + 1) * how.block_size - rows.first, length);
    const int64_t at = row * how.scale_stride + block;
    const Floats scale = splat(how.scale[at]),
                 zero = splat(how.zero_point ? how.zero_point[at] : 0);
    const Floats lowest = how.lowest - zero, highest = how.highest - zero,
                 of_nan = how.of_nan - zero;
    const Ints shift = __builtin_convertvector(zero, Ints) + top;
    const auto codes_of = [&](Floats values) BNNJAX_INLINE_LAMBDA {
      values = in_register(values * how.gain) + how.bias;  // unfused, to be alike everywhere
      Floats steps = kMultiplies ? values * scale : values / scale;
      steps = steps == steps ? steps : of_nan;
      steps = steps > lowest ? steps : lowest;
      steps = steps < highest ? steps : highest;
      return (kTiesToEven ? rounded_to_even(steps) : rounded_away(steps)) + shift;
    };
#ifdef BNNJAX_HAS_FOUR_TO_BYTES
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      Ints four[4];
      BNNJAX_UNROLL
      for (int v = 0; v < 4; ++v) four[v] = codes_of(load<Floats>(x + i + v * kLanes));
      store(codes + i, four_to_bytes(four) ^ uint8_t(top) * 0x01010101u);
    }
#endif
    for (; i + kLanes <= end; i += kLanes) {
      store(codes + i, low_bytes(codes_of(load<Floats>(x + i))) ^ top);
    }
    if (i < end) store(codes + i, low_bytes(codes_of(load_floats(x + i, end - i))) ^ top), i = end;
  }
}

void round_rows(const Signs& signs) {
  const Signs rows = signs;
  const Rounding how = rows.rounding;
  const auto round = how.ties_to_even
                         ? (how.multiplies ? round_row<true, true> : round_row<true, false>)
                         : (how.multiplies ? round_row<false, true> : round_row<false, false>);
  const int64_t words = (rows.stride + kWordBits - 1) / kWordBits;
  const int64_t whole = rows.length / kWordBits, left = rows.length % kWordBits;
  alignas(64) uint8_t codes[kMostPackedAtOnce + kWordBits];
  __builtin_memset(codes + rows.length, 0, kWordBits);
  for (int64_t row = 0; row < rows.count; ++row) {
    round(rows, row, codes);
    if (how.writes_bytes) {
      __builtin_memcpy(reinterpret_cast<uint8_t*>(rows.out) + row * rows.stride, codes,
                       rows.length);
      continue;
    }
    for (int plane = 0; plane < rows.planes; ++plane) {
      uint32_t* const out = rows.out + (row * rows.planes + plane) * words;
#pragma GCC unroll 4
      for (int64_t i = 0; i < whole; ++i) out[i] = plane_word(codes + i * kWordBits, plane);
      if (left) out[whole] = first_bits(plane_word(codes + whole * kWordBits, plane), left);
    }
  }
}

// As integers, the bits of positive floats are in order, and so are those of negative ones. NaNs
// come beyond the infinities.
BNNJAX_INLINE void find_range(const float* x, int64_t count, float& low, float& high) {
  Ints positive = {};
  Words negative = splat(1u << 31);
  const auto take = [&](Words bits) BNNJAX_INLINE_LAMBDA {
    positive = Ints(bits) > positive ? Ints(bits) : positive;
    negative = bits > negative ? bits : negative;
  };
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) take(load<Words>(x + i));
  if (i < count) take(load_first(x + i, count - i));
  const uint32_t ends[] = {lane_max<uint32_t>(negative), uint32_t(lane_max<int32_t>(positive))};
  low = load<float>(ends), high = load<float>(ends + 1);
  if (low != low || high != high) low = high = __builtin_nanf("");
}

BNNJAX_INLINE float sum_magnitudes(const float* x, int64_t count) {
  double sum = 0;
  for (int64_t first = 0; first < count; first += 4 * kMostFloatSteps * kLanes) {
    const int64_t end = least(first + 4 * kMostFloatSteps * kLanes, count);
    Floats sums[4] = {};
    int64_t i = first;
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
      BNNJAX_UNROLL
      for (int v = 0; v < 4; ++v) sums[v] += Floats(load<Words>(x + i + v * kLanes) & INT32_MAX);
    }
    for (; i < end; i += kLanes) sums[0] += Floats(load_first(x + i, end - i) & INT32_MAX);
    sum += lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return sum;
}

void find_extent(const Extent& extent) {
  const Extent e = extent;
  for (int64_t row = 0, at = 0; row < e.count; ++row) {
    for (int64_t first = 0; first < e.length; first += e.block_size, ++at) {
      const float* const x = e.x + row * e.length + first;
      const int64_t count = least(e.block_size, e.length - first);
      e.high ? find_range(x, count, e.low[at], e.high[at])
             : void(e.low[at] = sum_magnitudes(x, count));
    }
  }
}
