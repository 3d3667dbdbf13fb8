// Any processor: 128-bit vectors, which the compiler maps to whatever the baseline has.
#include "../driver/float16.h"
#include "../kernels.h"

namespace bnnjax {
namespace {

constexpr int kLanes = 4, kRegisters = 16;
#include "../micro/vectors.h"

template <class Vector>
BNNJAX_INLINE Vector in_register(Vector v) {
  return v;
}

BNNJAX_INLINE Words repeat_16_bytes(const void* at) { return load<Words>(at); }

inline Words shuffle_bytes(Words table, Words index) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  Bytes found = {};
  for (int i = 0; i < kVectorBytes; ++i) found[i] = Bytes(table)[Bytes(index)[i]];
  return Words(found);
}

BNNJAX_INLINE LaneBytes low_bytes(Ints v) { return __builtin_convertvector(v, LaneBytes); }

constexpr int64_t kMostCountSteps = 31;  // a byte gains at most 8 per step

BNNJAX_INLINE Words count_bits(Words v) {
  v -= v >> 1 & 0x55555555;
  v = (v & 0x33333333) + (v >> 2 & 0x33333333);
  return (v + (v >> 4)) & 0x0F0F0F0F;
}

BNNJAX_INLINE Words total_count(Words v) {
  v = (v & 0x00FF00FF) + (v >> 8 & 0x00FF00FF);
  return (v & 0xFFFF) + (v >> 16);
}

using Dots = Shorts;
constexpr int kDotBits = 7;  // wider codes could overflow a 16-bit pair of products

BNNJAX_INLINE Dots add_dots(Dots sum, Words a, Words w) {
  const Shorts even = Shorts(Halves(a) << 8) >> 8, odd = Shorts(a) >> 8;
  return sum + even * (Shorts(w) & 0xFF) + odd * (Shorts(w) >> 8);
}

BNNJAX_INLINE Words total_dots(Dots sum) {
  return Words((Ints(Words(sum) << 16) >> 16) + (Ints(sum) >> 16));
}

BNNJAX_INLINE Words pair_dots(Words a, Words w) {
  return Words((Ints(a << 16) >> 16) * Ints(w & 0xFFFF) + (Ints(a) >> 16) * Ints(w >> 16));
}

BNNJAX_INLINE Floats load_float16(const void* at) {
  Floats floats;
  for (int i = 0; i < kLanes; ++i) floats[i] = float16_value(static_cast<const uint16_t*>(at)[i]);
  return floats;
}

BNNJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

BNNJAX_INLINE uint32_t lane_bits(Ints mask) {
  mask &= Ints{1, 2, 4, 8};
  return mask[0] | mask[1] | mask[2] | mask[3];
}

struct Tables {
  static constexpr int kIndexBits = 0;
};

#include "../micro/all.h"

}  // namespace

const Kernels kPortable = kernels("portable", {2, 0}, any_method);

}  // namespace bnnjax
