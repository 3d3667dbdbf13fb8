// Multiplies quantized rows by a tile of prepared weights, a chunk at a time.
//
// One or two rows unpack the codes in registers. More rows share a chunk that is unpacked into the
// L1 cache. Both do the same arithmetic, so a row's result does not depend on the rows beside it.

constexpr int kTileVectors = kTileColumns / kLanes;
constexpr int kTileRowBytes = 4 * kTileColumns;  // a word for each column
constexpr int kPrefetchedBytes = 3072;           // ahead of the weights in use

// A step is four elements of each column, and eight steps make a group.
template <int kParts>
struct StepCodes {
  Words parts[kParts];  // the whole codes, or their high and low nibbles
};

template <int kBits>
struct PackedCodes {
  static constexpr int kParts = splits_codes(kBits) ? 2 : 1, kGroupBytes = kBits * kTileRowBytes;
  static constexpr bool kIsInMemory = true;

  BNNJAX_INLINE StepCodes<kParts> read(const std::byte* group, int step) const {
    Words codes = {};
    int lowest = 0;  // the bits that earlier planes hold, and so also their words
    BNNJAX_UNROLL
    for (int width = 8; width; width /= 2) {
      if (!(kBits & width)) continue;
      const int fields = 8 / width, shift = step % fields * width - lowest;
      const Words word = load<Words>(group + (lowest + step / fields) * kTileRowBytes);
      const uint32_t mask = ((1u << width) - 1) * 0x01010101u << lowest;
      codes |= (shift < 0 ? word << -shift : word >> shift) & mask;
      lowest += width;
    }
    if constexpr (kParts == 1)
      return {{codes}};
    else
      return {{codes >> 4 & 0x0F0F0F0F, codes & 0x0F0F0F0F}};
  }
};

struct CodebookCodes {
  static constexpr int kParts = PackedCodes<8>::kParts, kGroupBytes = PackedCodes<4>::kGroupBytes;
  static constexpr bool kIsInMemory = true;
  Words tables[kParts];

  explicit CodebookCodes(const int8_t* codebook) {
    const Words raised = repeat_16_bytes(codebook) ^ 0x80808080;
    tables[0] = kParts == 1 ? raised : raised >> 4 & 0x0F0F0F0F;
    if constexpr (kParts == 2) tables[1] = raised & 0x0F0F0F0F;
  }

  BNNJAX_INLINE StepCodes<kParts> read(const std::byte* group, int step) const {
    const Words index = PackedCodes<4>().read(group, step).parts[0];
    StepCodes<kParts> codes;
    for (int i = 0; i < kParts; ++i) codes.parts[i] = shuffle_bytes(tables[i], index);
    return codes;
  }
};

template <int kPartsOfCode>
struct UnpackedCodes {
  static constexpr int kParts = kPartsOfCode, kGroupBytes = 8 * kParts * kTileRowBytes;
  static constexpr bool kIsInMemory = false;

  BNNJAX_INLINE StepCodes<kParts> read(const std::byte* group, int step) const {
    StepCodes<kParts> codes;
    for (int i = 0; i < kParts; ++i) {
      codes.parts[i] = load<Words>(group + (step * kParts + i) * kTileRowBytes);
    }
    return codes;
  }
};

// For each block of a chunk: a weight is `scale * (u - midpoint) + offset`.
struct BlockScales {
  alignas(kLineBytes) float scale[kTileColumns];
  float offset[kTileColumns];
};

// Where the weights' scales are, or their offsets.
template <class Store>
BNNJAX_INLINE void for_each_real(const TileFormat& format, const std::byte* reals, int bytes,
                                 const std::byte* factors, Store store_real) {
  const int blocks = format.blocks;
  const auto real = [&](int index) BNNJAX_INLINE_LAMBDA {
    return bytes == 2 ? load_reals<2>(reals + 2 * index) : load_reals<4>(reals + 4 * index);
  };
  if (!format.factor_bits) {
    for (int block = 0; block < blocks; ++block) {
      BNNJAX_UNROLL
      for (int c = 0; c < kTileColumns; c += kLanes)
        store_real(block, c, real(block * kTileColumns + c));
    }
    return;
  }
  for (int c = 0; c < kTileColumns; c += kLanes) {
    const Floats shared = real(c);
    const std::byte* at = factors + 4 * c;
    for (int block = 0; block < blocks; at += kTileRowBytes) {
      const Words word = load<Words>(at);
      if (format.factor_bits == 4) {
        BNNJAX_UNROLL
        for (int i = 0; i < 8; ++i) store_real(block++, c, shared * to_floats(word >> 4 * i & 15));
      } else {
        BNNJAX_UNROLL
        for (int i = 3; i >= 0; --i) {
          store_real(block++, c, shared * to_floats(Words(Ints(word << 8 * i) >> 24)));
        }
      }
    }
  }
}

