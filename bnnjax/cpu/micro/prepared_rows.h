// Quantizes the rows that meet prepared weights, and writes their results.

constexpr bool kHasShortSums = std::is_same_v<Dots, Shorts>;

// Where a dot product cannot take a whole byte of weights, both sides are widened to 16 bits. One
// that sums signed bytes in 32 bits takes the codes with their midpoint off instead.
constexpr bool widens_codes(int bits) { return bits > kDotBits && kHasShortSums; }
constexpr bool centres_codes(int bits) { return bits > kDotBits && !kHasShortSums; }

// Only x86 multiplies bytes faster than it does 16-bit numbers.
constexpr bool kSetsOutliersApart = kHasShortSums && kLanes >= 8;

// A 16-bit sum gets half of a run's products, each of up to `largest_byte` times 2^(bits - 1).
void plan_rows(QuantizedRows& x, int largest_byte) {
  const bool is_short = kHasShortSums && !widens_codes(x.code_bits);
  x.run = is_short ? int(least(kMostChunk, (largest_byte > 127 ? 512 : 1024) >> x.code_bits))
                   : kMostChunk;
  if (x.code_bits == 1) x.run = 128;  // whose tables of sums fit the L1 cache
  x.is_wide = widens_codes(x.code_bits), x.row_bytes = kMostChunk << x.is_wide;
  x.may_set_apart = x.is_wide && kSetsOutliersApart;
}

// Compared as integers, NaN is the largest of all.
BNNJAX_INLINE Ints larger_magnitude(Ints largest, Floats x) {
  const Ints magnitude = Ints(x) & INT32_MAX;
  return magnitude > largest ? magnitude : largest;
}

BNNJAX_INLINE float largest_of(Ints magnitudes) {
  const int32_t bits = lane_max<int32_t>(magnitudes);
  return load<float>(&bits);
}

float largest_magnitude(const float* x, int64_t count) {
  Ints largest = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = larger_magnitude(largest, load_floats(x + i, count - i));
  }
  return largest_of(largest);
}

bool round_to_grid(const float* x, int64_t count, Grid grid, int8_t* bytes) {
  const Floats lowest = splat(grid.lowest), highest = splat(grid.highest);
  const int32_t shift = int32_t(grid.shift);
  Ints largest = {};
  const auto codes_of = [&](Floats values) BNNJAX_INLINE_LAMBDA {
    largest = larger_magnitude(largest, values);
    Floats steps = values / grid.scale;
    steps = steps > lowest ? steps : lowest;
    return low_bytes(rounded_away(steps < highest ? steps : highest) - shift);
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(bytes + i, codes_of(load<Floats>(x + i)));
  if (i < count) {
    const LaneBytes last = codes_of(load_floats(x + i, count - i));
    __builtin_memcpy(bytes + i, &last, count - i);
  }
  return __builtin_isnan(largest_of(largest));
}

// Rounds a block as `quant.Uniform` does, and returns the scale. `rest` gets what was rounded away.
BNNJAX_INLINE float quantize_block(const float* x, int64_t count, float highest, int8_t* codes,
                                   float* rest) {
  Ints largest = {};
  for (int64_t i = 0; i < count; i += kLanes)
    largest = larger_magnitude(largest, load<Floats>(x + i));
  float scale = largest_of(largest) / highest;
  if (scale < 0x1p-126f) scale = 1;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats values = load<Floats>(x + i);
    const Ints rounded = rounded_away(values / scale);
    store(codes + i, low_bytes(rounded));
    if (rest) store(rest + i, multiply_add(to_floats(Words(rounded)), splat(-scale), values));
  }
  return scale;
}

// The sums of the first two of every four bytes, and of the others. That is how a dot product
// shares them between its 16-bit halves.
BNNJAX_INLINE void sum_halves(const int8_t* codes, int run, int& first, int& second) {
  using Longs = uint64_t __attribute__((vector_size(16)));
  Longs pair = {};  // lanes of 16 bits, which sum bytes that are raised by 128
  for (int i = 0; i < run; i += sizeof pair) {
    const Longs raised = load<Longs>(codes + i) ^ 0x8080808080808080;
    pair += (raised & 0x00FF00FF00FF00FF) + (raised >> 8 & 0x00FF00FF00FF00FF);
  }
  uint64_t lanes = pair[0] + pair[1];
  lanes += lanes >> 32;
  first = int(lanes & 0xFFFF) - 64 * run, second = int(lanes >> 16 & 0xFFFF) - 64 * run;
}

