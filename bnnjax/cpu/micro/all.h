// Builds the table of micro-kernels from what an instruction set defines:
//
//   kLanes, kRegisters            the 32-bit lanes in a vector, and how many vectors there are
//   in_register(v)                keeps the compiler from folding or reordering through v
//   count_bits(v), total_count(v) popcounts that add up for kMostCountSteps steps; their lane sums
//   add_dots(sum, a, w)           adds signed bytes times codes of up to kDotBits bits, into each
//                                 lane if Dots is Ints, and into its two halves if Dots is Shorts
//   total_dots(sum)               their lane sums
//   pair_dots(a, w)               the lane sums of signed 16-bit numbers times codes, in 32 bits
//   multiply_add(a, b, c)         a * b + c
//   load_float16(at)              a vector of them, as floats
//   select_bits(mask, a, b)       a where the mask is set, else b; with BNNJAX_HAS_SELECT_BITS
//   repeat_16_bytes(at)           a table for the next
//   shuffle_bytes(table, index)   the entry for each byte of the index, which is below 16
//   low_bytes(v)                  LaneBytes, from lanes that fit a signed byte
//   four_to_bytes(vectors)        the same for four; with BNNJAX_HAS_FOUR_TO_BYTES
//   lane_bits(mask)               one bit per lane
//   plane_word(codes, plane)      that bit of each of 32 bytes; with BNNJAX_HAS_PLANE_WORD
//   Tables                        kIndexBits (0 for none), load_table(at), look_up(table, index)

// Each of these builds on those before it.
// clang-format off
#include "transpose.h"
#include "staging.h"
#include "arithmetic.h"
#include "tiles.h"
#include "panels.h"
#include "streams.h"
#include "line_tables.h"
#include "row_tables.h"
#include "gradients.h"
#include "depthwise.h"
#include "floats.h"
#include "steps.h"
#include "finish.h"
#include "signs.h"
#include "rounding.h"
#include "prepared_rows.h"
#include "prepared_tiles.h"
#include "prepared_bits.h"
#include "pages.h"
#include "attention.h"
#include "expanded.h"
// clang-format on

// Multiply-adds need many sums in flight; the other schemes need spare registers.
constexpr int kManySums = kRegisters * 3 / 4, kFewSums = kRegisters / 2;

template <class Scheme>
int steps_for(int elements) {
  int steps = 0;
  while (steps < Scheme::kRounds * Scheme::kPlanes &&
         steps / Scheme::kPlanes * Scheme::kShift + steps % Scheme::kPlanes < elements) {
    ++steps;
  }
  return steps;
}

// The fields that the scheme alone decides.
template <class Scheme>
Method layout_of() {
  Method method = {};
  method.steps_per_word = Scheme::kRounds * Scheme::kPlanes;
  method.step_bytes = Scheme::kStepBytes;
  method.panel_bytes = 4;
  method.most_steps = Scheme::kMostSteps;
  method.steps_for = steps_for<Scheme>;
  method.stage = Scheme::stage;
  if constexpr (Scheme::kRounds * Scheme::kPlanes > 1) {  // not for popcounts
    if constexpr (!Scheme::kIsFloat) method.sum_pixels = sum_pixels<Scheme>;
    method.sum_runs = sum_runs<Scheme>;
  }
  return method;
}

template <class Scheme, bool kScaled>
Method stream_method() {
  Method method = layout_of<Scheme>();
  method.tile_rows = most_streamed_rows<Scheme>();
  method.tile_columns = kStripColumns;
  method.stream = stream<Scheme, kScaled>;
  return method;
}

// `kSums` is how many vectors of sums the tile keeps in registers. Schemes that differ only in how
// they unpack share the tile of `Tile`.
template <class Scheme, bool kScaled, int kSums, class Tile = Scheme>
Method panel_method(Form form) {
  constexpr int kWide = kRegisters < 32 ? 2 : 4;
  constexpr int kNarrow = 2 * kWide * kLanes > kStripColumns ? kWide / 2 : kWide;
  Method method = layout_of<Scheme>();
  if (form == Form::kWidePanel) {
    method.tile_rows = kSums / kWide;
    method.tile_columns = kWide * kLanes;
    method.unpack = unpack<Scheme, kWide>;
    method.multiply = multiply<Tile, kScaled, kSums / kWide, kWide>;
  } else if constexpr (!kScaled) {
    constexpr int kRows = kSums / kNarrow < 8 ? kSums / kNarrow : 8;  // a pointer register each
    method.tile_rows = kRows;
    method.tile_columns = kNarrow * kLanes;
    method.unpack = unpack<Scheme, kNarrow>;
    method.multiply = multiply<Tile, false, kRows, kNarrow>;
  }
  return method;
}

template <class Scheme, bool kScaled, int kSums, class Tile = Scheme>
Method method_of(Form form) {
  return form == Form::kStream ? stream_method<Scheme, kScaled>()
                               : panel_method<Scheme, kScaled, kSums, Tile>(form);
}

