// Reads XLA's buffers and attributes, and throws std::invalid_argument at whatever does not fit.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "../driver/problem.h"
#include "xla/ffi/api/ffi.h"

namespace bnnjax {

namespace ffi = xla::ffi;
using Numbers = ffi::Span<const int64_t>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// The first `skipped` axes may have any lengths.
inline void require_buffer(const char* name, const ffi::AnyBuffer& buffer, ffi::DataType type,
                           const std::vector<int64_t>& shape, size_t skipped = 0) {
  const auto given = buffer.dimensions();
  if (buffer.element_type() == type && given.size() >= skipped &&
      std::equal(given.begin() + skipped, given.end(), shape.begin(), shape.end())) {
    return;
  }
  const auto describe = [](const auto& lengths, ffi::DataType type) {
    std::ostringstream text;
    text << type << "[";
    for (size_t i = 0; i < lengths.size(); ++i) text << (i ? "," : "") << lengths[i];
    return text.str() + "]";
  };
  throw std::invalid_argument(std::string(name) + " must be " + describe(shape, type) + ", got " +
                              describe(given, buffer.element_type()));
}

inline ffi::AnyBuffer buffer_at(const ffi::RemainingArgs& arguments, size_t index) {
  const auto buffer = arguments.get<ffi::AnyBuffer>(index);
  require(buffer.has_value(), "an operand is missing");
  return *buffer;
}

inline ffi::AnyBuffer buffer_at(const ffi::RemainingRets& results, size_t index) {
  auto buffer = results.get<ffi::AnyBuffer>(index);
  require(buffer.has_value(), "a result is missing");
  return **buffer;
}

template <class T>
T attribute(const ffi::Dictionary& attributes, const char* name) {
  const auto value = attributes.get<T>(name);
  if (!value.has_value())
    throw std::invalid_argument(std::string(name) + " is missing or mistyped");
  return *value;
}

inline Code read_code(Numbers code) {
  require(code.size() == 2 && 1 <= code[0] && code[0] <= 8 && 0 <= code[1] && code[1] <= 2,
          "a code must be (bits from 1 to 8, encoding from 0 to 2)");
  return {int(code[0]), Encoding(code[1])};
}

// `window` holds (stride, dilation, before, after) for each spatial axis.
template <class Problem>
void read_geometry(Problem& p, Numbers image, Numbers kernel, Numbers window) {
  const size_t rank = window.size() / 4;
  require(
      window.size() % 4 == 0 && rank <= 3 && image.size() == rank + 2 && kernel.size() == rank + 2,
      "the activations and the weights need two axes, and one more for each of the window's");
  p.batch = image[0];
  double pixels = p.batch;
  for (size_t i = 0; i < rank; ++i) {
    Axis& axis = p.axes[3 - rank + i];
    axis = {image[i + 1], 0, kernel[i], window[4 * i], window[4 * i + 1], window[4 * i + 2]};
    const int64_t after = window[4 * i + 3];
    require(
        std::min({axis.window, axis.stride, axis.dilation}) >= 1 &&
            std::min(axis.before, after) >= 0 &&
            std::max({axis.window, axis.stride, axis.dilation, axis.before, after}) <= INT32_MAX,
        "windows, strides and dilations must be positive, padding not negative, and all int32");
    const int64_t padded = axis.before + axis.input + after;
    const int64_t slack = padded - (axis.window - 1) * axis.dilation - 1;
    axis.output = slack < 0 ? 0 : slack / axis.stride + 1;
    if (axis.output == 1) axis.stride = 1;
    pixels *= padded;
  }
  require(pixels < 0x1p44, "the padded image is too large");
}

// Returns whether any of them adds a residual.
inline bool read_steps(Epilogue& e, Numbers steps) {
  require(steps.size() <= kMostEpilogueSteps, "the epilogue has too many steps");
  bool has_residual = false;
  for (const int64_t step : steps) {
    require(0 <= step && step <= int(Step::kSilu), "the epilogue has no such step");
    e.steps[e.step_count++] = Step(step);
    has_residual |= Step(step) == Step::kAddResidual || Step(step) == Step::kMultiplyAddResidual;
  }
  return has_residual;
}

}  // namespace bnnjax
