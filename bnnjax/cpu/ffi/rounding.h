// Reads a call of Round or of Extent in _rounding.py.
#pragma once

#include "checks.h"

namespace bnnjax {

// The shape of the first argument, whose rows are cut into blocks.
inline Numbers rows_of_floats(const ffi::AnyBuffer& x, int64_t block_size) {
  const Numbers shape = x.dimensions();
  require(shape.size() == 2 && x.element_type() == ffi::F32, "x must be a float32 matrix");
  require(1 <= block_size && block_size <= shape[1], "a block must lie within a row");
  return shape;
}

// The arguments are the floats, the scales and any zero points. `rounding` holds the bits, the two
// limits, the level of NaN, whether ties go to the even level, and whether the scale multiplies.
inline Binarize read_rounding(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                              const ffi::Dictionary& attributes) {
  const Numbers how = attribute<Numbers>(attributes, "rounding");
  const int64_t block_size = attribute<int64_t>(attributes, "block_size");
  const ffi::AnyBuffer x = buffer_at(arguments, 0), out = buffer_at(results, 0);
  const Numbers shape = rows_of_floats(x, block_size);
  require(how.size() == 6 && 1 <= how[0] && how[0] <= 8 && -128 <= how[1] && how[1] <= how[2] &&
              how[2] <= 255,
          "the rounding must be to levels of 1 to 8 bits");
  const int64_t blocks = ceil_div(shape[1], block_size);
  const bool by_row = buffer_at(arguments, 1).element_count() != 1 || blocks > 1;
  const auto part = [&](size_t i) {
    const ffi::AnyBuffer buffer = buffer_at(arguments, i);
    require_buffer("a scale or a zero point", buffer, ffi::F32, {by_row ? shape[0] * blocks : 1});
    return static_cast<const float*>(buffer.untyped_data());
  };
  Binarize p = {};
  p.x = static_cast<const std::byte*>(x.untyped_data());
  p.outer = shape[0], p.length = shape[1], p.inner = 1, p.bytes = 4, p.planes = how[0];
  p.out = static_cast<uint32_t*>(out.untyped_data());
  Rounding& r = p.rounding;
  r.scale = part(1), r.zero_point = arguments.size() > 2 ? part(2) : nullptr;
  r.scale_stride = by_row * blocks, r.block_size = block_size;
  r.gain = attribute<float>(attributes, "gain"), r.bias = attribute<float>(attributes, "bias");
  r.lowest = how[1], r.highest = how[2], r.of_nan = how[3];
  r.ties_to_even = how[4], r.multiplies = how[5], r.writes_bytes = out.element_type() != ffi::U32;
  if (r.writes_bytes) {
    require_buffer("the result", out, out.element_type() == ffi::U8 ? ffi::U8 : ffi::S8,
                   {shape[0], shape[1]});
  } else {
    require_buffer("the result", out, ffi::U32, {shape[0], how[0] * ceil_div(shape[1], kWordBits)});
  }
  return p;
}

inline Extent read_extent(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                          int64_t block_size) {
  const ffi::AnyBuffer x = buffer_at(arguments, 0);
  const Numbers shape = rows_of_floats(x, block_size);
  const auto result = [&](size_t i) {
    const ffi::AnyBuffer buffer = buffer_at(results, i);
    require_buffer("a result", buffer, ffi::F32, {shape[0], ceil_div(shape[1], block_size)});
    return static_cast<float*>(buffer.untyped_data());
  };
  return {static_cast<const float*>(x.untyped_data()), shape[0], shape[1], block_size, result(0),
          results.size() > 1 ? result(1) : nullptr};
}

}  // namespace bnnjax
