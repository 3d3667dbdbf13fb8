// Transposes small matrices of bits within the lanes of a few vectors.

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
    for (int i = 0; i < kCount; ++i) {
      if (!(i & gap)) swap_fields(words[i], words[i + gap], gap * kWidth);
    }
  }
}
