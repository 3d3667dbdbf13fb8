// Many rows of floats or bytes by one plane of weights, with the rows across the lanes of the
// tables in line_tables.h.
//
// A column has one line of narrow sums for the run at hand, and wide ones for all earlier runs.
// With 16-bit sums, lane i holds row i in its low half and row 16 + i in its high half.

template <class Scheme, bool kScaled>
class RowTables {
  using Narrow = typename Scheme::Narrow;
  static constexpr int kHalves = Scheme::kHalves;

 public:
  static constexpr int kRows = kHalves * kLineLanes;

  // Rows past the block's end repeat its last one.
  RowTables(const Block& block, const Weights& w)
      : block_(block),
        w_(w),
        tables_(reinterpret_cast<Line*>(block.workspace)),
        narrow_(tables_ + kTableLines),
        wide_(narrow_ + w.columns) {
    for (int r = 0; r < kRows; ++r) {
      rows_[r] = block.staged + block.row_offsets[least(r, block.rows - 1)];
    }
  }

  void multiply() {
    __builtin_memset(wide_, 0, w_.columns * kHalves * sizeof(Line));
    const Run* run = w_.runs.first;
    for (int64_t first = 0, end; first < w_.count; first = end) {
      end = first + (kScaled ? run->steps / Scheme::kWordSteps
                             : least(Scheme::kMostWords, w_.count - first));
      for (int64_t word = first; word < end; ++word) {
        make_tables(word);
        word + 1 < end ? add_word(word, word == first) : end_run(word, word == first, run);
      }
      if (kScaled) ++run;
    }
    write();
  }

 private:
  // Four bytes from the same place in each row.
  BNNJAX_INLINE Line gather(int half, int64_t offset) const {
    uint32_t lanes[kLineLanes];
    BNNJAX_UNROLL
    for (int i = 0; i < kLineLanes; ++i) {
      lanes[i] = load<uint32_t>(rows_[half * kLineLanes + i] + offset);
    }
    return load<Line>(lanes);
  }

  // The same for a vector's worth of places in a row, or for all of a word if that is less.
  BNNJAX_INLINE void gather_steps(int half, int64_t offset, Line* steps) const {
    if constexpr (Scheme::kWordSteps < kLanes) {
      for (int s = 0; s < Scheme::kWordSteps; ++s) steps[s] = gather(half, offset + 4 * s);
    } else {
      for (int v = 0; v < kLineVectors; ++v) {
        const std::byte* const* const rows = rows_ + half * kLineLanes + v * kLanes;
        transpose_lanes([&](int r) BNNJAX_INLINE_LAMBDA { return load<Words>(rows[r] + offset); },
                        [&](int s, Words x) BNNJAX_INLINE_LAMBDA { steps[s].vectors[v] = x; });
      }
    }
  }

  __attribute__((noinline)) void make_tables(int64_t word) {
    Line steps[kHalves][Scheme::kWordSteps];
    for (int half = 0; half < kHalves; ++half) {
      for (int first = 0; first < Scheme::kWordSteps; first += kLanes) {
        const int64_t offset = 4 * (word * Scheme::kWordSteps + first);
        gather_steps(half, offset, steps[half] + first);
      }
    }
    fill_tables<Scheme>(steps, w_, tables_);
  }

  // Calls `prepare(column)` for each vector of columns, and then for each of its columns
  // `take(column, v, the run's sums up to this word)`.
  template <bool kIsFirst, class Prepare, class Take>
  BNNJAX_INLINE void look_up(int64_t word, Prepare prepare, Take take) const {
    const Line *const tables = tables_, *const narrow = narrow_;
    const int64_t columns = w_.columns, word_bytes = 4 * w_.word_stride;
    const uint32_t* const words = w_.words + word * w_.word_stride;
    for (int64_t first = 0; first < columns; first += kLineLanes) {
      prefetch<kLineBytes, false>(words + first, word_bytes);
      prepare(first);
#pragma GCC unroll 2
      for (int i = 0; i < kLineLanes; ++i) {
        look_up_word<Narrow>(
            tables, words[first + i], [&](int v, Narrow sums) BNNJAX_INLINE_LAMBDA {
              take(first + i, i, v, kIsFirst ? sums : sums + Narrow(narrow[first + i].vectors[v]));
            });
      }
    }
  }

  template <class Prepare, class Take>
  BNNJAX_INLINE void look_up(int64_t word, bool is_first, Prepare prepare, Take take) const {
    is_first ? look_up<true>(word, prepare, take) : look_up<false>(word, prepare, take);
  }

