// Few rows: the weights are unpacked in registers as they stream in from memory.

// The most rows that share the unpacking of a word. Popcounts have none, and for floats it is a
// small part of the work. The widest codes leave few registers for sums.
template <class Scheme>
constexpr int most_streamed_rows() {
  if (Scheme::kPlanes > 4) return 2;
  return Scheme::kIsFloat ? 4 : Scheme::kRounds == 1 ? 3 : 8;
}

// The rows of words are read side by side, a tile at a time. Prefetches run this many bytes ahead
// in all, and at the end of the rows go on with the next block of words.
constexpr int64_t kBytesInFlight = 4096;

// In columns.
BNNJAX_INLINE int64_t prefetch_distance(const Weights& w) {
  const int strips = kBytesInFlight / (4 * kStripColumns * int(w.count) * w.planes);
  return least((strips ? strips : 1) * kStripColumns, w.columns);
}

struct Lookahead {
  int64_t weights, scales;  // in bytes, and in columns
};

template <class Scheme, int kRows, int kVectors>
struct StreamReader {
  static constexpr int kWordSteps = Scheme::kRounds * Scheme::kPlanes;
  static constexpr int64_t most_steps = Scheme::kMostSteps;
  const Weights& w;
  const Lookahead ahead;
  const uint32_t* begun;
  const int64_t sums_stride, column;
  const uint32_t* at = w.words + column;
  int64_t staged = 0;  // bytes into each row
  const std::byte* rows[kRows] = {};

  BNNJAX_INLINE void add(typename Scheme::Sum (&sums)[kRows][kVectors], int64_t steps,
                         const Run* run) {
    Floats lowest[kVectors];
    load_lowest(w.runs, run, column, lowest);
    do {
      const int64_t from = opaque(staged);
      Words codes[kVectors][Scheme::kPlanes];
      const uint32_t* planes[Scheme::kPlanes];
      load_codes<Scheme>(w, at, false, planes, codes);
      const auto add_round = [&](int round) BNNJAX_INLINE_LAMBDA {
        BNNJAX_UNROLL
        for (int j = 0; j < Scheme::kPlanes; ++j) {
          const int step = round * Scheme::kPlanes + j;
          // Prefetches are spread over the steps, since a burst of them would stall the core.
          constexpr int kBytes = kVectors * kVectorBytes / Scheme::kRounds;
          if (round * kBytes % kLineBytes == 0) {
            prefetch<kBytes, true>(planes[j], ahead.weights + round * kBytes);
          }
          Words weights[kVectors];
          BNNJAX_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            weights[v] = Scheme::weights(codes[v][j], w.step, lowest[v]);
            codes[v][j] >>= Scheme::kShift;
          }
          BNNJAX_EACH(const Words a =
                          Scheme::activations(rows[r] + from + step * Scheme::kStepBytes);
                      sums[r][v] = in_register(Scheme::step(sums[r][v], a, weights[v])));
        }
      };
      // Unrolling pays where a round is short. Elsewhere it only slows the build.
      constexpr int kUnrolled = kRows == 1 && kWordSteps <= 8  ? Scheme::kRounds
                                : kRows * Scheme::kPlanes == 1 ? 4
                                                               : 1;
#pragma GCC unroll 1
      for (int first = 0; first < Scheme::kRounds; first += kUnrolled) {
        BNNJAX_UNROLL
        for (int round = 0; round < kUnrolled; ++round) add_round(first + round);
      }
      at = opaque(at + w.word_stride), staged += kWordSteps * Scheme::kStepBytes;
    } while (opaque(steps -= kWordSteps) > 0);
  }

  BNNJAX_INLINE void end_run(Floats (&sums)[kRows][kVectors], const Run& run) {
    const int64_t next = opaque(column) + ahead.scales;
    constexpr int kBytes = kVectors * kVectorBytes / 2;  // as float16 takes
    prefetch<kBytes, true>(run.scale, next * w.runs.scale_bytes);
    if (run.offset) prefetch<kBytes, true>(run.offset, next * w.runs.offset_bytes);
    if (!Scheme::kIsFloat && begun) {
      BNNJAX_EACH(sums[r][v] += to_floats(load<Words>(begun + r * sums_stride + v * kLanes)));
    }
  }
};

// These rows by all columns, in tiles as wide as the registers allow.
template <class Scheme, bool kScaled, int kRows>
__attribute__((noinline)) void stream_rows(const Block& block_in, const Weights& weights,
                                           int64_t row) {
  constexpr int kFit = (kRegisters - 4) / (Scheme::kPlanes + kRows + (kRows > 1));
  constexpr int kVectors = kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
  using Reader = StreamReader<Scheme, kRows, kVectors>;
  const Block block = block_in;  // copies, which the stores to the sums cannot alias
  const Weights w = weights;
  const int64_t distance = prefetch_distance(w);
  Lookahead ahead = {4 * distance, distance};
#pragma GCC unroll 1
  for (int64_t column = 0; column < w.columns; column = opaque(column + kVectors * kLanes)) {
    if (column + distance == w.columns) {
      ahead.weights += 4 * (w.next - w.columns);
      ahead.scales += w.runs.count * w.word_stride - w.columns;
    }
    const uint32_t* begun = block.begun ? block.begun + row * block.sums_stride + column : nullptr;
    tile<Scheme, kScaled, kRows, kVectors>(block,
                                           Reader{w, ahead, begun, block.sums_stride, column},
                                           w.count * Reader::kWordSteps, w.runs, row, column);
  }
}

// The rows from `row` on, in tiles of kRows and then in ever shorter ones.
template <class Scheme, bool kScaled, int kRows = most_streamed_rows<Scheme>()>
void stream_from(const Block& block, const Weights& w, int64_t row) {
  for (; row + kRows <= block.rows; row += kRows)
    stream_rows<Scheme, kScaled, kRows>(block, w, row);
  constexpr int kNext = kRows == 8 || Scheme::kIsFloat ? kRows / 2 : kRows - 1;
  if constexpr (kNext > 0) stream_from<Scheme, kScaled, kNext>(block, w, row);
}

template <class Scheme, bool kScaled>
void stream(const Block& block, const Weights& w) {
  stream_from<Scheme, kScaled>(block, w, 0);
}
