// The register tiles, written once for every scheme in arithmetic.h.
//
// A tile has a reader, from a panel or from the stored weights, whose `add` multiplies the next
// few steps into a register for each of kRows rows and kVectors vectors of columns. Its `end_run`
// may add to a run's sums before they are scaled.

template <int kRows, int kVectors, class Visit>
BNNJAX_INLINE void for_tile(Visit visit) {
  BNNJAX_UNROLL
  for (int r = 0; r < kRows; ++r) {
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) visit(r, v);
  }
}

// Runs the statement for each row `r` and vector `v` of the tile.
#define BNNJAX_EACH(...) \
  for_tile<kRows, kVectors>([&](int r, int v) BNNJAX_INLINE_LAMBDA { __VA_ARGS__; })

// Without `in_register`, GCC 12 makes a masked AVX-512 addition of this, with a mask of one lane.
template <class Vector>
BNNJAX_INLINE void add_or_store(uint32_t* to, Vector sums, bool accumulate) {
  if (accumulate) sums = in_register(sums + load<Vector>(to));
  store(to, sums);
}

BNNJAX_INLINE void write_sums(uint32_t* to, Floats sums, int32_t, bool accumulate) {
  add_or_store(to, sums, accumulate);
}

BNNJAX_INLINE void write_sums(uint32_t* to, Words sums, int32_t multiplier, bool accumulate) {
  add_or_store(to, sums * uint32_t(multiplier), accumulate);
}

template <class Scheme, int kRows, int kVectors, class Reader>
BNNJAX_INLINE void plain_tile(const Block& block, Reader& reader, int64_t steps, uint32_t* to) {
  for (int64_t done = 0; done < steps; done += reader.most_steps) {
    typename Scheme::Sum sums[kRows][kVectors] = {};
    reader.add(sums, least(reader.most_steps, steps - done), nullptr);
    const auto write = [&](bool accumulate) BNNJAX_INLINE_LAMBDA {
      BNNJAX_EACH(write_sums(to + r * block.sums_stride + v * kLanes,
                             Scheme::total(in_register(sums[r][v])), block.multiplier, accumulate));
    };
    block.accumulate || done > 0 ? write(true) : write(false);
  }
}

template <int kVectors>
BNNJAX_INLINE void load_vectors(const void* from, Floats (&to)[kVectors]) {
  BNNJAX_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    to[v] = load<Floats>(static_cast<const float*>(from) + v * kLanes);
  }
}

// Floats of two or four bytes.
template <int kVectors>
BNNJAX_INLINE void load_reals(const std::byte* from, int bytes, int64_t column,
                              Floats (&to)[kVectors]) {
  if (bytes == 4) return load_vectors(from + 4 * column, to);
  BNNJAX_UNROLL
  for (int v = 0; v < kVectors; ++v) to[v] = load_float16(from + 2 * (column + v * kLanes));
}

template <int kVectors>
BNNJAX_INLINE void load_lowest(const Runs& runs, const Run* run, int64_t column,
                               Floats (&to)[kVectors]) {
  if (run && run->lowest) return load_vectors(run->lowest + column, to);
  BNNJAX_UNROLL
  for (int v = 0; v < kVectors; ++v) to[v] = splat(runs.lowest);
}

void find_lowest(const std::byte* zero_points, int bytes, int64_t count, float start,
                 float per_zero_point, float* __restrict lowest) {
  const auto find = [&](const auto* __restrict from) {
    for (int64_t i = 0; i < count; ++i) lowest[i] = start + per_zero_point * from[i];
  };
  bytes == 1 ? find(reinterpret_cast<const int8_t*>(zero_points))
             : find(reinterpret_cast<const int16_t*>(zero_points));
}