void read_scales(const TileFormat format, const std::byte* chunk, BlockScales* __restrict blocks) {
  const auto scales = [&](auto store_real) BNNJAX_INLINE_LAMBDA {
    for_each_real(format, chunk, format.scale_bytes, chunk + format.scale_factors, store_real);
  };
  if (format.step == 1 && (format.offset_bytes || format.centre == 0)) {
    scales([&](int block, int c, Floats scale) { store(blocks[block].scale + c, scale); });
  } else {
    scales([&](int block, int c, Floats scale) {
      store(blocks[block].scale + c, scale * format.step);
      store(blocks[block].offset + c, scale * format.centre);
    });
  }
  if (!format.offset_bytes) return;
  const Floats centre = splat(format.centre / format.step);
  for_each_real(format, chunk + format.offsets, format.offset_bytes, chunk + format.offset_factors,
                [&](int block, int c, Floats offset) {
                  const Floats scale = load<Floats>(blocks[block].scale + c);
                  store(blocks[block].offset + c, multiply_add(scale, centre, offset));
                });
}

// Some rows of one chunk of activations, and what they meet.
struct ChunkProduct {
  const int8_t* bytes;
  const RunTerms* terms;
  int64_t terms_stride;
  int groups, groups_per_run;
  int block_shift;  // from the index of a run to that of its block
  bool has_offsets;
  const std::byte* codes;
  const BlockScales* blocks;
  float* sums;
  // Few rows take the runs of two tiles in turn, since memory serves two streams faster than one.
  int tiles;
  int64_t tile_stride;
};

constexpr int kMostBlocks = kMostChunk / kLeastBlock;

// A run is half a group, or whole groups.
template <int kRows, int kMostVectors, bool kHalves, class Codes>
BNNJAX_INLINE void multiply_chunk(const Codes& codes, const ChunkProduct p) {
  constexpr int kVectors = kTileVectors < kMostVectors ? kTileVectors : kMostVectors;
  Dots dots[kRows][kVectors][Codes::kParts];
  const RunTerms* terms;
  const std::byte* group;
  const int8_t* bytes;
  int run, tile, column;
  const auto start = [&]() BNNJAX_INLINE_LAMBDA {
    BNNJAX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        dots[r][v][0] = Dots(splat(terms[r].start));
        if constexpr (Codes::kParts == 2) dots[r][v][1] = Dots{};
      }
    }
  };
  // Each step asks for its share of a later group. A burst of requests would stall the core.
  const auto fetch = [&](int step) BNNJAX_INLINE_LAMBDA {
    constexpr int kPasses = kTileVectors / kVectors;
    constexpr int kLines = (Codes::kGroupBytes / kLineBytes + kPasses - 1) / kPasses;
    const std::byte* const own =
        group - 4 * column + column / (kVectors * kLanes) * kLines * kLineBytes;
    BNNJAX_UNROLL
    for (int line = step * kLines / 8; line < (step + 1) * kLines / 8; ++line) {
      __builtin_prefetch(
          reinterpret_cast<const void*>(uintptr_t(own) + kPrefetchedBytes + line * kLineBytes));
    }
  };
  const auto add = [&](int step) BNNJAX_INLINE_LAMBDA {
    StepCodes<Codes::kParts> weights[kVectors];
    BNNJAX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words a = splat(load<uint32_t>(bytes + r * kMostChunk + 4 * step));
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (r == 0) weights[v] = codes.read(group + v * kVectorBytes, step);
        BNNJAX_UNROLL
        for (int i = 0; i < Codes::kParts; ++i) {
          dots[r][v][i] = in_register(add_dots(dots[r][v][i], a, weights[v].parts[i]));
        }
      }
    }
  };
  const auto scale = [&](auto has_offsets) BNNJAX_INLINE_LAMBDA {
    const BlockScales& block = p.blocks[tile * kMostBlocks + (run++ >> p.block_shift)];
    float* const sums = p.sums + tile * kRows * kTileColumns;
    BNNJAX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats row_scale = splat(terms[r].scale), row_sum = splat(terms[r].scaled_sum);
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int c = column + v * kLanes;
        Words total = total_dots(dots[r][v][0]);
        if constexpr (Codes::kParts == 2) total = (total << 4) + total_dots(dots[r][v][1]);
        Floats sum = load<Floats>(sums + r * kTileColumns + c);
        if (has_offsets) sum = multiply_add(load<Floats>(block.offset + c), row_sum, sum);
        sum = multiply_add(to_floats(total), load<Floats>(block.scale + c) * row_scale, sum);
        store(sums + r * kTileColumns + c, sum);
      }
    }
    terms += p.terms_stride;
  };
  const auto finish = [&]() BNNJAX_INLINE_LAMBDA {
    p.has_offsets ? scale(std::true_type()) : scale(std::false_type());
  };

  const int groups = kHalves ? 1 : p.groups_per_run;
  for (int first = 0, first_run = 0; first < p.groups; first += groups, first_run += 1 + kHalves) {
    for (tile = 0; tile < (Codes::kIsInMemory ? p.tiles : 1); ++tile) {
      for (column = 0; column < kTileColumns; column += kVectors * kLanes) {
        run = first_run, terms = p.terms + run * p.terms_stride, bytes = p.bytes + 32 * first;
        group = p.codes + tile * p.tile_stride + first * Codes::kGroupBytes + 4 * column;
        start();
        int left = groups;
        do {
          BNNJAX_UNROLL
          for (int step = 0; step < 8; ++step) {
            if (kHalves && step == 4) finish(), start();
            if constexpr (Codes::kIsInMemory) fetch(step);
            add(step);
          }
          group += Codes::kGroupBytes, bytes += 32;
        } while (--left);
        finish();
      }
    }
  }
}