BNNJAX_INLINE RunTerms terms_of(const int8_t* codes, int run, int code_bits, float scale,
                                int shift) {
  int first, second;
  sum_halves(codes, run, first, second);
  first += shift * run;
  const int midpoint = centres_codes(code_bits) ? 0 : 1 << (code_bits - 1);
  const uint32_t start = kHasShortSums && !widens_codes(code_bits)
                             ? uint16_t(-midpoint * first) | uint32_t(-midpoint * second) << 16
                             : uint32_t(-midpoint * (first + second));
  return {start, scale, scale * (first + second), 0, 0};
}

BNNJAX_INLINE Shorts even_bytes(Shorts pairs) { return Shorts(Halves(pairs) << 8) >> 8; }

// Four unsigned bytes of weights times four elements fit 16 bits, if the positive elements add up
// to at most 127, and so do the negative ones. Most do. The four are a half of each of two steps.
// The first step's lane tells whether the two exceed that, and the second's whether it does alone.
BNNJAX_INLINE Shorts exceed(Shorts even, Shorts odd) {
  using Units = uint64_t __attribute__((vector_size(kVectorBytes)));
  const auto both = [](Shorts x) BNNJAX_INLINE_LAMBDA { return x + Shorts(Units(x) >> 32); };
  const Shorts positive = (even > 0 ? even : 0) + (odd > 0 ? odd : 0);
  const Shorts above = both(positive), below = both(positive - even - odd);
  return (above > below ? above : below) > 127;
}

// Writes a chunk's bytes, with zeros for the steps that it sets apart.
BNNJAX_INLINE void set_apart(const int8_t* codes, int16_t shift, const QuantizedRows& to,
                             int64_t chunk, int64_t row) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  int8_t* const bytes = to.bytes + (chunk * to.rows + row) * kMostChunk;
  Words evens[kMostChunk / kVectorBytes], odds[kMostChunk / kVectorBytes];
  uint64_t steps = 0;
  for (int i = 0; i * kVectorBytes < to.chunk; ++i) {
    const Shorts pairs = load<Shorts>(codes + i * kVectorBytes);
    const Shorts even = even_bytes(pairs) + shift, odd = (pairs >> 8) + shift;
    const Ints stays = Ints(exceed(even, odd)) == 0;
    evens[i] = Words(even), odds[i] = Words(odd);
    store(bytes + i * kVectorBytes, Ints(Bytes(pairs) + uint8_t(shift)) & stays);
    steps |= uint64_t(lane_bits(~stays)) << i * kLanes;
  }
  RunTerms* terms = to.terms + chunk * (to.chunk / to.run) * to.rows + row;
  Outlier* outlier = to.outliers + chunk * to.rows + row;
  for (int end = to.run / 4, count = 0; end <= to.chunk / 4; end += to.run / 4, terms += to.rows) {
    terms->first_outlier = count;
    for (int step; steps && (step = __builtin_ctzll(steps)) < end; steps &= steps - 1, ++count) {
      *outlier = {evens[step / kLanes][step % kLanes], odds[step / kLanes][step % kLanes],
                  uint32_t(step)};
      outlier += to.chunks * to.rows;
    }
    terms->end_outlier = count;
  }
}

// Widened, a chunk's even elements come first, and its odd ones kMostChunk bytes on. `codes` may be
// read to the end of a vector.
void stage_row(const int8_t* codes, const float* scales, int64_t block, int shift, int64_t row,
               const QuantizedRows& rows) {
  const QuantizedRows to = rows;
  if (!to.is_wide) shift = 0;
  const int64_t length = to.chunks * to.chunk;
  RunTerms* terms = to.terms + row;
  for (int64_t first = 0; first < length; first += block, ++scales) {
    for (int64_t k = first; k < least(first + block, length); k += to.run, terms += to.rows) {
      *terms = terms_of(codes + k, to.run, to.code_bits, *scales, shift);
    }
  }
  for (int64_t chunk = 0; chunk < to.chunks; ++chunk, codes += to.chunk) {
    if (kSetsOutliersApart && to.outliers) {
      set_apart(codes, int16_t(shift), to, chunk, row);
      continue;
    }
    int8_t* const bytes = to.bytes + (chunk * to.rows + row) * to.row_bytes;
    for (int i = 0; i < to.chunk; i += kVectorBytes) {
      const Shorts pairs = load<Shorts>(codes + i);
      if (!widens_codes(to.code_bits)) {
        store(bytes + i, pairs);
        continue;
      }
      store(bytes + i, even_bytes(pairs) + int16_t(shift));
      store(bytes + kMostChunk + i, (pairs >> 8) + int16_t(shift));
    }
  }
}

