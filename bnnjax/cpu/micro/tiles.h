// The register tiles, written once for every way to multiply in arithmetic.h.

template <class Way>
int steps_for(int elements) {
  int steps = 0;
  while (steps < Way::kRounds * Way::kPlanes &&
         steps / Way::kPlanes * Way::kShift + steps % Way::kPlanes < elements) {
    ++steps;
  }
  return steps;
}

template <class Way>
BNNJAX_INLINE void load_codes(const Weights& w, const uint32_t* at, Words (&codes)[Way::kPlanes]) {
  // A way for four or eight planes also serves the narrower codes down to the next way's.
  const int planes = Way::kPlanes <= 2 ? Way::kPlanes : w.planes;
  BNNJAX_UNROLL
  for (int i = 0; i < Way::kPlanes; ++i) {
    codes[i] = i < planes ? load<Words>(at + i * w.plane_stride) : Words{};
    if (Way::kRounds > 1) codes[i] ^= i == planes - 1 ? w.flip : 0;  // popcounts take raw planes
  }
  transpose(codes);
}

BNNJAX_INLINE void write_sums(uint32_t* to, Floats sums, int32_t, bool accumulate) {
  store(to, accumulate ? sums + load<Floats>(to) : sums);
}

BNNJAX_INLINE void write_sums(uint32_t* to, Words sums, int32_t multiplier, bool accumulate) {
  sums *= uint32_t(multiplier);
  store(to, accumulate ? sums + load<Words>(to) : sums);
}

template <class Way, int kRows, int kVectors>
BNNJAX_INLINE void write_tile(const Block& block, uint32_t* to,
                              typename Way::Sum (&sums)[kRows][kVectors], bool accumulate) {
  BNNJAX_UNROLL
  for (int r = 0; r < kRows; ++r) {
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      write_sums(to + r * block.sums_stride + v * kLanes, Way::total(in_register(sums[r][v])),
                 block.multiplier, accumulate);
    }
  }
}

template <class Way, int kVectors>
void unpack(const Weights& weights, const Panel& panel, int64_t first_step, int64_t steps) {
  const Weights w = weights;
  for (int64_t column = 0; column < w.columns; column += kVectors * kLanes) {
    Words* out = reinterpret_cast<Words*>(panel.data) + column / kLanes * panel.steps;
    out += first_step * kVectors;
    for (int64_t word = 0, step = 0; word < w.count; ++word) {
      Words codes[kVectors][Way::kPlanes];
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        load_codes<Way>(w, w.words + word * w.word_stride + column + v * kLanes, codes[v]);
      }
      for (int round = 0; round < Way::kRounds; ++round) {
        BNNJAX_UNROLL
        for (int j = 0; j < Way::kPlanes; ++j) {
          if (step++ >= steps) break;
          BNNJAX_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            *out++ = Way::weights(codes[v][j], w, column + v * kLanes);
            codes[v][j] >>= Way::kShift;
          }
        }
      }
    }
  }
}

template <class Way, int kRows, int kVectors>
BNNJAX_INLINE void panel_tile(const Block& block, const Panel& panel, int64_t row, int64_t column) {
  const std::byte* rows[kRows];
  BNNJAX_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = block.staged + block.row_offsets[row + r];
  const Words* w = reinterpret_cast<const Words*>(panel.data) + column / kLanes * panel.steps;
  w += panel.first_step * kVectors;
  for (int64_t first = panel.first_step; first < panel.end_step; first += Way::kMostSteps) {
    const int64_t* offset = panel.step_offsets + first;
    const int64_t* const end = offset + least(Way::kMostSteps, panel.end_step - first);
    typename Way::Sum sums[kRows][kVectors] = {};
    do {
      Words weights[kVectors];
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = in_register(*w++);
      BNNJAX_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words a = in_register(Way::activations(rows[r] + *offset));
        BNNJAX_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Way::step(sums[r][v], a, weights[v]);
        }
      }
    } while (++offset != end);
    uint32_t* to = block.sums + row * block.sums_stride + column;
    if (block.accumulate || first > 0) {
      write_tile<Way>(block, to, sums, true);
    } else {
      write_tile<Way>(block, to, sums, false);
    }
  }
}

template <class Way, int kRows, int kVectors>
void multiply(const Block& block_in, const Panel& panel_in) {
  const Block block = block_in;  // copies, which the stores to the sums cannot alias
  const Panel panel = panel_in;
  for (int64_t column = 0; column < panel.columns; column += kVectors * kLanes) {
    int64_t row = 0;
    for (; row + kRows <= block.rows; row += kRows) {
      panel_tile<Way, kRows, kVectors>(block, panel, row, column);
    }
    for (; row + 2 <= block.rows; row += 2) panel_tile<Way, 2, kVectors>(block, panel, row, column);
    if (row < block.rows) panel_tile<Way, 1, kVectors>(block, panel, row, column);
  }
}