// The formula at RowTerms in kernels.h. Float32 holds a run's integer sums exactly, and each
// multiply-add that completes one has an exact result too.
template <class Scheme, int kRows, int kVectors, class Reader>
BNNJAX_INLINE void scaled_tile(const Block& block, Reader& reader, const Runs& runs, int64_t column,
                               uint32_t* to) {
  Floats storage[kRows][kVectors], earlier[kRows][kVectors];
  // A large tile needs its registers for the sums. If GCC could see where the totals lie, it would
  // load them ahead of each run, only to spill them again.
  const auto find_totals = [&]() BNNJAX_INLINE_LAMBDA {
    return kRows * kVectors > kRegisters / 4 ? opaque(&storage[0]) : &storage[0];
  };
  auto* totals = find_totals();
  BNNJAX_EACH(totals[r][v] = Floats{});
  for (const Run* run = runs.first; run != runs.first + runs.count; ++run) {
    Floats t[kRows][kVectors];
    for (int64_t left = run->steps;; left -= reader.most_steps) {
      typename Scheme::Sum sums[kRows][kVectors] = {};
      reader.add(sums, least(reader.most_steps, left), run);
      BNNJAX_EACH(t[r][v] = in_register(to_floats(Scheme::total(in_register(sums[r][v])))));
      if (Scheme::kMostSteps == kUnlimited) break;
      if (left < run->steps) BNNJAX_EACH(t[r][v] += earlier[r][v]);
      if (left <= reader.most_steps) break;
      BNNJAX_EACH(earlier[r][v] = t[r][v]);
      asm("" : "+m"(earlier));
    }

    const auto row = [&](int r) BNNJAX_INLINE_LAMBDA -> const RowTerms& {
      return *reinterpret_cast<const RowTerms*>(reader.rows[r] + run->row_terms);
    };
    Floats of_column[kVectors];
    column = opaque(column);
    reader.end_run(t, *run);
    if constexpr (!Scheme::kIsFloat) {
      if (run->code_sums) {
        load_vectors(run->code_sums + column, of_column);
        BNNJAX_EACH(t[r][v] = multiply_add(splat(row(r).shift), of_column[v], t[r][v]));
      }
      load_lowest(runs, run, column, of_column);
      BNNJAX_EACH(t[r][v] = multiply_add(splat(row(r).sum), of_column[v], t[r][v]));
      if (runs.has_row_scales) BNNJAX_EACH(t[r][v] *= row(r).scale);
    }
    load_reals(run->scale, runs.scale_bytes, column, of_column);
    totals = find_totals();
    BNNJAX_EACH(t[r][v] = multiply_add(t[r][v], of_column[v], totals[r][v]));
    if (run->offset) {
      load_reals(run->offset, runs.offset_bytes, column, of_column);
      BNNJAX_EACH(t[r][v] = multiply_add(splat(row(r).scaled_sum), of_column[v], t[r][v]));
    }
    BNNJAX_EACH(totals[r][v] = t[r][v]);
  }
  totals = find_totals();
  const Floats multiplier = splat(float(block.multiplier));
  const auto at = [&](int r, int v) { return to + r * block.sums_stride + v * kLanes; };
  if (block.accumulate) {
    BNNJAX_EACH(store(at(r, v), multiply_add(totals[r][v], multiplier, load<Floats>(at(r, v)))));
  } else {
    BNNJAX_EACH(store(at(r, v), totals[r][v] * multiplier));
  }
}

// Multiplies the rows from `row` on by the columns from `column` on.
template <class Scheme, bool kScaled, int kRows, int kVectors, class Reader>
BNNJAX_INLINE void tile(const Block& block, Reader reader, int64_t steps, const Runs& runs,
                        int64_t row, int64_t column) {
  BNNJAX_UNROLL
  for (int r = 0; r < kRows; ++r) reader.rows[r] = block.staged + block.row_offsets[row + r];
  uint32_t* const to = block.sums + row * block.sums_stride + column;
  if constexpr (kScaled) {
    scaled_tile<Scheme, kRows, kVectors>(block, reader, runs, column, to);
  } else {
    plain_tile<Scheme, kRows, kVectors>(block, reader, steps, to);
  }
}

// One word of each plane, transposed as arithmetic.h describes, and where each was read.
template <class Scheme, int kVectors>
BNNJAX_INLINE void load_codes(const Weights& w, const uint32_t* at, bool is_halved,
                              const uint32_t* (&planes)[Scheme::kPlanes],
                              Words (&codes)[kVectors][Scheme::kPlanes]) {
  // A scheme for four or eight planes also serves the narrower codes down to the next scheme's. In
  // place of a plane that is not there it reads the top one again, and clears it.
  constexpr int kFewestPlanes = Scheme::kPlanes / 2 + 1;
  constexpr bool kIsPopcount = Scheme::kRounds * Scheme::kPlanes == 1;  // which takes raw planes
  BNNJAX_UNROLL
  for (int i = 0; i < Scheme::kPlanes; ++i) {
    const bool is_there = i < kFewestPlanes || i < w.planes;
    const bool is_top = i + 1 == Scheme::kPlanes || (i + 1 >= kFewestPlanes && i + 1 == w.planes);
    const uint32_t flip = is_top && !kIsPopcount ? w.flip : 0, kept = is_there ? UINT32_MAX : 0;
    planes[i] = at = opaque(at + (i > 0 && is_there ? w.plane_stride : 0));
    BNNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) codes[v][i] = (load<Words>(at + v * kLanes) ^ flip) & kept;
  }
  BNNJAX_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    if (!Scheme::kIsFloat && !kIsPopcount && is_halved) {  // as in `stage_bytes`
      BNNJAX_UNROLL
      for (int i = 0; i < Scheme::kPlanes; ++i) {
        const Words moved = (codes[v][i] ^ codes[v][i] >> 12) & 0xF0F0;
        codes[v][i] = in_register(codes[v][i] ^ (moved | moved << 12));
      }
    }
    transpose(codes[v]);
  }
}