void quantize_row(const RowToQuantize& row, const QuantizedRows& to) {
  const int64_t length = to.chunks * to.chunk;
  float *const copy = row.workspace, *const scales = copy + length + length / 4;
  int8_t* const codes = reinterpret_cast<int8_t*>(copy + length);
  const float* x = row.x;
  if (row.gains || row.parts > 1 || length > row.depth) {
    __builtin_memset(copy + row.depth, 0, 4 * (length - row.depth));
    copy_normalized(std::exchange(x, copy), row.depth, row.gains, row.epsilon, copy);
  }
  for (int part = 0; part < row.parts; ++part) {
    for (int64_t first = 0, block = 0; first < length; first += row.block, ++block) {
      scales[block] = quantize_block(x + first, least(row.block, length - first), row.highest,
                                     codes + first, row.parts > 1 ? copy + first : nullptr);
    }
    stage_row(codes, scales, row.block, 0, row.row + part, to);
  }
}

// kWhole says that the tile has all its columns.
template <int kRows, bool kWhole>
BNNJAX_INLINE void write_rows(const TileResults& tile, int64_t row) {
  constexpr int kVectors = kTileColumns / kLanes;
  const int64_t columns = kWhole ? kTileColumns : tile.columns;
  const auto read = [&](const float* from, int v) BNNJAX_INLINE_LAMBDA {
    return v * kLanes < columns ? load_floats(from + v * kLanes, columns - v * kLanes) : Floats{};
  };
  const auto add_up = [&](Floats(&to)[kRows][kVectors], const float* sums,
                          const float* bias) BNNJAX_INLINE_LAMBDA {
    BNNJAX_EACH(to[r][v] = Floats{});
    for (int part = tile.parts; part--;) {
      const float* const own = sums + (row * tile.parts + part) * kTileColumns;
      BNNJAX_EACH(to[r][v] += load<Floats>(own + r * tile.parts * kTileColumns + v * kLanes));
    }
    if (bias) BNNJAX_EACH(to[r][v] += read(bias, v));
  };
  Floats y[kRows][kVectors], gate[kRows][kVectors];
  add_up(y, tile.sums, tile.bias);
  if (tile.gate != Gate::kNone) add_up(gate, tile.gate_sums, tile.gate_bias);
  if (tile.gate == Gate::kSilu) {
    activate(Step::kSilu, gate[0], kRows * kVectors);
    BNNJAX_EACH(y[r][v] *= gate[r][v]);
  } else if (tile.gate == Gate::kSquaredRelu) {
    BNNJAX_EACH(y[r][v] *= gate[r][v] < 0 ? Floats{} : gate[r][v] * gate[r][v]);
  }
  int64_t taken = 0;
  const auto take = [&](Floats(&to)[kVectors]) BNNJAX_INLINE_LAMBDA {
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) to[v] = read(tile.vectors + taken * tile.stride, v);
    ++taken;
  };
  apply_steps(y, *tile.epilogue, take, [&](int r, int v) BNNJAX_INLINE_LAMBDA {
    return read(tile.residual + (row + r) * tile.stride, v);
  });
  BNNJAX_EACH(if (v * kLanes < columns) store_first(tile.out + (row + r) * tile.stride + v * kLanes,
                                                    Words(y[r][v]), columns - v * kLanes));
}

void write_tile(const TileResults& results) {
  const TileResults tile = results;
  constexpr int kRows = kLanes < 8 ? 1 : kRegisters / 8;
  int64_t row = 0;
  for (; tile.columns == kTileColumns && row + kRows <= tile.rows; row += kRows) {
    write_rows<kRows, true>(tile, row);
  }
  for (; row < tile.rows; ++row) write_rows<1, false>(tile, row);
}
