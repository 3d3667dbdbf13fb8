// Vector types and helpers, in the compiler's own vector extension. Define kLanes first.
//
// Everything under micro/ is included once per instruction set, inside an unnamed namespace, so
// that no function compiled for one can be linked into another.

#ifdef __SANITIZE_ADDRESS__  // instrumenting the unrolled code would take many minutes
#define BNNJAX_INLINE_LAMBDA
#define BNNJAX_UNROLL
#else
#define BNNJAX_INLINE_LAMBDA __attribute__((always_inline))
#define BNNJAX_UNROLL _Pragma("GCC unroll 16")
#endif
#define BNNJAX_INLINE inline BNNJAX_INLINE_LAMBDA

constexpr int kVectorBytes = 4 * kLanes;
constexpr int64_t kUnlimited = INT64_MAX / 2;

using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes)));
using LaneBytes = int8_t __attribute__((vector_size(kLanes)));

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

// These touch only the first `count` lanes, if that is not all. There is at least one.
BNNJAX_INLINE Words load_first(const void* from, int64_t count) {
  if (count >= kLanes) return load<Words>(from);
#ifdef BNNJAX_HAS_MASKS
  return Words(_mm512_maskz_loadu_epi32((1 << count) - 1, from));
#else
  Words value = {};
  __builtin_memcpy(&value, from, 4 * count);
  return value;
#endif
}

BNNJAX_INLINE void store_first(void* to, Words value, int64_t count) {
  if (count >= kLanes) return store(to, value);
#ifdef BNNJAX_HAS_MASKS
  _mm512_mask_storeu_epi32(to, (1 << count) - 1, __m512i(value));
#else
  __builtin_memcpy(to, &value, 4 * count);
#endif
}

BNNJAX_INLINE Words splat(uint32_t word) { return Words{} + word; }
BNNJAX_INLINE Floats splat(float value) { return Floats(splat(load<uint32_t>(&value))); }

// Hides how a value came about. Left to itself, the compiler keeps a copy of it for each constant
// that a loop adds to it, and then runs out of registers.
template <class T>
BNNJAX_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Asks for the kBytes that start `ahead` bytes from `at`. They need not exist.
template <int kBytes, bool kIntoL1>
BNNJAX_INLINE void prefetch(const void* at, int64_t ahead) {
  const uintptr_t first = opaque(uintptr_t(at) + ahead);
  BNNJAX_UNROLL
  for (int byte = 0; byte < kBytes; byte += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + byte), 0, kIntoL1 ? 3 : 2);
  }
}

BNNJAX_INLINE Floats to_floats(Words v) { return __builtin_convertvector(Ints(v), Floats); }
BNNJAX_INLINE Floats to_floats(Floats v) { return v; }
