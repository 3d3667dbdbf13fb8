// The entry points for XLA's FFI. They trust nothing: every buffer is checked against the problem.
#include "xla/ffi/api/ffi.h"

#include <cmath>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "driver/problem.h"

namespace bnnjax {
namespace {

namespace ffi = xla::ffi;
using Numbers = ffi::Span<const int64_t>;

const Kernels* const kKernels = [] {
  const char* cap = std::getenv("BNNJAX_MAX_ISA");
  return best_kernels(cap ? cap : "");
}();

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void require_buffer(const char* name, const ffi::AnyBuffer& buffer, ffi::DataType type,
                    const std::vector<int64_t>& shape) {
  const auto given = buffer.dimensions();
  if (buffer.element_type() == type &&
      std::equal(given.begin(), given.end(), shape.begin(), shape.end())) {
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

// Runs what `describe` returns, unless that or the result is empty.
template <class Describe>
ffi::Error run_checked(ffi::ThreadPool& pool, const ffi::AnyBuffer& out, Describe describe) {
  try {
    require(kKernels, "BNNJAX_MAX_ISA names no instruction set of this architecture");
    const auto problem = describe();
    const Threads threads = {int(pool.num_threads()),
                             [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
    if (out.element_count() > 0) run(problem, *kKernels, threads);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("bnnjax: ") + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "bnnjax: out of scratch memory");
  }
}

Code read_code(Numbers code) {
  require(code.size() == 2 && 1 <= code[0] && code[0] <= 8 && 0 <= code[1] && code[1] <= 2,
          "a code must be (bits from 1 to 8, encoding from 0 to 2)");
  return {int(code[0]), Encoding(code[1])};
}

// `window` holds (stride, dilation, before, after) for each spatial axis.
void read_geometry(Product& p, Numbers image, Numbers kernel, Numbers window) {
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

ffi::Error product(ffi::ThreadPool pool, ffi::AnyBuffer lhs, ffi::AnyBuffer rhs,
                   ffi::RemainingArgs per_channel, ffi::Result<ffi::AnyBuffer> out,
                   Numbers lhs_code, Numbers rhs_code, int64_t depth, int64_t groups,
                   Numbers window, double pad_value, int64_t stage) {
  return run_checked(pool, *out, [&] {
    Product p = {};
    const Numbers image = lhs.dimensions(), kernel = rhs.dimensions();
    read_geometry(p, image, kernel, window);
    p.lhs = read_code(lhs_code);
    p.rhs = read_code(rhs_code);
    const int64_t channels_out = kernel.back();
    require(1 <= depth && depth < int64_t{1} << 40 && 1 <= groups && groups < 1 << 23 &&
                channels_out % groups == 0,
            "depth and groups must be positive, and groups must divide the output channels");
    p.depth = depth;
    p.groups = groups;
    p.columns = channels_out / groups;
    require(0 <= stage && stage <= 2 && per_channel.size() == (stage ? 2 : 0),
            "the stage must be 0 with no more operands, or 1 or 2 with two");
    p.stage = Stage(stage);

    const ffi::DataType type = lhs.element_type();
    p.storage = type == ffi::U32   ? Storage::kPacked
                : type == ffi::F32 ? Storage::kFloats
                                   : Storage::kBytes;
    const bool is_float = p.storage == Storage::kFloats;
    if (p.storage == Storage::kBytes) {
      require(
          p.lhs.bits == 8 && !p.lhs.is_bipolar() && type == (p.lhs.is_signed() ? ffi::S8 : ffi::U8),
          "activations must be words, float32, or bytes with their own 8-bit code");
    }
    require(is_float || std::abs(pad_value) <= 255, "pad_value is out of range");
    p.pad_value = pad_value;
    p.has_float_weights = is_float && p.rhs.bits == 8 && rhs.element_type() == ffi::F32;

    std::vector<int64_t> shape(image.begin(), image.end());
    const int64_t words = p.is_depthwise() ? ceil_div(groups, kWordBits) : groups * p.words();
    shape.back() = p.storage == Storage::kPacked ? p.lhs.bits * words : groups * depth;
    require_buffer("the activations", lhs, type, shape);
    for (size_t i = 1; i + 1 < shape.size(); ++i) shape[i] = p.axes[4 + i - shape.size()].output;
    const ffi::DataType sums = is_float ? ffi::F32 : ffi::S32;
    const bool to_bits = p.stage == Stage::kThreshold, scales = p.stage == Stage::kScale;
    require(!to_bits || groups == 1 || p.is_depthwise() || p.columns % kWordBits == 0,
            "a packed result needs whole words per group");
    shape.back() = to_bits ? ceil_div(channels_out, kWordBits) : channels_out;
    require_buffer("the result", *out, to_bits ? ffi::U32 : scales ? ffi::F32 : sums, shape);
    shape.assign(kernel.begin(), kernel.end());
    shape[shape.size() - 2] = p.has_float_weights ? depth : p.rhs.bits * p.words();
    require_buffer("the weights", rhs, p.has_float_weights ? ffi::F32 : ffi::U32, shape);
    for (size_t i = 0; i < per_channel.size(); ++i) {
      const auto vector = per_channel.get<ffi::AnyBuffer>(i);
      require(vector.has_value(), "the stage's operands must be arrays");
      const ffi::DataType threshold_type = i == 0 ? sums : ffi::S32;
      require_buffer("a stage's operand", *vector, scales ? ffi::F32 : threshold_type,
                     {channels_out});
      (i ? p.second : p.first) = static_cast<const uint32_t*>(vector->untyped_data());
    }
    p.activations = static_cast<const std::byte*>(lhs.untyped_data());
    p.weights = static_cast<const uint32_t*>(rhs.untyped_data());
    p.out = static_cast<uint32_t*>(out->untyped_data());
    if (window.size() == 0) {  // a matmul's rows are one line of an image
      p.axes[2].input = p.axes[2].output = std::exchange(p.batch, 1);
    }
    return p;
  });
}

ffi::Error binarize(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> out) {
  return run_checked(pool, *out, [&] {
    const ffi::DataType type = x.element_type();
    const Numbers shape = x.dimensions();
    require(shape.size() == 3 && (type == ffi::F32 || type == ffi::BF16 || type == ffi::F16),
            "x must be [outer, length, inner] in float32, bfloat16 or float16");
    require_buffer("the result", *out, ffi::U32,
                   {shape[0], ceil_div(shape[1], kWordBits), shape[2]});
    return Binarize{static_cast<const std::byte*>(x.untyped_data()),
                    shape[0],
                    shape[1],
                    shape[2],
                    type == ffi::F32 ? 4 : 2,
                    type == ffi::F16 ? 0x7C000000u : 0x7F800000u,
                    static_cast<uint32_t*>(out->untyped_data())};
  });
}

}  // namespace
}  // namespace bnnjax

#pragma GCC visibility push(default)

// Null if BNNJAX_MAX_ISA names no instruction set.
extern "C" const char* bnnjax_isa() { return bnnjax::kKernels ? bnnjax::kKernels->name : nullptr; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(bnnjax_product, bnnjax::product,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attr<bnnjax::Numbers>("lhs_code")
                                  .Attr<bnnjax::Numbers>("rhs_code")
                                  .Attr<int64_t>("depth")
                                  .Attr<int64_t>("groups")
                                  .Attr<bnnjax::Numbers>("window")
                                  .Attr<double>("pad_value")
                                  .Attr<int64_t>("stage"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bnnjax_binarize, bnnjax::binarize,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>());

#pragma GCC visibility pop
