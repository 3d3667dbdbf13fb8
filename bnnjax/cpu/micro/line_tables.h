// Tables of sums, for one plane of bits against a cache line of independent numbers.
//
// A word's 32 elements fall into six groups of five or six. For each group a table lists every sum
// that its elements can give, for a whole line: 16 floats, or 32 sums of 16 bits. The group's bits
// in a column's word index that table, so one load and one add do the work of five or six
// multiply-adds in every lane. All columns share the tables, which pays for making them.

constexpr int kLineVectors = kLineBytes / kVectorBytes;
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

template <class Scheme, int kBits>
BNNJAX_INLINE void list_sums(const Line (&steps)[Scheme::kHalves][Scheme::kWordSteps], int first,
                             int v, const Weights& w, typename Scheme::Narrow (&sums)[8]) {
  sums[0] = Scheme::term(steps, first, v, false, w),
  sums[1] = Scheme::term(steps, first, v, true, w);
  BNNJAX_UNROLL
  for (int bit = 1; bit < kBits; ++bit) {
    const auto clear = Scheme::term(steps, first + bit, v, false, w);
    const auto set = Scheme::term(steps, first + bit, v, true, w);
    BNNJAX_UNROLL
    for (int i = 0; i < 1 << bit; ++i) sums[i + (1 << bit)] = sums[i] + set, sums[i] += clear;
  }
}

template <class Scheme>
__attribute__((noinline)) void fill_tables(const Line (&steps)[Scheme::kHalves][Scheme::kWordSteps],
                                           const Weights w, Line* tables) {
  BNNJAX_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    const int first = kFirstBit[group], entries = 1 << (kFirstBit[group + 1] - first);
#pragma GCC unroll 1
    for (int v = 0; v < kLineVectors; ++v) {
      // An entry is the sum of one part for its three low bits and one for the others.
      typename Scheme::Narrow low[8], high[8];
      list_sums<Scheme, 3>(steps, first, v, w, low);
      entries == 64 ? list_sums<Scheme, 3>(steps, first + 3, v, w, high)
                    : list_sums<Scheme, 2>(steps, first + 3, v, w, high);
      Line* entry = tables + kFirstEntry[group];
      for (int h = 0; h < entries / 8; ++h) {
        BNNJAX_UNROLL
        for (int l = 0; l < 8; ++l) entry++->vectors[v] = Words(low[l] + high[h]);
      }
    }
  }
}

// Calls `take(v, sums)` for each vector of the line of sums that a word stands for.
template <class Narrow, class Take>
BNNJAX_INLINE void look_up_word(const Line* tables, uint32_t word, Take take) {
  const Line* found[kGroups];
  BNNJAX_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const std::byte* const entry =
        reinterpret_cast<const std::byte*>(tables) + entry_offset(word, g);
    found[g] = reinterpret_cast<const Line*>(entry) + kFirstEntry[g];
  }
  BNNJAX_UNROLL
  for (int v = 0; v < kLineVectors; ++v) {
    Narrow sums = Narrow(found[0]->vectors[v]);
    BNNJAX_UNROLL
    for (int g = 1; g < kGroups; ++g) sums += Narrow(found[g]->vectors[v]);
    take(v, sums);
  }
}