template <class Scheme>
Method row_table_method(bool is_scaled) {
  Method method = layout_of<Scheme>();
  method.tile_rows = RowTables<Scheme, false>::kRows;
  method.tile_columns = kLineLanes;
  method.stream =
      is_scaled ? multiply_by_row_tables<Scheme, true> : multiply_by_row_tables<Scheme, false>;
  return method;
}

// The rest are templates so that an instruction set compiles only those that it uses.
template <class = void>
Method popcount_method(Request request) {
  return request.arithmetic == Arithmetic::kXor
             ? method_of<Popcounts<true>, false, kFewSums>(request.form)
             : method_of<Popcounts<false>, false, kFewSums>(request.form);
}

template <bool kScaled>
Method byte_method_for(int planes, Form form) {
  if constexpr (kScaled && kDotBits < 8) {  // without scales, the driver splits such codes in two
    if (planes == 8) return method_of<WideByteDots<true>, true, kFewSums>(form);
  }
  using Narrow = ByteDots<1>;
  using Wide = WideByteDots<false>;
  using WideTile = std::conditional_t<Wide::kShort, Wide, Narrow>;
  return planes == 1   ? method_of<Narrow, kScaled, kManySums>(form)
         : planes == 2 ? method_of<ByteDots<2>, kScaled, kManySums, Narrow>(form)
         : planes <= 4 ? method_of<ByteDots<4>, kScaled, kManySums, Narrow>(form)
                       : method_of<Wide, kScaled, kManySums, WideTile>(form);
}

template <class = void>
Method byte_method(Request request) {
  const int planes = request.weight_planes;
  Method method = request.is_scaled ? byte_method_for<true>(planes, request.form)
                                    : byte_method_for<false>(planes, request.form);
  if (method.most_steps != kUnlimited) {  // small numbers take longer to fill 16 bits
    method.most_steps = INT16_MAX / (2 * request.largest_byte * ((1 << planes) - 1)) / 8 * 8;
  }
  return method;
}

template <int kBits, bool kScaled>
Method float_method_for(Request request) {
  const bool streams = request.form == Form::kStream;
  constexpr bool kHasTables = kBits <= Tables::kIndexBits;
  if constexpr (kHasTables) {
    // With one weight per index, a lookup only saves the conversion, which a panel does just once.
    if (request.arithmetic == Arithmetic::kFloats && (kBits < Tables::kIndexBits || streams)) {
      using Tile = FloatLookups<Tables, 1>;
      return method_of<FloatLookups<Tables, kBits>, kScaled, kFewSums, Tile>(request.form);
    }
  }
  // Where there are tables, only zero points make a stream multiply, and those come with scales.
  if constexpr (kScaled || !kHasTables) {
    if (streams) return stream_method<FloatProducts<kBits>, kScaled>();
  }
  return panel_method<FloatProducts<kBits>, kScaled, kManySums, FloatProducts<1>>(request.form);
}

template <bool kScaled>
Method float_method(Request request) {
  const int planes = request.weight_planes;
  return planes == 1   ? float_method_for<1, kScaled>(request)
         : planes == 2 ? float_method_for<2, kScaled>(request)
         : planes <= 4 ? float_method_for<4, kScaled>(request)
                       : float_method_for<8, kScaled>(request);
}

BNNJAX_INLINE bool wants_popcounts(Request request) {
  return request.arithmetic == Arithmetic::kXor || request.arithmetic == Arithmetic::kAnd;
}

BNNJAX_INLINE bool wants_byte_dots(Request request) {
  return request.arithmetic == Arithmetic::kBytes && request.form != Form::kRowTables;
}

template <class = void>
Method any_method(Request request) {
  if (wants_popcounts(request)) return popcount_method(request);
  if (wants_byte_dots(request)) return byte_method(request);
  if (request.form != Form::kRowTables) {
    return request.is_scaled ? float_method<true>(request) : float_method<false>(request);
  }
  return request.arithmetic == Arithmetic::kBytes ? row_table_method<ByteRows>(request.is_scaled)
                                                  : row_table_method<FloatRows>(request.is_scaled);
}

constexpr ServingKernels kServing = {
    plan_rows,        quantize_row, largest_magnitude, round_to_grid,  stage_row,   looks_up,
    multiply_tiles,   write_tile,   rotate_head,       store_in_cache, attend_span, merge_spans,
    multiply_page<4>, weigh_scores, transpose_page,    expand_stored,  expand_tile};

constexpr Kernels kernels(const char* name, Crossovers most, Method (*method)(Request)) {
  return {name,        kLanes,        most,        kDotBits,       method,       finish,
          find_lowest, widen,         depthwise,   pack_rows,      pack_columns, round_rows,
          find_extent, multiply_word, add_to_rows, transpose_bits, kServing};
}
