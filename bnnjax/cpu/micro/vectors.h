// Vector types and helpers, in the compiler's own vector extension. Define kLanes first.
//
// Everything under micro/ is included once per instruction set, inside an unnamed namespace, so
// that no function compiled for one can be linked into another.

#define BNNJAX_INLINE inline __attribute__((always_inline))
#define BNNJAX_UNROLL _Pragma("GCC unroll 16")

constexpr int kVectorBytes = 4 * kLanes;
constexpr int64_t kUnlimited = INT64_MAX / 2;

using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));

BNNJAX_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <class T>
BNNJAX_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
BNNJAX_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

BNNJAX_INLINE Words splat(uint32_t word) { return Words{} + word; }
BNNJAX_INLINE Floats splat(float value) { return Floats(splat(load<uint32_t>(&value))); }

// Swaps the odd `width`-bit fields of `low` with the even ones of `high`: one round of a transpose.
BNNJAX_INLINE void swap_fields(Words& low, Words& high, int width) {
  const uint32_t even = UINT32_MAX / ((1u << width) + 1);
  const Words first = low ^ ((low ^ high << width) & ~even);
  high ^= (high ^ low >> width) & even;
  low = first;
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
