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
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("bnnjax: ") + error.what());
  } catch (...) {
    return ffi::Error::Internal("bnnjax: a kernel failed with an unknown exception");
  }
}

Code read_code(Numbers code) {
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

// The operands after the two factors, in order.
class Operands {
 public:
  explicit Operands(ffi::RemainingArgs buffers) : buffers_(buffers) {}

  size_t left() const { return buffers_.size() - taken_; }

  // It may have either type.
  Array take(const char* name, const std::vector<int64_t>& shape, ffi::DataType type,
             ffi::DataType other = ffi::DataType::INVALID) {
    require(left() > 0, "an operand is missing");
    const auto buffer = buffers_.get<ffi::AnyBuffer>(taken_++);
    require(buffer.has_value(), "the operands must be arrays");
    if (buffer->element_type() == other) type = other;
    require_buffer(name, *buffer, type, shape);
    return {static_cast<const std::byte*>(buffer->untyped_data()), int(ffi::ByteWidth(type))};
  }

 private:
  ffi::RemainingArgs buffers_;
  size_t taken_ = 0;
};

// `blocks` holds the two sizes of `Blocks` in _problem.py, and then for each of its four optional
// operands whether it is there.
void read_blocks(Product& p, Numbers blocks, Numbers image, Numbers kernel, Operands& operands) {
  require(blocks.size() == 6, "blocks must be two sizes and four flags");
  const int64_t size = blocks[0], rhs_size = blocks[1];
  require(16 <= size && size <= kMostRunWords * kWordBits && !(size & (size - 1)) && 0 < rhs_size &&
              rhs_size < int64_t{1} << 41 && rhs_size % size == 0,
          "a run must be a power of two from 16 to 256, and divide the block");
  const bool is_float = p.storage == Storage::kFloats;
  require(!p.has_float_weights, "blocks need packed weights");
  require(!blocks[4] || !is_float, "lhs_scale needs integer activations");
  require(!blocks[5] || blocks[4], "lhs_zero_point needs lhs_scale");
  require(is_float || !p.is_depthwise(), "a depthwise convolution with blocks needs floats");
  Blocks& b = p.blocks;
  b.size = size, b.rhs_size = rhs_size;
  std::vector<int64_t> shape(kernel.begin(), kernel.end());
  shape[shape.size() - 2] = ceil_div(p.depth, rhs_size);
  b.scale = operands.take("rhs_scale", shape, ffi::F32, ffi::F16);
  if (blocks[2]) b.zero_point = operands.take("rhs_zero_point", shape, ffi::S8, ffi::S16);
  if (blocks[3]) b.offset = operands.take("rhs_offset", shape, ffi::F32, ffi::F16);
  shape.assign(image.begin(), image.end());
  shape.back() = p.groups * ceil_div(p.depth, size);
  if (blocks[4]) b.lhs_scale = operands.take("lhs_scale", shape, ffi::F32).as<float>();
  if (blocks[5]) b.lhs_zero_point = operands.take("lhs_zero_point", shape, ffi::S32).as<int32_t>();
}

template <class T>
T attribute(const ffi::Dictionary& attributes, const char* name) {
  const auto value = attributes.get<T>(name);
  if (!value.has_value())
    throw std::invalid_argument(std::string(name) + " is missing or mistyped");
  return *value;
}

// `rest` holds the operands of the blocks, if there are any, and then the stage's two vectors.
// Exported programs hold these calls, so an attribute that is added later must be optional.
ffi::Error product(ffi::ThreadPool pool, ffi::AnyBuffer lhs, ffi::AnyBuffer rhs,
                   ffi::RemainingArgs rest, ffi::Result<ffi::AnyBuffer> out,
                   ffi::Dictionary attributes) {
  return run_checked(pool, *out, [&] {
    const auto numbers = [&](const char* name) { return attribute<Numbers>(attributes, name); };
    const auto number = [&](const char* name) { return attribute<int64_t>(attributes, name); };
    const Numbers window = numbers("window");
    const int64_t depth = number("depth"), groups = number("groups"), stage = number("stage");
    const double pad_value = attribute<double>(attributes, "pad_value");
    Product p = {};
    const Numbers image = lhs.dimensions(), kernel = rhs.dimensions();
    read_geometry(p, image, kernel, window);
    const ffi::DataType type = lhs.element_type();
    const bool is_float = type == ffi::F32;
    p.has_float_weights = is_float && rhs.element_type() == ffi::F32;
    if (!is_float) p.lhs = read_code(numbers("lhs_code"));
    if (!p.has_float_weights) p.rhs = read_code(numbers("rhs_code"));
    const int64_t channels_out = kernel.back();
    require(1 <= depth && depth < int64_t{1} << 40 && 1 <= groups && groups < 1 << 23 &&
                channels_out % groups == 0,
            "depth and groups must be positive, and groups must divide the output channels");
    p.depth = depth;
    p.groups = groups;
    p.columns = channels_out / groups;

    p.storage = type == ffi::U32 ? Storage::kPacked : is_float ? Storage::kFloats : Storage::kBytes;
    if (p.storage == Storage::kBytes) {
      require(
          p.lhs.bits == 8 && !p.lhs.is_bipolar() && type == (p.lhs.is_signed() ? ffi::S8 : ffi::U8),
          "activations must be words, float32, or bytes with their own 8-bit code");
    }
    Operands operands(rest);
    if (attributes.contains("blocks")) read_blocks(p, numbers("blocks"), image, kernel, operands);
    require(0 <= stage && stage <= 2 && operands.left() == (stage ? 2 : 0),
            "the stage must be 0 with no more operands, or 1 or 2 with two");
    p.stage = Stage(stage);
    require(p.has_float_sums() || std::abs(pad_value) <= 255, "pad_value is out of range");
    p.pad_value = pad_value;

    std::vector<int64_t> shape(image.begin(), image.end());
    const int64_t words = p.is_depthwise() ? ceil_div(groups, kWordBits) : groups * p.words();
    shape.back() = p.storage == Storage::kPacked ? p.lhs.bits * words : groups * depth;
    require_buffer("the activations", lhs, type, shape);
    for (size_t i = 1; i + 1 < shape.size(); ++i) shape[i] = p.axes[4 + i - shape.size()].output;
    const ffi::DataType sums = p.has_float_sums() ? ffi::F32 : ffi::S32;
    const bool to_bits = p.stage == Stage::kThreshold, scales = p.stage == Stage::kScale;
    require(!to_bits || groups == 1 || p.is_depthwise() || p.columns % kWordBits == 0,
            "a packed result needs whole words per group");
    shape.back() = to_bits ? ceil_div(channels_out, kWordBits) : channels_out;
    require_buffer("the result", *out, to_bits ? ffi::U32 : scales ? ffi::F32 : sums, shape);
    shape.assign(kernel.begin(), kernel.end());
    shape[shape.size() - 2] = p.has_float_weights ? depth : p.rhs.bits * p.words();
    require_buffer("the weights", rhs, p.has_float_weights ? ffi::F32 : ffi::U32, shape);
    if (p.stage != Stage::kSums) {
      const auto vector = [&](ffi::DataType element) {
        return operands.take("a stage's operand", {channels_out}, element).as<uint32_t>();
      };
      p.first = vector(scales ? ffi::F32 : sums);
      p.second = vector(scales ? ffi::F32 : ffi::S32);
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

// The result is the gradient of the kernel if `of_kernel`, and else that of the input. `words` are
// the other one's.
ffi::Error gradient(ffi::ThreadPool pool, ffi::AnyBuffer cotangent, ffi::AnyBuffer words,
                    ffi::Result<ffi::AnyBuffer> out, ffi::Dictionary attributes) {
  return run_checked(pool, *out, [&] {
    Gradient p = {};
    p.of_kernel = attribute<bool>(attributes, "of_kernel");
    p.code = read_code(attribute<Numbers>(attributes, "code"));
    const Numbers image = (p.of_kernel ? words : *out).dimensions();
    const Numbers kernel = (p.of_kernel ? *out : words).dimensions();
    read_geometry(p, image, kernel, attribute<Numbers>(attributes, "window"));
    p.depth = p.of_kernel ? kernel[kernel.size() - 2] : image.back();
    p.columns = kernel.back();
    require(p.code.bits == 1 && cotangent.element_count() > 0, "a gradient needs one bit, and data");

    std::vector<int64_t> shape(image.begin(), image.end());
    for (size_t i = 1; i + 1 < shape.size(); ++i) shape[i] = p.axes[4 + i - shape.size()].output;
    shape.back() = p.columns;
    require_buffer("the cotangent", cotangent, ffi::F32, shape);
    shape.assign(words.dimensions().begin(), words.dimensions().end());
    shape[shape.size() - (p.of_kernel ? 1 : 2)] = p.depth_words();
    require_buffer("the words", words, ffi::U32, shape);
    require(out->element_type() == ffi::F32, "the result must be float32");
    p.cotangent = static_cast<const float*>(cotangent.untyped_data());
    p.words = static_cast<const uint32_t*>(words.untyped_data());
    p.out = static_cast<float*>(out->untyped_data());
    return p;
  });
}

// With the attribute `within`, the bits say whether a magnitude is at most that bit pattern.
ffi::Error binarize(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> out,
                    ffi::Dictionary attributes) {
  return run_checked(pool, *out, [&] {
    const ffi::DataType type = x.element_type();
    const Numbers shape = x.dimensions();
    require(shape.size() == 3 && (type == ffi::F32 || type == ffi::BF16 || type == ffi::F16),
            "x must be [outer, length, inner] in float32, bfloat16 or float16");
    require_buffer("the result", *out, ffi::U32,
                   {shape[0], ceil_div(shape[1], kWordBits), shape[2]});
    BitTest test = {UINT32_MAX, type == ffi::F16 ? 0x7C000000u : 0x7F800000u};
    if (attributes.contains("within")) {
      test = {INT32_MAX, attribute<uint32_t>(attributes, "within") << (type == ffi::F32 ? 0 : 16)};
    }
    return Binarize{static_cast<const std::byte*>(x.untyped_data()),
                    shape[0],
                    shape[1],
                    shape[2],
                    type == ffi::F32 ? 4 : 2,
                    test,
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
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(bnnjax_binarize, bnnjax::binarize,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(bnnjax_gradient, bnnjax::gradient,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attrs());

#pragma GCC visibility pop
