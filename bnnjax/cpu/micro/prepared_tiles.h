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
  Words parts[kParts];  // as bytes; or widened, the even ones and then the odd ones
};

template <int kBits>
BNNJAX_INLINE auto for_dots(Words codes) {
  if constexpr (widens_codes(kBits)) {
    return StepCodes<2>{{codes & 0x00FF00FF, Words(Halves(codes) >> 8)}};
  } else {
    return StepCodes<1>{{centres_codes(kBits) ? codes ^ 0x80808080 : codes}};
  }
}

template <int kBits>
struct PackedCodes {
  static constexpr int kParts = widens_codes(kBits) ? 2 : 1, kGroupBytes = kBits * kTileRowBytes;
  static constexpr bool kIsInMemory = true;

  BNNJAX_INLINE auto read(const std::byte* group, int step) const {
    return for_dots<kBits>(bytes(group, step));
  }

  BNNJAX_INLINE Words bytes(const std::byte* group, int step) const {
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
    return codes;
  }
};

struct CodebookCodes {
  static constexpr int kParts = PackedCodes<8>::kParts, kGroupBytes = PackedCodes<4>::kGroupBytes;
  static constexpr bool kIsInMemory = true;
  Words table;

  explicit CodebookCodes(const int8_t* codebook) : table(repeat_16_bytes(codebook) ^ 0x80808080) {}

  BNNJAX_INLINE auto read(const std::byte* group, int step) const {
    return for_dots<8>(bytes(group, step));
  }

  BNNJAX_INLINE Words bytes(const std::byte* group, int step) const {
    return shuffle_bytes(table, PackedCodes<4>().bytes(group, step));
  }
};

template <class Visit>
BNNJAX_INLINE void with_codes(const TileFormat& format, Visit visit) {
  switch (format.has_codebook ? 0 : format.bits) {
    case 0: return visit(CodebookCodes(format.codebook));
    case 1: return visit(PackedCodes<1>());
    case 2: return visit(PackedCodes<2>());
    case 3: return visit(PackedCodes<3>());
    case 4: return visit(PackedCodes<4>());
    case 5: return visit(PackedCodes<5>());
    case 6: return visit(PackedCodes<6>());
    default: return visit(PackedCodes<8>());
  }
}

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
  // As in Tiles, in the last chunk. They lie too far apart for the processor to foresee.
  const float *out, *residual;
  int64_t out_stride;

  BNNJAX_INLINE void skip_rows(int rows, int row_bytes) {
    bytes += rows * row_bytes, terms += rows, sums += rows * kTileColumns;
    for (int r = 0; out && r < rows; ++r, out += out_stride) {
      prefetch<kTileRowBytes, false>(out, 0);
      if (residual)
        prefetch<kTileRowBytes, false>(std::exchange(residual, residual + out_stride), 0);
    }
  }
};

constexpr int kMostBlocks = kMostChunk / kLeastBlock;

// Scales a run's integer sums, and adds them to the floats.
template <int kRows, int kVectors, class Total>
BNNJAX_INLINE void add_run(Total total, const RunTerms* terms, const BlockScales& block,
                           bool has_offsets, int column, float* sums) {
  const auto add = [&](auto has_offsets) BNNJAX_INLINE_LAMBDA {
    for_tile<kRows, kVectors>([&](int r, int v) BNNJAX_INLINE_LAMBDA {
      const int c = column + v * kLanes;
      Floats sum = load<Floats>(sums + r * kTileColumns + c);
      if (has_offsets)
        sum = multiply_add(load<Floats>(block.offset + c), splat(terms[r].scaled_sum), sum);
      const Floats scale = load<Floats>(block.scale + c) * splat(terms[r].scale);
      store(sums + r * kTileColumns + c, multiply_add(to_floats(total(r, v)), scale, sum));
    });
  };
  has_offsets ? add(std::true_type()) : add(std::false_type());
}