template <class Way, int kRows, int kVectors>
BNNJAX_INLINE void stream_tile(const Block& block, const Weights& w, int64_t row, int64_t column) {
  constexpr int kWordBytes = Way::kRounds * Way::kPlanes * Way::kStepBytes;
  constexpr int64_t kMostWords = Way::kMostSteps / (Way::kRounds * Way::kPlanes);
  const std::byte* rows[kRows];
  BNNJAX_UNROLL
  for (int r = 0; r < kRows; ++r) rows[r] = block.staged + block.row_offsets[row + r];
  for (int64_t first = 0; first < w.count; first += kMostWords) {
    typename Way::Sum sums[kRows][kVectors] = {};
    for (int64_t word = first, end = least(first + kMostWords, w.count); word < end; ++word) {
      Words codes[kVectors][Way::kPlanes];
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        load_codes<Way>(w, w.words + word * w.word_stride + column + v * kLanes, codes[v]);
      }
#pragma GCC unroll 4
      for (int round = 0; round < Way::kRounds; ++round) {
        BNNJAX_UNROLL
        for (int j = 0; j < Way::kPlanes; ++j) {
          const int64_t at = word * kWordBytes + (round * Way::kPlanes + j) * Way::kStepBytes;
          Words a[kRows];
          BNNJAX_UNROLL
          for (int r = 0; r < kRows; ++r) a[r] = Way::activations(rows[r] + at);
          BNNJAX_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Words weights = Way::weights(codes[v][j], w, column + v * kLanes);
            BNNJAX_UNROLL
            for (int r = 0; r < kRows; ++r) {
              sums[r][v] = in_register(Way::step(sums[r][v], a[r], weights));
            }
            codes[v][j] >>= Way::kShift;
          }
        }
      }
    }
    write_tile<Way>(block, block.sums + row * block.sums_stride + column, sums,
                    block.accumulate || first > 0);
  }
}

constexpr int kStreamRows = 3;

template <class Way>
void stream(const Block& block_in, const Weights& weights) {
  const Block block = block_in;
  const Weights w = weights;
  constexpr int kVectors = 8 * Way::kPlanes <= kRegisters ? 4 : 2;
  constexpr int kFewerVectors = kRegisters < 32 ? kVectors / 2 : kVectors;
  for (int64_t strip = 0; strip < w.columns; strip += kStripColumns) {
    int64_t row = 0;
    for (; row + kStreamRows <= block.rows; row += kStreamRows) {
      for (int c = 0; c < kStripColumns; c += kFewerVectors * kLanes) {
        stream_tile<Way, kStreamRows, kFewerVectors>(block, w, row, strip + c);
      }
    }
    for (; row < block.rows; ++row) {
      for (int c = 0; c < kStripColumns; c += kVectors * kLanes) {
        stream_tile<Way, 1, kVectors>(block, w, row, strip + c);
      }
    }
  }
}

// `kSums` is how many vectors of sums the tile keeps in registers. Ways that differ only in how
// they unpack share the tile of `Tile`.
template <class Way, int kSums, class Tile = Way>
Method method_of(Form form) {
  constexpr int kWide = kRegisters < 32 ? 2 : 4;
  constexpr int kNarrow = 2 * kWide * kLanes > kStripColumns ? kWide / 2 : kWide;
  Method method = {};
  method.steps_per_word = Way::kRounds * Way::kPlanes;
  method.step_bytes = Way::kStepBytes;
  method.panel_bytes = 4;
  method.steps_for = steps_for<Way>;
  method.stage = Way::stage;
  if (form == Form::kStream) {
    method.tile_rows = kStreamRows;
    method.tile_columns = kStripColumns;
    method.stream = stream<Way>;
  } else if (form == Form::kNarrowPanel) {
    constexpr int kRows = kSums / kNarrow < 8 ? kSums / kNarrow : 8;  // a pointer register each
    method.tile_rows = kRows;
    method.tile_columns = kNarrow * kLanes;
    method.unpack = unpack<Way, kNarrow>;
    method.multiply = multiply<Tile, kRows, kNarrow>;
  } else {
    method.tile_rows = kSums / kWide;
    method.tile_columns = kWide * kLanes;
    method.unpack = unpack<Way, kWide>;
    method.multiply = multiply<Tile, kSums / kWide, kWide>;
  }
  return method;
}
