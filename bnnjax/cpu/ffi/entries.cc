// The entry points for XLA's FFI. They trust nothing: every buffer is checked against the problem.
#include <cstdlib>

#include "checks.h"
#include "product.h"
#include "rounding.h"
#include "serving.h"

namespace bnnjax {
namespace {

const Kernels* const kKernels = [] {
  const char* cap = std::getenv("BNNJAX_MAX_ISA");
  return best_kernels(cap ? cap : "");
}();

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

template <class Describe>
ffi::Error run_checked(ffi::ThreadPool& pool, const ffi::RemainingRets& results,
                       Describe describe) {
  auto first = results.get<ffi::AnyBuffer>(0);
  return first.has_value() ? run_checked(pool, **first, describe) : first.error();
}

ffi::Error product(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return run_checked(pool, results, [&] { return read_product(arguments, results, attributes); });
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
    require(p.code.bits == 1 && cotangent.element_count() > 0,
            "a gradient needs one bit, and data");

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
    const bool are_floats = type == ffi::F32 || type == ffi::BF16 || type == ffi::F16;
    require(shape.size() == 3 && (are_floats || (type == ffi::U8 && shape[2] == 1)),
            "x must be [outer, length, inner] in float32, bfloat16 or float16, or rows of bytes");
    const int64_t planes = are_floats ? 1 : attribute<int64_t>(attributes, "planes");
    require(1 <= planes && planes <= 8, "a byte has 1 to 8 planes");
    require_buffer("the result", *out, ffi::U32,
                   {shape[0], planes * ceil_div(shape[1], kWordBits), shape[2]});
    BitTest test = {UINT32_MAX, type == ffi::F16 ? 0x7C000000u : 0x7F800000u};
    if (attributes.contains("within")) {
      test = {INT32_MAX, attribute<uint32_t>(attributes, "within") << (type == ffi::F32 ? 0 : 16)};
    }
    return Binarize{static_cast<const std::byte*>(x.untyped_data()),
                    shape[0],
                    shape[1],
                    shape[2],
                    type == ffi::F32 ? 4 : 1 + are_floats,
                    test,
                    static_cast<uint32_t*>(out->untyped_data()),
                    int(planes)};
  });
}

ffi::Error round(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
  return run_checked(pool, results, [&] { return read_rounding(arguments, results, attributes); });
}

ffi::Error extent(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return run_checked(pool, results, [&] {
    return read_extent(arguments, results, attribute<int64_t>(attributes, "block_size"));
  });
}

ffi::Error dense(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
  return run_checked(pool, results, [&] { return read_dense(arguments, results, attributes); });
}

ffi::Error transposed(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                      ffi::RemainingRets results, ffi::Dictionary attributes) {
  return run_checked(pool, results, [&] {
    return read_transposed(arguments, results, attribute<Numbers>(attributes, "weights"));
  });
}

ffi::Error softmax_attention(ffi::ThreadPool pool, ffi::RemainingArgs arguments,
                             ffi::RemainingRets results, ffi::Dictionary attributes) {
  return run_checked(pool, results, [&] {
    return read_softmax_attention(arguments, results, attribute<float>(attributes, "scale"),
                                  attribute<float>(attributes, "hidden"));
  });
}

ffi::Error attention(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                     ffi::Dictionary attributes) {
  return run_checked(pool, results, [&] {
    return read_attention(arguments, results, attribute<bool>(attributes, "has_norms"),
                          attribute<float>(attributes, "epsilon"));
  });
}

// Writes nothing, so the system backs a large result with memory only where it comes to be used.
ffi::Error reserve(ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace
}  // namespace bnnjax

#pragma GCC visibility push(default)

// Null if BNNJAX_MAX_ISA names no instruction set.
extern "C" const char* bnnjax_isa() { return bnnjax::kKernels ? bnnjax::kKernels->name : nullptr; }

// Called from Python. `format` has the fields of a TileFormat in order. False if they are unknown.
extern "C" int bnnjax_write_codes(const int64_t* format, const uint8_t* codes, int64_t columns,
                                  int64_t depth, uint8_t flip, std::byte* tiles) try {
  bnnjax::write_codes(bnnjax::read_tile_format(format), codes, columns, depth, flip, tiles);
  return true;
} catch (const std::invalid_argument&) {
  return false;
}

// For a call that reads its own arrays and attributes.
#define BNNJAX_HANDLER(name)       \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(   \
      bnnjax_##name, bnnjax::name, \
      xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs())

BNNJAX_HANDLER(product);
BNNJAX_HANDLER(round);
BNNJAX_HANDLER(extent);
BNNJAX_HANDLER(dense);
BNNJAX_HANDLER(transposed);
BNNJAX_HANDLER(softmax_attention);
BNNJAX_HANDLER(attention);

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

XLA_FFI_DEFINE_HANDLER_SYMBOL(bnnjax_reserve, bnnjax::reserve,
                              xla::ffi::Ffi::Bind().RemainingRets());

#pragma GCC visibility pop
