// Builds the table of micro-kernels from what an instruction set defines:
//
//   kLanes, kRegisters            the 32-bit lanes in a vector, and how many vectors there are
//   in_register(v)                keeps the compiler from folding or reordering through v
//   count_bits(v), total_count(v) popcounts that add up for kMostCountSteps steps; their lane sums
//   add_dots(sum, a, w)           adds signed bytes times bytes below 16, into each lane if Dots is
//                                 Ints, and into its two halves if Dots is Shorts
//   multiply_add(a, b, c)         a * b + c
//   lane_bits(mask)               one bit per lane
//   Tables                        kIndexBits (0 for none), load_table(at), look_up(table, index)

#include "arithmetic.h"
#include "depthwise.h"
#include "finish.h"
#include "signs.h"
#include "tiles.h"

// Multiply-adds need many sums in flight; the other ways need spare registers.
constexpr int kManySums = kRegisters * 3 / 4, kFewSums = kRegisters / 2;

template <int kBits>
Method float_method(Form form, bool may_look_up) {
  // With one weight per index, a lookup only saves the conversion, which a panel does just once.
  if constexpr (kBits <= Tables::kIndexBits) {
    if (may_look_up && (kBits < Tables::kIndexBits || form == Form::kStream)) {
      return method_of<FloatLookups<Tables, kBits>, kFewSums, FloatLookups<Tables, 1>>(form);
    }
  }
  return method_of<FloatProducts<kBits>, kManySums, FloatProducts<1>>(form);
}

Method method(Arithmetic arithmetic, int planes, Form form) {
  switch (arithmetic) {
    case Arithmetic::kXor: return method_of<Popcounts<true>, kFewSums>(form);
    case Arithmetic::kAnd: return method_of<Popcounts<false>, kFewSums>(form);
    case Arithmetic::kBytes:
      return planes == 1   ? method_of<ByteDots<1>, kManySums>(form)
             : planes == 2 ? method_of<ByteDots<2>, kManySums>(form)
                           : method_of<ByteDots<4>, kManySums>(form);
    case Arithmetic::kFloats:
    case Arithmetic::kFloatProducts: break;
  }
  const bool may_look_up = arithmetic == Arithmetic::kFloats;
  return planes == 1   ? float_method<1>(form, may_look_up)
         : planes == 2 ? float_method<2>(form, may_look_up)
         : planes <= 4 ? float_method<4>(form, may_look_up)
                       : float_method<8>(form, may_look_up);
}

constexpr Kernels kernels(const char* name, int most_plane_pairs,
                          decltype(Kernels::method) choose = method) {
  return {name,      kLanes, most_plane_pairs, choose,    finish,
          sum_bytes, widen,  depthwise,        pack_rows, pack_columns};
}
