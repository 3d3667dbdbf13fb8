// Quantizes the rows that meet prepared weights, and writes their results.

constexpr bool kHasShortSums = std::is_same_v<Dots, Shorts>;

// Where a dot product cannot take a whole byte of weights, it takes each nibble in turn.
constexpr bool splits_codes(int bits) { return bits > kDotBits; }

// A 16-bit sum gets half of a run's products, each of up to 127 times 2^(bits - 1).
int longest_run(int bits) {
  if (bits == 1) return 128;  // whose tables of sums fit the L1 cache
  if (!kHasShortSums) return kMostChunk;
  return splits_codes(bits) ? 32 : int(least(kMostChunk, 1024 >> bits));
}

// Rounds a block as `quant.Uniform` does, leaves what was rounded away in x, and returns the scale.
BNNJAX_INLINE float quantize_block(float* x, int64_t count, float highest, int8_t* codes) {
  Ints largest = {};  // compared as integers, NaN is the largest of all
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints magnitude = load<Ints>(x + i) & INT32_MAX;
    largest = magnitude > largest ? magnitude : largest;
  }
  const int32_t bits = lane_max<int32_t>(largest);
  float scale = load<float>(&bits) / highest;
  if (scale < 0x1p-126f) scale = 1;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats values = load<Floats>(x + i), steps = values / scale;
    const Floats half = Floats((Words(steps) & 1u << 31) | Words(splat(0x1.fffffep-2f)));
    const Ints rounded = __builtin_convertvector(steps + half, Ints);
    store(codes + i, low_bytes(rounded));
    store(x + i, multiply_add(to_floats(Words(rounded)), splat(-scale), values));
  }
  return scale;
}

BNNJAX_INLINE RunTerms terms_of(const int8_t* codes, int run, int code_bits, float scale) {
  // Sums of bytes that are raised by 128, in lanes of 16 bits. Even lanes hold the first two of
  // every four elements, which is how a dot product shares them between its halves.
  uint64_t lanes = 0;
  for (int i = 0; i < run; i += 8) {
    const uint64_t raised = load<uint64_t>(codes + i) ^ 0x8080808080808080;
    lanes += (raised & 0x00FF00FF00FF00FF) + (raised >> 8 & 0x00FF00FF00FF00FF);
  }
  lanes += lanes >> 32;
  const int first = int(lanes & 0xFFFF) - 64 * run, second = int(lanes >> 16 & 0xFFFF) - 64 * run;
  const int midpoint = splits_codes(code_bits) ? 8 : 1 << (code_bits - 1);
  const uint32_t start = kHasShortSums
                             ? uint16_t(-midpoint * first) | uint32_t(-midpoint * second) << 16
                             : uint32_t(-midpoint * (first + second));
  return {start, scale, scale * (first + second)};
}

void quantize_row(const RowToQuantize& row, const QuantizedRows& to) {
  const int64_t length = to.chunks * to.chunk;
  float* const x = row.workspace;
  int8_t* const codes = reinterpret_cast<int8_t*>(x + length);
  __builtin_memset(x + row.depth, 0, 4 * (length - row.depth));
  copy_normalized(row.x, row.depth, row.gains, row.epsilon, x);
  for (int64_t own = row.row; own < row.row + row.parts; ++own) {
    RunTerms* terms = to.terms + own;
    float* const scales = x + length + length / 4;
    for (int64_t first = 0, block = 0; first < length; first += row.block, ++block) {
      const int64_t count = least(row.block, length - first);
      scales[block] = quantize_block(x + first, count, row.highest, codes + first);
    }
    for (int64_t first = 0, block = 0; first < length; first += row.block, ++block) {
      for (int64_t k = first; k < least(first + row.block, length); k += to.run, terms += to.rows) {
        *terms = terms_of(codes + k, to.run, to.code_bits, scales[block]);
      }
    }
    for (int64_t chunk = 0; chunk < to.chunks; ++chunk) {
      int8_t* const bytes = to.bytes + (chunk * to.rows + own) * kMostChunk;
      __builtin_memcpy(bytes, codes + chunk * to.chunk, to.chunk);
    }
  }
}

void write_tile(const TileResults& tile) {
  constexpr int kRowsAhead = 12;  // they lie too far apart for the processor to foresee
  for (int64_t row = 0, fetched = 1; row < tile.rows; ++row) {
    for (; fetched < least(row + kRowsAhead, tile.rows); ++fetched) {
      prefetch<4 * kTileColumns, true>(tile.out, 4 * fetched * tile.stride);
      if (tile.residual) prefetch<4 * kTileColumns, true>(tile.residual, 4 * fetched * tile.stride);
    }
    for (int64_t column = 0; column < tile.columns; column += kLanes) {
      const int64_t count = tile.columns - column, place = row * tile.stride + column;
      const auto product = [&](const float* sums, const float* bias) BNNJAX_INLINE_LAMBDA {
        sums += row * tile.parts * kTileColumns + column;
        Floats total = {};
        for (int part = tile.parts; part--;) total += load<Floats>(sums + part * kTileColumns);
        return bias ? total + load_floats(bias + column, count) : total;
      };
      Floats y = product(tile.sums, tile.bias);
      if (tile.gate != Gate::kNone) {
        const Floats x = product(tile.gate_sums, tile.gate_bias);
        y *= tile.gate == Gate::kSilu ? x / (1 + exponential(-x)) : x < 0 ? Floats{} : x * x;
      }
      if (tile.residual) y += load_floats(tile.residual + place, count);
      store_first(tile.out + place, Words(y), count);
    }
  }
}
