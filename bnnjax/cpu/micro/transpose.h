// Transposes small matrices: of bits within the lanes of a few vectors, and of the lanes
// themselves.

// Swaps the odd `width`-bit fields of `low` with the even ones of `high`: one round of a transpose.
BNNJAX_INLINE void swap_fields(Words& low, Words& high, int width) {
  const uint32_t even = UINT32_MAX / ((1u << width) + 1);
#ifdef BNNJAX_HAS_SELECT_BITS
  const Words first = select_bits(splat(even), low, high << width);
  high = select_bits(splat(~even), high, low >> width);
  low = first;
#else
  const Words moved = (high ^ low >> width) & even;
  high ^= moved, low ^= moved << width;
#endif
}

// Afterwards field `f` of word `j` holds, as its part `i`, what was part `j` of field `f` of word
// `i`, where a field has kCount parts of kWidth bits.
template <int kCount, int kWidth = 1>
BNNJAX_INLINE void transpose(Words (&words)[kCount]) {
  BNNJAX_UNROLL
  for (int gap = 1; gap < kCount; gap *= 2) {
    BNNJAX_UNROLL
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int i = pair / gap * 2 * gap + pair % gap;
      swap_fields(words[i], words[i + gap], gap * kWidth);
    }
  }
}

// Swaps the odd runs of kGap lanes in `low` with the even ones in `high`.
template <int kGap, int... kLane>
BNNJAX_INLINE void swap_lanes(Words& low, Words& high, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
#define BNNJAX_SHUFFLE(...) __builtin_shufflevector(low, high, __VA_ARGS__)
#else
#define BNNJAX_SHUFFLE(...) __builtin_shuffle(low, high, Ints{__VA_ARGS__})
#endif
  const Words first = BNNJAX_SHUFFLE((kLane & kGap ? kLanes + kLane - kGap : kLane)...);
  high = BNNJAX_SHUFFLE((kLane & kGap ? kLanes + kLane : kLane + kGap)...);
  low = first;
#undef BNNJAX_SHUFFLE
}

template <int kGap>
BNNJAX_INLINE void swap_lanes_from(Words (&square)[kLanes]) {
  BNNJAX_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kGap) continue;
    swap_lanes<kGap>(square[i], square[i | kGap], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (2 * kGap < kLanes) swap_lanes_from<2 * kGap>(square);
}

// Calls `write(j, vector)`, whose lane `i` is lane `j` of `read(i)`.
template <class Read, class Write>
BNNJAX_INLINE void transpose_lanes(Read read, Write write) {
  Words square[kLanes];
  BNNJAX_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = read(i);
  swap_lanes_from<1>(square);
  BNNJAX_UNROLL
  for (int j = 0; j < kLanes; ++j) write(j, square[j]);
}