template <int kRows, int kMostVectors, class Codes>
BNNJAX_INLINE void multiply_columns(const Codes& codes, const ChunkProduct& p) {
  p.groups_per_run ? multiply_chunk<kRows, kMostVectors, false>(codes, p)
                   : multiply_chunk<kRows, kMostVectors, true>(codes, p);
}

template <int kParts, int kRows = kRegisters / 4>
void multiply_rows(ChunkProduct p, int64_t rows) {
  for (; rows >= kRows; rows -= kRows) {
    multiply_columns<kRows, 2 / kParts>(UnpackedCodes<kParts>(), p);
    p.bytes += kRows * kMostChunk, p.terms += kRows, p.sums += kRows * kTileColumns;
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_rows<kParts, (kRows > 4 ? 4 : kRows - 1)>(p, rows);
  }
}

template <class Codes>
__attribute__((noinline)) void multiply_any_rows(const Codes codes, ChunkProduct p, int64_t rows) {
  if (rows == 1) return multiply_columns<1, kRegisters / 4 / Codes::kParts>(codes, p);
  if (rows == 2) return multiply_columns<2, kRegisters / 8 / Codes::kParts>(codes, p);
  using Unpacked = UnpackedCodes<Codes::kParts>;
  alignas(kLineBytes) std::byte unpacked[kMostChunk / 32 * Unpacked::kGroupBytes];
  for (int group = 0; group < p.groups; ++group, p.codes += Codes::kGroupBytes) {
    prefetch<Codes::kGroupBytes, true>(p.codes, 2 * kPrefetchedBytes);
    for (int byte = 0; byte < kTileRowBytes; byte += kVectorBytes) {
      std::byte* to = unpacked + group * Unpacked::kGroupBytes + byte;
      BNNJAX_UNROLL
      for (int step = 0; step < 8; ++step) {
        for (const Words part : codes.read(p.codes + byte, step).parts) {
          store(to, part), to += kTileRowBytes;
        }
      }
    }
  }
  p.codes = unpacked;
  multiply_rows<Codes::kParts>(p, rows);
}

void multiply_by_dots(const Tiles& tiles, const QuantizedRows& x, int64_t first, int64_t rows,
                      float* sums) {
  const TileFormat& format = *tiles.format;
  ChunkProduct p = {};
  p.tiles = rows <= 2 && tiles.count > 1 ? 2 : 1, p.tile_stride = tiles.stride;
  BlockScales blocks[2 * kMostBlocks];
  p.bytes = x.bytes + first * kMostChunk, p.terms = x.terms + first, p.terms_stride = x.rows;
  p.groups = format.chunk / 32, p.groups_per_run = x.run / 32;
  p.block_shift = __builtin_ctz(format.block == format.chunk ? kMostChunk : format.block / x.run);
  p.has_offsets = format.offset_bytes || format.centre != 0;
  p.blocks = blocks, p.sums = sums;
  const int64_t terms_per_chunk = format.chunk / x.run * x.rows;
  __builtin_memset(sums, 0, 4 * p.tiles * rows * kTileColumns);
  const std::byte* chunk = tiles.first;
  for (int64_t i = 0; i < x.chunks; ++i, chunk += format.end) {
    for (int tile = 0; tile < p.tiles; ++tile) {
      const std::byte* const own = chunk + tile * tiles.stride;
      for (int byte = 0; byte < format.codes; byte += kLineBytes) {
        prefetch<kLineBytes, true>(own + byte, kPrefetchedBytes << (rows > 2));
      }
      read_scales(format, own, blocks + tile * kMostBlocks);
    }
    p.codes = chunk + format.codes;
    switch (format.has_codebook ? 0 : format.bits) {
      case 0: multiply_any_rows(CodebookCodes(format.codebook), p, rows); break;
      case 1: multiply_any_rows(PackedCodes<1>(), p, rows); break;
      case 2: multiply_any_rows(PackedCodes<2>(), p, rows); break;
      case 3: multiply_any_rows(PackedCodes<3>(), p, rows); break;
      case 4: multiply_any_rows(PackedCodes<4>(), p, rows); break;
      case 5: multiply_any_rows(PackedCodes<5>(), p, rows); break;
      case 6: multiply_any_rows(PackedCodes<6>(), p, rows); break;
      default: multiply_any_rows(PackedCodes<8>(), p, rows);
    }
    p.bytes += x.rows * kMostChunk, p.terms += terms_per_chunk;
  }
  if (tiles.count == p.tiles) return;
  const Tiles rest = {&format, tiles.first + p.tiles * tiles.stride, tiles.stride,
                      tiles.count - p.tiles};
  multiply_by_dots(rest, x, first, rows, sums + p.tiles * rows * kTileColumns);
}
