// The driver of depthwise convolution. A task is a block of rows by a strip of channels.
#include <cstring>

#include "carry.h"
#include "float16.h"
#include "image.h"
#include "output.h"
#include "scratch.h"

namespace bnnjax {
namespace {

constexpr int64_t kBlockRows = 128, kChunkRows = 16;

uint32_t as_lane(const Product& p, double value) {
  if (p.storage != Storage::kFloats) return int32_t(value);
  const float real = value;
  uint32_t bits;
  std::memcpy(&bits, &real, sizeof bits);
  return bits;
}

// Each weight is a block of its own.
double real_weight(const Blocks& b, int64_t i, int32_t code) {
  if (!b.size) return code;
  const auto real = [&](Array part) -> double {
    return part.bytes == 2 ? float16_value(part.as<uint16_t>()[i]) : part.as<float>()[i];
  };
  if (const Array zero = b.zero_point; zero.data) {
    code -= zero.bytes == 1 ? zero.as<int8_t>()[i] : zero.as<int16_t>()[i];
  }
  return real(b.scale) * code + (b.offset.data ? real(b.offset) : 0);
}

// [tap][channel] from the channel `first` on.
void decode_weights(const Product& p, int64_t first, int64_t count, uint32_t* taps) {
  std::fill_n(taps, p.taps() * kStripColumns, 0);
  for (int64_t tap = 0; tap < p.taps(); ++tap) {
    if (p.has_float_weights) {
      std::copy_n(p.weights + tap * p.groups + first, count, taps + tap * kStripColumns);
      continue;
    }
    for (int64_t c = 0; c < count; ++c) {
      int32_t value = p.rhs.offset();
      for (int plane = 0; plane < p.rhs.bits; ++plane) {
        const uint32_t word = p.weights[(tap * p.rhs.bits + plane) * p.groups + first + c];
        value += p.rhs.plane_weight(plane) * int32_t(word & 1);
      }
      taps[tap * kStripColumns + c] =
          as_lane(p, real_weight(p.blocks, tap * p.groups + first + c, value));
    }
  }
}

// Stages the channels [first, first + count) of a span of source pixels.
void stage(const Product& p, const Kernels& kernels, int64_t source, int64_t pixels, int64_t first,
           int64_t count, int64_t width, uint32_t* staged) {
  Pixels span = {};
  span.staged = reinterpret_cast<std::byte*>(staged);
  span.staged_stride = 4 * width;
  span.count = pixels;
  span.elements = span.steps = count;
  if (p.storage == Storage::kFloats) {
    span.source_stride = 4 * p.groups;
    span.source = p.activations + source * span.source_stride + 4 * first;
    return kernels.method({Arithmetic::kFloatProducts, 1, Form::kWidePanel, false}).stage(span);
  }
  const bool packed = p.storage == Storage::kPacked;
  span.planes = packed ? p.lhs.bits : 0;
  span.plane_stride = 4 * ceil_div(p.groups, kWordBits);
  span.source_stride = packed ? span.planes * span.plane_stride : p.groups;
  span.source = p.activations + source * span.source_stride + (packed ? first / 8 : first);
  span.byte_bias = p.lhs.is_signed() ? 128 : 0;
  int32_t plane_weights[8];
  for (int plane = 0; plane < p.lhs.bits; ++plane) plane_weights[plane] = p.lhs.plane_weight(plane);
  kernels.widen(span, plane_weights, packed ? p.lhs.offset() : p.lhs.lowest());
}

// Many float taps are summed a few at a time.
void sum_taps(const Kernels& kernels, Depthwise d) {
  if (!d.is_float || d.tap_count <= kMostFloatSteps) return kernels.depthwise(d);
  double totals[kChunkRows * kStripColumns] = {};
  for (int64_t left = d.tap_count; left > 0; left -= kMostFloatSteps) {
    d.tap_count = std::min<int64_t>(left, kMostFloatSteps);
    kernels.depthwise(d);
    carry(d.sums, totals, d.rows * kStripColumns);
    d.taps += d.tap_count * kStripColumns;
    d.tap_offsets += d.tap_count;
  }
  add_totals(d.sums, totals, d.rows * kStripColumns);
}

}  // namespace

void run_depthwise(const Product& p, const Kernels& kernels, const Threads& threads) {
  const Image image(p, false);
  const int64_t rows =
      std::min(p.rows(), std::clamp(image.most_pixels(1), kBlockRows, 32 * kBlockRows));
  const int64_t row_blocks = ceil_div(p.rows(), rows), strips = ceil_div(p.groups, kStripColumns);
  const int64_t width = std::min<int64_t>(round_up(p.groups, kernels.lanes), kStripColumns);
  const int workers = threads.worth_using(2.0 * p.rows() * p.groups * p.taps() / kernels.lanes);
  share(threads, workers, strips * row_blocks, [&](const NextTask& next) {
    Scratch scratch;
    const int64_t staged_lanes = image.most_pixels(rows) * width;
    uint32_t* const staged = scratch.take<uint32_t>(staged_lanes);
    uint32_t* const taps = scratch.take<uint32_t>(p.taps() * kStripColumns);
    int64_t* const origins = scratch.take<int64_t>(rows);
    int32_t* const edges = scratch.take<int32_t>(rows);
    Output output(p, kStripColumns, scratch);
    // Surplus lanes are computed too, and stale bits there could be slow denormals.
    if (p.groups % kernels.lanes) std::fill_n(staged, staged_lanes, 0);
    alignas(64) uint32_t sums[kChunkRows * kStripColumns] = {};
    const uint32_t no_terms[kStripColumns] = {};

    for (int64_t task, decoded = -1; (task = next()) >= 0;) {
      const int64_t first = task / row_blocks * kStripColumns, first_row = task % row_blocks * rows;
      const int64_t count = std::min<int64_t>(kStripColumns, p.groups - first);
      const int64_t row_count = std::min(rows, p.rows() - first_row);
      if (std::exchange(decoded, first) != first) {
        decode_weights(p, first, count, taps);
        output.select(first, count);
      }
      image.locate(first_row, row_count, width, origins, edges);
      image.for_spans(first_row, row_count, [&](int64_t pixel, int64_t pixels, int64_t source) {
        uint32_t* const to = staged + pixel * width;
        if (source >= 0) return stage(p, kernels, source, pixels, first, count, width, to);
        std::fill_n(to, pixels * width, as_lane(p, p.pad_value));
      });

      const bool is_float = p.storage == Storage::kFloats;
      for (int64_t row = 0; row < row_count; row += kChunkRows) {
        const int64_t chunk = std::min(kChunkRows, row_count - row);
        sum_taps(kernels, {staged, taps, origins + row, image.tap_offsets().data(), chunk, p.taps(),
                           count, width, is_float, sums});
        Finish finish = {};
        finish.sums = sums, finish.sums_stride = kStripColumns, finish.rows = chunk;
        finish.terms = is_float ? nullptr : no_terms;
        finish.edges = edges, finish.row_terms = no_terms;
        output.place(finish, first_row + row);
        kernels.finish(finish);
      }
    }
  });
}

}  // namespace bnnjax
