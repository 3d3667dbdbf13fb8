// Many rows of floats or bytes by one plane of weights, with the rows across the lanes.
//
// A word's 32 elements fall into six groups of five or six. For each group a table lists every sum
// that its activations can give, for a cache line of rows: 16 floats, or 32 sums of 16 bits. The
// group's bits in a column's word index that table, so one load and one add do the work of five or
// six multiply-adds in every lane. All columns share the tables, which pays for making them.
//
// A column has one line of narrow sums for the run at hand, and wide ones for all earlier runs.
// With 16-bit sums, lane i holds row i in its low half and row 16 + i in its high half.

constexpr int kLineVectors = kLineBytes / kVectorBytes, kLineLanes = kLineBytes / 4;
constexpr int kGroups = 6;
constexpr int kFirstBit[] = {0, 6, 12, 17, 22, 27, 32}, kFirstEntry[] = {0, 64, 128, 160, 192, 224};

struct Line {
  Words vectors[kLineVectors];
};

// The bytes from a group's table to the entry that a word selects. A rotation, unlike a shift,
// needs no copy of its operand on x86.
BNNJAX_INLINE uint64_t entry_offset(uint32_t word, int group) {
  const int right = kFirstBit[group] - __builtin_ctz(kLineBytes);
  const uint32_t mask = ((1 << (kFirstBit[group + 1] - kFirstBit[group])) - 1) * kLineBytes;
  return (word >> (right & 31) | word << (-right & 31)) & mask;
}

// Tables of activations times weights.
struct FloatRows : FloatProducts<1> {
  using Narrow = Floats;
  static constexpr int kHalves = 1, kWordSteps = kWordBits;
  static constexpr int64_t kMostWords = kUnlimited;

  static BNNJAX_INLINE Floats term(const Line (&steps)[1][kWordSteps], int k, int v, bool bit,
                                   const Weights& w) {
    return Floats(steps[0][k].vectors[v]) *
           (bit != bool(w.flip) ? w.runs.lowest + w.step : w.runs.lowest);
  }
  static BNNJAX_INLINE Floats widen(Floats sums, int) { return sums; }
};

// Tables of bytes times unsigned codes.
struct ByteRows : ByteDots<1> {
  using Narrow = Halves;
  static constexpr int kHalves = 2, kWordSteps = 8;
  static constexpr int64_t kMostWords = 8;  // 256 bytes sum to an int16

  static BNNJAX_INLINE Halves term(const Line (&steps)[2][kWordSteps], int k, int v, bool bit,
                                   const Weights& w) {
    const int up = 24 - k / 8 * 8;  // moves the element's byte to the top of its lane
    const Words low = Words(Ints(steps[0][k % 8].vectors[v] << up) >> 24) & 0xFFFF;
    const Words high = Words(Ints(steps[1][k % 8].vectors[v] << up) >> 24) << 16;
    return Halves((low | high) & (bit ? ~w.flip : w.flip));
  }
  static BNNJAX_INLINE Words widen(Halves sums, int half) {
    return Words(Ints(half ? Words(sums) : Words(sums) << 16) >> 16);
  }
};

template <class Way, bool kScaled>
class RowTables {
  using Narrow = typename Way::Narrow;
  static constexpr int kHalves = Way::kHalves;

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
      end = first +
            (kScaled ? run->steps / Way::kWordSteps : least(Way::kMostWords, w_.count - first));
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