  __attribute__((noinline)) void add_word(int64_t word, bool is_first) {
    Line* const narrow = narrow_;
    look_up(
        word, is_first, [](int64_t) {},
        [&](int64_t column, int, int v, Narrow sums)
            BNNJAX_INLINE_LAMBDA { narrow[column].vectors[v] = Words(sums); });
  }

  void end_run(int64_t word, bool is_first, const Run* run) {
    if constexpr (kScaled) {
      const bool is_plain = !run->offset && !run->code_sums && !w_.runs.has_row_scales;
      is_plain ? end_scaled_run<true>(word, is_first, *run)
               : end_scaled_run<false>(word, is_first, *run);
    } else {
      Line* const wide = wide_;
      look_up(
          word, is_first, [](int64_t) {},
          [&](int64_t column, int, int v, Narrow sums) BNNJAX_INLINE_LAMBDA {
            BNNJAX_UNROLL
            for (int half = 0; half < kHalves; ++half) {
              Words& total = wide[column * kHalves + half].vectors[v];
              const auto term = Scheme::widen(sums, half);
              total = Words(decltype(term)(total) + term);
            }
          });
    }
  }

  // As in `scaled_tile`, but with the rows' terms across the lanes.
  template <bool kIsPlain>
  void end_scaled_run(int64_t word, bool is_first, const Run run) {
    const Runs runs = w_.runs;
    Line* const wide = wide_;
    Line sum[kHalves], shift[kHalves], row_scale[kHalves], scaled_sum[kHalves];
    for (int half = 0; half < kHalves; ++half) {
      sum[half] = gather(half, run.row_terms + offsetof(RowTerms, sum));
      if (kIsPlain) continue;
      shift[half] = gather(half, run.row_terms + offsetof(RowTerms, shift));
      row_scale[half] = gather(half, run.row_terms + offsetof(RowTerms, scale));
      scaled_sum[half] = gather(half, run.row_terms + offsetof(RowTerms, scaled_sum));
    }
    Floats scale[kLineVectors], lowest[kLineVectors], offset[kLineVectors];
    const auto of_column = [](const Floats* terms, int i) {
      return splat(reinterpret_cast<const float*>(terms)[i]);
    };
    const auto prepare = [&](int64_t column) BNNJAX_INLINE_LAMBDA {
      load_reals(run.scale, runs.scale_bytes, column, scale);
      load_lowest(runs, &run, column, lowest);
      if (!kIsPlain && run.offset) load_reals(run.offset, runs.offset_bytes, column, offset);
    };
    const auto take = [&](int64_t column, int i, int v, Narrow sums) BNNJAX_INLINE_LAMBDA {
      BNNJAX_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        const auto row = [&](const Line* terms) { return Floats(terms[half].vectors[v]); };
        Floats t = to_floats(Scheme::widen(sums, half));
        if constexpr (!Scheme::kIsFloat) {
          if (!kIsPlain && run.code_sums) {
            t = in_register(multiply_add(row(shift), splat(run.code_sums[column]), t));
          }
          t = multiply_add(row(sum), of_column(lowest, i), t);
          if (!kIsPlain) t *= row(row_scale);
        }
        Words& total = wide[column * kHalves + half].vectors[v];
        t = multiply_add(t, of_column(scale, i), Floats(total));
        if (!kIsPlain && run.offset) {
          t = in_register(multiply_add(row(scaled_sum), of_column(offset, i), t));
        }
        total = Words(t);
      }
    };
    look_up(word, is_first, prepare, take);
  }

  // Transposes the wide sums into the block's.
  void write() const {
    const Block block = block_;
    for (int64_t column = 0; column < w_.columns; column += kLanes) {
      const Line* const wide = wide_ + column * kHalves;
      for (int first = 0; first < block.rows; first += kLanes) {
        const auto of_column = [&](int i) BNNJAX_INLINE_LAMBDA {
          return wide[i * kHalves + first / kLineLanes].vectors[first % kLineLanes / kLanes];
        };
        transpose_lanes(of_column, [&](int r, Words sums) BNNJAX_INLINE_LAMBDA {
          if (first + r >= block.rows) return;
          uint32_t* const to = block.sums + (first + r) * block.sums_stride + column;
          if (kScaled || Scheme::kIsFloat) {
            write_sums(to, Floats(sums) * float(block.multiplier), 1, block.accumulate);
          } else {
            write_sums(to, sums, block.multiplier, block.accumulate);
          }
        });
      }
    }
  }

  const Block& block_;
  const Weights& w_;
  Line *const tables_, *const narrow_, *const wide_;
  const std::byte* rows_[kRows];
};

template <class Scheme, bool kScaled>
void multiply_by_row_tables(const Block& block, const Weights& w) {
  RowTables<Scheme, kScaled>(block, w).multiply();
}
