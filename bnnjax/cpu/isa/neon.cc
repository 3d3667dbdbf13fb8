// Arm NEON. Built again with BNNJAX_NEON_DOT, it holds only the byte dot products of that
// extension.
#include <arm_neon.h>

#include "../kernels.h"

namespace bnnjax {
namespace {

constexpr int kLanes = 4, kRegisters = 32;
#include "../micro/vectors.h"

template <class Vector>
BNNJAX_INLINE Vector in_register(Vector v) {
  asm("" : "+w"(v));
  return v;
}

BNNJAX_INLINE Words repeat_16_bytes(const void* at) { return load<Words>(at); }

BNNJAX_INLINE Words shuffle_bytes(Words table, Words index) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(index)));
}

BNNJAX_INLINE LaneBytes low_bytes(Ints v) { return __builtin_convertvector(v, LaneBytes); }

constexpr int64_t kMostCountSteps = 31;  // a byte gains at most 8 per step

BNNJAX_INLINE Words count_bits(Words v) { return Words(vcntq_u8(uint8x16_t(v))); }
BNNJAX_INLINE Words total_count(Words v) { return Words(vpaddlq_u16(vpaddlq_u8(uint8x16_t(v)))); }

constexpr int kDotBits = 7;  // the instructions take signed bytes

#ifdef BNNJAX_NEON_DOT
using Dots = Ints;

BNNJAX_INLINE Dots add_dots(Dots sum, Words a, Words w) {
  return Dots(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(w)));
}

BNNJAX_INLINE Words total_dots(Dots sum) { return Words(sum); }
#else
using Dots = Shorts;

BNNJAX_INLINE Dots add_dots(Dots sum, Words a, Words w) {
  const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(a)), vget_low_s8(int8x16_t(w)));
  return sum + Shorts(vpaddq_s16(low, vmull_high_s8(int8x16_t(a), int8x16_t(w))));
}

BNNJAX_INLINE Words total_dots(Dots sum) { return Words(vpaddlq_s16(int16x8_t(sum))); }
#endif

BNNJAX_INLINE Words pair_dots(Words a, Words w) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(w);
  return Words(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

BNNJAX_INLINE Floats load_float16(const void* at) {
  return Floats(vcvt_f32_f16(load<float16x4_t>(at)));
}

BNNJAX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

#define BNNJAX_HAS_SELECT_BITS
BNNJAX_INLINE Words select_bits(Words mask, Words a, Words b) { return vbslq_u32(mask, a, b); }

BNNJAX_INLINE uint32_t lane_bits(Ints mask) {
  return vaddvq_u32(uint32x4_t(mask & Ints{1, 2, 4, 8}));
}

struct Tables {
  static constexpr int kIndexBits = 0;
};

#include "../micro/all.h"

}  // namespace

#ifdef BNNJAX_NEON_DOT
const Kernels kNeonDot = kernels("neon_dot", {2, 0}, [](Request request) {
  return wants_byte_dots(request) ? byte_method(request) : kNeon.method(request);
});
#else
const Kernels kNeon = kernels("neon", {8, 0}, any_method);
#endif

}  // namespace bnnjax