  __attribute__((noinline)) void make_tables(int64_t word) {
    Line steps[kHalves][Way::kWordSteps];
    for (int half = 0; half < kHalves; ++half) {
      for (int s = 0; s < Way::kWordSteps; ++s) {
        steps[half][s] = gather(half, 4 * (word * Way::kWordSteps + s));
      }
    }
    const Weights w = w_;
    BNNJAX_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const int first = kFirstBit[group], entries = 1 << (kFirstBit[group + 1] - first);
#pragma GCC unroll 1
      for (int v = 0; v < kLineVectors; ++v) {
        // An entry is the sum of one part for its three low bits and one for the others.
        Narrow low[8], high[8];
        list_sums<3>(steps, first, v, w, low);
        entries == 64 ? list_sums<3>(steps, first + 3, v, w, high)
                      : list_sums<2>(steps, first + 3, v, w, high);
        Line* entry = tables_ + kFirstEntry[group];
        for (int h = 0; h < entries / 8; ++h) {
          BNNJAX_UNROLL
          for (int l = 0; l < 8; ++l) entry++->vectors[v] = Words(low[l] + high[h]);
        }
      }
    }
  }

  template <int kBits>
  static BNNJAX_INLINE void list_sums(const Line (&steps)[kHalves][Way::kWordSteps], int first,
                                      int v, const Weights& w, Narrow (&sums)[8]) {
    sums[0] = Way::term(steps, first, v, false, w), sums[1] = Way::term(steps, first, v, true, w);
    BNNJAX_UNROLL
    for (int bit = 1; bit < kBits; ++bit) {
      const Narrow clear = Way::term(steps, first + bit, v, false, w);
      const Narrow set = Way::term(steps, first + bit, v, true, w);
      BNNJAX_UNROLL
      for (int i = 0; i < 1 << bit; ++i) sums[i + (1 << bit)] = sums[i] + set, sums[i] += clear;
    }
  }

  // Calls `prepare(column)` for each vector of columns, and then for each of its columns
  // `take(column, v, the run's sums up to this word)`.
  template <bool kIsFirst, class Prepare, class Take>
  BNNJAX_INLINE void look_up(int64_t word, Prepare prepare, Take take) const {
    const auto* const tables = reinterpret_cast<const std::byte*>(tables_);
    const Line* const narrow = narrow_;
    const int64_t columns = w_.columns, word_bytes = 4 * w_.word_stride;
    const uint32_t* const words = w_.words + word * w_.word_stride;
    for (int64_t first = 0; first < columns; first += kLineLanes) {
      prefetch<kLineBytes, false>(words + first, word_bytes);
      prepare(first);
#pragma GCC unroll 2
      for (int i = 0; i < kLineLanes; ++i) {
        const uint32_t bits = words[first + i];
        const Line* found[kGroups];
        BNNJAX_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          found[g] = reinterpret_cast<const Line*>(tables + entry_offset(bits, g)) + kFirstEntry[g];
        }
        BNNJAX_UNROLL
        for (int v = 0; v < kLineVectors; ++v) {
          Narrow sums = Narrow(found[0]->vectors[v]);
          BNNJAX_UNROLL
          for (int g = 1; g < kGroups; ++g) sums += Narrow(found[g]->vectors[v]);
          take(first + i, i, v, kIsFirst ? sums : sums + Narrow(narrow[first + i].vectors[v]));
        }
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
              const auto term = Way::widen(sums, half);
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
        Floats t = to_floats(Way::widen(sums, half));
        if constexpr (!Way::kIsFloat) {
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
      const auto* const wide = reinterpret_cast<const uint32_t*>(wide_ + column * kHalves);
      for (int64_t r = 0; r < block.rows; ++r) {
        Words sums;
        BNNJAX_UNROLL
        for (int i = 0; i < kLanes; ++i) sums[i] = wide[i * kRows + r];
        uint32_t* const to = block.sums + r * block.sums_stride + column;
        if (kScaled || Way::kIsFloat) {
          write_sums(to, Floats(sums) * float(block.multiplier), 1, block.accumulate);
        } else {
          write_sums(to, sums, block.multiplier, block.accumulate);
        }
      }
    }
  }

  const Block& block_;
  const Weights& w_;
  Line *const tables_, *const narrow_, *const wide_;
  const std::byte* rows_[kRows];
};

template <class Way, bool kScaled>
void multiply_by_row_tables(const Block& block, const Weights& w) {
  RowTables<Way, kScaled>(block, w).multiply();
}
