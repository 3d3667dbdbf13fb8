// Many rows: the weights are unpacked once into a panel, which every tile of rows then reads.

template <class Scheme, int kVectors>
void unpack(const Weights& weights, const Panel& panel, int64_t first_step, int64_t steps) {
  const Weights w = weights;
  const bool is_halved = w.runs.size == kWordBits / 2;
  const bool has_zero_points = Scheme::kIsFloat && w.runs.size && w.runs.first->lowest;
  for (int64_t column = 0; column < w.columns; column += kVectors * kLanes) {
    Words* out = reinterpret_cast<Words*>(panel.data) + column / kLanes * panel.steps;
    out += first_step * kVectors;
    Floats lowest[kVectors];
    load_lowest(w.runs, nullptr, column, lowest);
    const Run* run = w.runs.first;
    for (int64_t word = 0, step = 0, run_end = 0; word < w.count; ++word) {
      Words codes[kVectors][Scheme::kPlanes];
      const uint32_t* planes[Scheme::kPlanes];
      load_codes<Scheme>(w, w.words + word * w.word_stride + column, is_halved, planes, codes);
      BNNJAX_UNROLL
      for (const uint32_t* plane : planes)
        prefetch<kVectors * kVectorBytes, false>(plane, 4 * w.next);
#pragma GCC unroll 1
      for (int round = 0; round < Scheme::kRounds && step < steps; ++round) {
        if (has_zero_points && step == run_end) {
          load_lowest(w.runs, run, column, lowest);
          run_end += run++->steps;
        }
        BNNJAX_UNROLL
        for (int j = 0; j < Scheme::kPlanes; ++j) {
          if (step++ >= steps) break;
          BNNJAX_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            *out++ = Scheme::weights(codes[v][j], w.step, lowest[v]);
            codes[v][j] >>= Scheme::kShift;
          }
        }
      }
    }
  }
}

template <class Scheme, int kRows, int kVectors>
struct PanelReader {
  const Words* w;
  const int64_t* offset;
  int64_t most_steps;
  const std::byte* rows[kRows] = {};

  BNNJAX_INLINE void add(typename Scheme::Sum (&sums)[kRows][kVectors], int64_t steps, const Run*) {
    const int64_t* const end = offset + steps;
    do {
      Words weights[kVectors];
      BNNJAX_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = in_register(*w++);
      BNNJAX_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words a = in_register(Scheme::activations(rows[r] + *offset));
        BNNJAX_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Scheme::step(sums[r][v], a, weights[v]);
      }
    } while (++offset != end);
  }

  void end_run(Floats (&)[kRows][kVectors], const Run&) {}
};

template <class Scheme, bool kScaled, int kRows, int kVectors>
BNNJAX_INLINE void panel_tile(const Block& block, const Panel& panel, int64_t row, int64_t column) {
  const Words* w = reinterpret_cast<const Words*>(panel.data) + column / kLanes * panel.steps;
  const PanelReader<Scheme, kRows, kVectors> reader = {
      w + panel.first_step * kVectors, panel.step_offsets + panel.first_step, panel.most_steps};
  tile<Scheme, kScaled, kRows, kVectors>(block, reader, panel.end_step - panel.first_step,
                                         panel.runs, row, column);
}

template <class Scheme, bool kScaled, int kRows, int kVectors>
void multiply(const Block& block_in, const Panel& panel_in) {
  const Block block = block_in;  // copies, which the stores to the sums cannot alias
  const Panel panel = panel_in;
  for (int64_t column = 0; column < panel.columns; column += kVectors * kLanes) {
    int64_t row = 0;
    for (; row + kRows <= block.rows; row += kRows) {
      panel_tile<Scheme, kScaled, kRows, kVectors>(block, panel, row, column);
    }
    for (; row + 2 <= block.rows; row += 2) {
      panel_tile<Scheme, kScaled, 2, kVectors>(block, panel, row, column);
    }
    if (row < block.rows) panel_tile<Scheme, kScaled, 1, kVectors>(block, panel, row, column);
  }
}
