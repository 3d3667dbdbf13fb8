// Many rows by tiles of 1-bit prepared weights, by looking sums up instead of multiplying.
//
// The rows lie across the 16-bit lanes: row i in the low half of word i, and row kLanes + i in its
// high half. Each nibble of a column's bits indexes a table of the sums that it stands for. Making
// the tables costs as much as some 25 columns do, so many tiles share them.

constexpr int kLookupRows = 2 * kLanes, kLookupGroups = 4;

bool looks_up(const TileFormat& format, const QuantizedRows& x) {
  const bool is_faster = kHasShortSums || kLanes >= 8;
  const bool is_whole = x.run % 32 == 0 && x.run % kVectorBytes == 0;  // in words, and in vectors
  return is_faster && format.bits == 1 && is_whole && x.rows >= kLookupRows;
}

class BitLookups {
 public:
  // Rows past the last one repeat it.
  BitLookups(const Tiles& tiles, const QuantizedRows& x, int64_t first, int64_t rows)
      : tiles_(tiles), format_(*tiles.format), x_(x), first_(first), rows_(rows) {}

  // `sums` is [tile][row][kTileColumns], with `tile_stride` floats to a tile.
  void multiply(float* sums, int64_t tile_stride) {
    __builtin_memset(totals_, 0, tiles_.count * sizeof totals_[0]);
    for (int64_t chunk = 0, run = 0; chunk < x_.chunks; ++chunk) {
      for (int start = 0; start < format_.chunk; start += x_.run, ++run) {
        make_tables(x_.bytes + chunk * x_.rows * kMostChunk + start);
        for (int r = 0; r < kLookupRows; ++r) {
          const RunTerms& terms = x_.terms[run * x_.rows + row(r)];
          row_scales_[r] = terms.scale, row_sums_[r] = terms.scaled_sum;
        }
        for (int tile = 0; tile < tiles_.count; ++tile) {
          add_run(tiles_.first + tile * tiles_.stride + chunk * format_.end, start, totals_[tile]);
        }
      }
    }
    for (int tile = 0; tile < tiles_.count; ++tile) write(totals_[tile], sums + tile * tile_stride);
  }

 private:
  using Totals = Floats[kTileColumns][2];

  int64_t row(int r) const { return first_ + least(r, rows_ - 1); }

  void make_tables(const int8_t* bytes) {
    Words steps[2][8 * kLookupGroups];
    for (int half = 0; half < 2; ++half) {
      for (int step = 0; step < x_.run / 4; step += kLanes) {
        transpose_lanes(
            [&](int r) {
              return load<Words>(bytes + row(half * kLanes + r) * kMostChunk + 4 * step);
            },
            [&](int i, Words step_of_rows) { steps[half][step + i] = step_of_rows; });
      }
    }
    // Nibble n of byte j of a word holds element j of four steps, from step 4n on.
    for (int first = 0; first < x_.run / 4; first += 4) {
      for (int byte = 0; byte < 4; ++byte) {
        Shorts entries[16] = {};  // the midpoint is 1, so a clear bit takes its element off
        BNNJAX_UNROLL
        for (int bit = 0; bit < 4; ++bit) {
          const Words low = steps[0][first + bit] >> 8 * byte,
                      high = steps[1][first + bit] >> 8 * byte;
          const Shorts element = Shorts((low & 0xFF) << 8 | high << 24) >> 8;
          BNNJAX_UNROLL
          for (int i = 0; i < 1 << bit; ++i) entries[i + (1 << bit)] = entries[i] - element;
        }
        BNNJAX_UNROLL
        for (int i = 0; i < 16; ++i) tables_[first / 4][byte][15 - i] = entries[i];
      }
    }
  }

  __attribute__((noinline)) void add_run(const std::byte* chunk, int start, Totals& totals) const {
    BlockScales blocks[kMostChunk / kLeastBlock];
    read_scales(format_, chunk, blocks);
    const BlockScales& block = blocks[start / format_.block];
    // Each index is in units of 8 bytes, which an address can scale by itself.
    alignas(kLineBytes) uint8_t indices[2 * kLookupGroups][kTileColumns][4];
    const int groups = x_.run / 32;
    const std::byte* words = chunk + format_.codes + start / 32 * kTileRowBytes;
    for (int group = 0; group < groups; ++group, words += kTileRowBytes) {
      prefetch<kTileRowBytes, false>(words, format_.end);
      for (int c = 0; c < kTileColumns; c += kLanes) {
        const Words word = load<Words>(words + 4 * c);
        store(indices[2 * group][c], (word & 0x0F0F0F0F) * (kVectorBytes / 8));
        store(indices[2 * group + 1][c], (word >> 4 & 0x0F0F0F0F) * (kVectorBytes / 8));
      }
    }
    const Floats scales[] = {load<Floats>(row_scales_), load<Floats>(row_scales_ + kLanes)};
    const Floats sums[] = {load<Floats>(row_sums_), load<Floats>(row_sums_ + kLanes)};
    const bool has_offsets = format_.offset_bytes || format_.centre != 0;
    constexpr int kColumns = 4;
    for (int c = 0; c < kTileColumns; c += kColumns) {
      Shorts found[kColumns] = {};
      for (int nibble = 0; nibble < 2 * groups; ++nibble) {
        BNNJAX_UNROLL
        for (int i = 0; i < kColumns; ++i) {
          const uint32_t word = load<uint32_t>(indices[nibble][c + i]);
          BNNJAX_UNROLL
          for (int byte = 0; byte < 4; ++byte) {
            const auto* const table = reinterpret_cast<const uint64_t*>(tables_[nibble][byte]);
            found[i] = in_register(found[i] + load<Shorts>(table + (word >> 8 * byte & 255)));
          }
        }
      }
      BNNJAX_UNROLL
      for (int i = 0; i < 2 * kColumns; ++i) {
        const int column = c + i / 2, half = i % 2;
        const Words halves = Words(found[i / 2]),
                    run = Words(Ints(half ? halves : halves << 16) >> 16);
        Floats total = totals[column][half];
        if (has_offsets) total = multiply_add(splat(block.offset[column]), sums[half], total);
        totals[column][half] =
            multiply_add(to_floats(run), block.scale[column] * scales[half], total);
      }
    }
  }

  void write(const Totals& totals, float* sums) const {
    for (int half = 0; half < 2; ++half) {
      for (int c = 0; c < kTileColumns; c += kLanes) {
        transpose_lanes([&](int i) { return Words(totals[c + i][half]); },
                        [&](int i, Words of_row) {
                          const int r = half * kLanes + i;
                          if (r < rows_) store(sums + r * kTileColumns + c, of_row);
                        });
      }
    }
  }

  const Tiles& tiles_;
  const TileFormat& format_;
  const QuantizedRows& x_;
  const int64_t first_, rows_;
  float row_scales_[kLookupRows], row_sums_[kLookupRows];
  Shorts tables_[2 * kLookupGroups][4][16];
  Totals totals_[kMostTiles];
};

void multiply_tiles(const Tiles& tiles, const QuantizedRows& x, int64_t first, int64_t rows,
                    float* sums) {
  if (!looks_up(*tiles.format, x)) return multiply_by_dots(tiles, x, first, rows, sums);
  for (int64_t row = 0; row < rows; row += kLookupRows) {
    BitLookups(tiles, x, first + row, least(kLookupRows, rows - row))
        .multiply(sums + row * kTileColumns, rows * kTileColumns);
  }
}