// A run is half a group, or whole groups.
template <int kRows, int kMostVectors, bool kHalves, class Codes>
BNNJAX_INLINE void multiply_chunk(const Codes& codes, const ChunkProduct p) {
  constexpr int kVectors = kTileVectors < kMostVectors ? kTileVectors : kMostVectors;
  constexpr bool kIsWide = Codes::kParts == 2;
  using Sum = std::conditional_t<kIsWide, Words, Dots>;
  Sum dots[kRows][kVectors];
  const RunTerms* terms;
  const std::byte* group;
  const int8_t* bytes;
  int run, tile, column;
  const auto start = [&]() BNNJAX_INLINE_LAMBDA {
    BNNJAX_EACH(dots[r][v] = Sum(splat(terms[r].start)));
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
    for_tile<Codes::kParts, 1>([&](int part, int) BNNJAX_INLINE_LAMBDA {
      Words a, weights[kVectors];
      const int8_t* const own = bytes + part * kMostChunk + 4 * step;
      for_tile<kRows, kVectors>([&](int r, int v) BNNJAX_INLINE_LAMBDA {
        if (v == 0) a = splat(load<uint32_t>(own + r * Codes::kParts * kMostChunk));
        if (r == 0) weights[v] = codes.read(group + v * kVectorBytes, step).parts[part];
        if constexpr (kIsWide) {
          dots[r][v] = in_register(dots[r][v] + pair_dots(a, weights[v]));
        } else {
          dots[r][v] = in_register(add_dots(dots[r][v], a, weights[v]));
        }
      });
    });
  };
  const auto finish = [&]() BNNJAX_INLINE_LAMBDA {
    const auto total = [&](int r, int v) BNNJAX_INLINE_LAMBDA {
      return kIsWide ? Words(dots[r][v]) : total_dots(Dots(dots[r][v]));
    };
    add_run<kRows, kVectors>(total, terms, p.blocks[tile * kMostBlocks + (run++ >> p.block_shift)],
                             p.has_offsets, column, p.sums + tile * kRows * kTileColumns);
    terms += p.terms_stride;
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

template <int kParts, int kRows = kParts == 2 ? kRegisters * 3 / 8 : kRegisters / 4>
void multiply_rows(ChunkProduct p, int64_t rows) {
  for (; rows >= kRows; rows -= kRows) {
    multiply_columns<kRows, 2>(UnpackedCodes<kParts>(), p);
    p.skip_rows(kRows, kParts * kMostChunk);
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

// Where a run's sums start: with its midpoint, and the products of its outliers.
BNNJAX_INLINE void start_run(const RunTerms& terms, const Outlier* outliers, int64_t stride,
                             const std::byte* codes, Words (&to)[kTileVectors]) {
  Words sums[kTileVectors];
  BNNJAX_UNROLL
  for (Words& sum : sums) sum = splat(terms.start);
  for (int i = terms.first_outlier; i < terms.end_outlier; ++i) {
    const Outlier& own = outliers[i * stride];
    BNNJAX_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Words w = load<Words>(codes + own.step * kTileRowBytes + v * kVectorBytes);
      sums[v] += pair_dots(splat(own.even), w & 0x00FF00FF) +
                 pair_dots(splat(own.odd), Words(Halves(w) >> 8));
    }
  }
  BNNJAX_UNROLL
  for (int v = 0; v < kTileVectors; ++v) to[v] = sums[v];
}

// 8-bit weights as they lie, by bytes whose outliers are set apart. Two steps share a 16-bit sum,
// which takes five instructions where widened codes take eight.
template <int kRows = kRegisters * 3 / 16>
void multiply_bytes(ChunkProduct p, const Outlier* outliers, int64_t stride, int64_t rows,
                    const std::byte* ahead) {
  constexpr int kVectors = 2;
  for (; rows >= kRows; rows -= kRows, outliers += kRows) {
    for (int run = 0, first = 0; first < p.groups; ++run, first += p.groups_per_run) {
      const RunTerms* const terms = p.terms + run * p.terms_stride;
      Words starts[kRows][kTileVectors];
      for (int r = 0; r < kRows; ++r) start_run(terms[r], outliers + r, stride, p.codes, starts[r]);
      for (int column = 0; column < kTileColumns; column += kVectors * kLanes) {
        Words sums[kRows][kVectors], w[2][kVectors], a[2];
        BNNJAX_EACH(sums[r][v] = starts[r][column / kLanes + v]);
        const std::byte* codes = p.codes + 8 * first * kTileRowBytes + 4 * column;
        const int8_t* bytes = p.bytes + 32 * first;
        for (const int8_t* const end = bytes + 32 * p.groups_per_run; bytes != end; bytes += 32) {
          prefetch<2 * kLineBytes, false>(
              std::exchange(ahead, ahead + 2 * kLineBytes *
                                               (ahead < p.codes + 3 * kMostChunk * kTileColumns)),
              0);
          BNNJAX_UNROLL
          for (int step = 0; step < 8; step += 2, codes += 2 * kTileRowBytes) {
            for_tile<kRows, kVectors>([&](int r, int v) BNNJAX_INLINE_LAMBDA {
              Dots dots = {};
              BNNJAX_UNROLL
              for (int i = 0; i < 2; ++i) {
                if (v == 0) a[i] = splat(load<uint32_t>(bytes + r * kMostChunk + 4 * (step + i)));
                if (r == 0) w[i][v] = load<Words>(codes + i * kTileRowBytes + v * kVectorBytes);
                dots = add_dots(dots, a[i], w[i][v]);
              }
              sums[r][v] = in_register(sums[r][v] + total_dots(dots));
            });
          }
        }
        add_run<kRows, kVectors>([&](int r, int v) BNNJAX_INLINE_LAMBDA { return sums[r][v]; },
                                 terms, p.blocks[run >> p.block_shift], p.has_offsets, column,
                                 p.sums);
      }
    }
    p.skip_rows(kRows, kMostChunk);
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_bytes<1>(p, outliers, stride, rows, ahead);
  }
}

void multiply_by_dots(const Tiles& tiles, const QuantizedRows& x, int64_t first, int64_t rows,
                      float* sums) {
  const TileFormat& format = *tiles.format;
  ChunkProduct p = {};
  p.tiles = rows <= 2 && tiles.count > 1 && !x.outliers ? 2 : 1, p.tile_stride = tiles.stride;
  BlockScales blocks[2 * kMostBlocks];
  p.bytes = x.bytes + first * x.row_bytes, p.terms = x.terms + first, p.terms_stride = x.rows;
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
    if (i + 1 == x.chunks)
      p.out = tiles.out, p.residual = tiles.residual, p.out_stride = tiles.out_stride;
    if (kSetsOutliersApart && x.outliers) {
      multiply_bytes(p, x.outliers + i * x.rows + first, x.chunks * x.rows, rows,
                     chunk + format.end);
    } else {
      with_codes(format,
                 [&](auto codes) BNNJAX_INLINE_LAMBDA { multiply_any_rows(codes, p, rows); });
    }
    p.bytes += x.rows * x.row_bytes, p.terms += terms_per_chunk;
  }
  if (tiles.count == p.tiles) return;
  const Tiles rest = {&format,
                      tiles.first + p.tiles * tiles.stride,
                      tiles.stride,
                      tiles.count - p.tiles,
                      nullptr,
                      nullptr,
                      0};
  multiply_by_dots(rest, x, first, rows, sums + p.tiles * rows * kTileColumns);
}
