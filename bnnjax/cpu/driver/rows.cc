#include "rows.h"

#include <cstring>

namespace bnnjax {
namespace {

// The bytes that `elements` take in one plane of a pixel.
int64_t source_bytes(const Product& p, int64_t elements) {
  if (p.storage == Storage::kPacked) return 4 * ceil_div(elements, kWordBits);
  return p.storage == Storage::kFloats ? 4 * elements : elements;
}

int source_planes(const Product& p) { return p.storage == Storage::kPacked ? p.lhs.bits : 1; }

}  // namespace

Rows::Rows(const Plan& plan, Scratch& scratch)
    : plan_(plan),
      part_bytes_(round_up(
          plan.pixels * plan.pixel_bytes + (plan.method.pair_rows ? kPairingSlack : 0), 64)),
      paired_part_bytes_(
          plan.method.pair_rows
              ? round_up(ceil_div(plan.rows, 2) * plan.paired_bytes() + kPairingSlack, 64)
              : 0),
      staged_(scratch.take<std::byte>(plan.formula.lhs.size() * part_bytes_)),
      paired_(scratch.take<std::byte>(plan.formula.lhs.size() * paired_part_bytes_)),
      sums_pixels_(plan.formula.counts_bits() ? !!plan.method.sum_pixels : !!plan.formula.per_byte),
      pixel_sums_(scratch.take<uint32_t>(sums_pixels_ * plan.formula.lhs.size() * plan.pixels)),
      window_sums_(scratch.take<uint32_t>(sums_pixels_ * plan.pixels)),
      offsets_(scratch.take<int64_t>(plan.rows)) {
  const Product& p = plan.product;
  step_offsets = scratch.take<int64_t>(p.taps() * plan.tap_steps);
  edges = scratch.take<int32_t>(plan.rows);
  terms = scratch.take<uint32_t>(plan.rows);
  const int64_t pixel_bytes = source_planes(p) * source_bytes(p, p.depth);
  padding_pixel_ = scratch.take<std::byte>(plan.image.is_padded() ? pixel_bytes : 0);
  if (plan.image.is_padded()) fill_padding_pixel();
}

// One group's worth of a source pixel.
void Rows::fill_padding_pixel() {
  const Product& p = plan_.product;
  const double value = plan_.formula.padded_with;
  if (p.storage == Storage::kFloats) {
    std::fill_n(reinterpret_cast<float*>(padding_pixel_), p.depth, float(value));
  } else if (p.storage == Storage::kBytes) {
    std::memset(padding_pixel_, int(value), p.depth);
  } else {
    const uint32_t code = (int(value) - p.lhs.offset()) / p.lhs.step();
    for (int plane = 0; plane < p.lhs.bits; ++plane) {
      uint32_t* words = reinterpret_cast<uint32_t*>(padding_pixel_) + plane * p.words();
      std::fill_n(words, p.words(), -(code >> plane & 1));
      words[p.words() - 1] >>= p.words() * kWordBits - p.depth;
    }
  }
}

void Rows::stage(int64_t group, int64_t row_block, int64_t depth_block) {
  const Product& p = plan_.product;
  const Image& image = plan_.image;
  if (first != row_block * plan_.rows) {
    first = row_block * plan_.rows;
    count = std::min(plan_.rows, p.rows() - first);
    image.locate(first, count, plan_.pixel_bytes, offsets_, edges);
  } else if (group == group_ && depth_block == depth_block_) {
    return;
  }
  group_ = group;
  depth_block_ = depth_block;

  const int64_t skipped = depth_block * plan_.words * kWordBits;
  Pixels span = plan_.formula.staging;
  span.elements = plan_.elements(depth_block);
  span.steps = plan_.steps(span.elements);
  span.staged_stride = plan_.pixel_bytes;
  if (steps != span.steps) {
    steps = span.steps;
    int64_t* offset = step_offsets;
    for (const int64_t tap : image.tap_offsets()) {
      for (int64_t s = 0; s < steps; ++s) {
        *offset++ = tap * plan_.pixel_bytes + s * plan_.method.step_bytes;
      }
    }
  }

  const int64_t group_bytes = source_bytes(p, p.depth);
  const auto stage_span = [&](int64_t pixel, int64_t pixels, int64_t source) {
    const bool padding = source < 0;
    span.count = pixels;
    span.plane_stride = padding ? group_bytes : p.groups * group_bytes;
    span.source_stride = padding ? 0 : source_planes(p) * span.plane_stride;
    const std::byte* start =
        padding ? padding_pixel_
                : p.activations + source * span.source_stride + group * group_bytes;
    for (size_t part = 0; part < plan_.formula.lhs.size(); ++part) {
      const int plane = plan_.formula.lhs[part].first_plane;
      span.source = start + plane * span.plane_stride + source_bytes(p, skipped);
      span.staged = staged_ + part * part_bytes_ + pixel * plan_.pixel_bytes;
      plan_.method.stage(span);
      if (sums_pixels_) plan_.method.sum_pixels(span, pixel_sums_ + part * plan_.pixels + pixel);
    }
    if (p.blocks.size) make_run_terms(span, source, group, skipped);
  };
  const int64_t pixels = image.for_spans(first, count, stage_span);

  if (depth_block == 0) std::fill_n(terms, count, 0);
  for (size_t part = 0; part < plan_.formula.lhs.size(); ++part) {
    if (sums_pixels_) add_window_sums(part, pixels);
    if (plan_.method.pair_rows) pair_rows(part);
  }
}

void Rows::place(Block& block, size_t part, int64_t row) const {
  const int64_t pair_bytes = plan_.product.taps() * steps * plan_.method.step_bytes;
  block.row_offsets = offsets_ + row;
  block.staged = plan_.method.pair_rows ? paired_ + part * paired_part_bytes_ + row / 2 * pair_bytes
                                        : staged_ + part * part_bytes_;
}

void Rows::pair_rows(size_t part) {
  Block block = {};
  block.staged = staged_ + part * part_bytes_, block.row_offsets = offsets_, block.rows = count;
  Panel panel = {};
  panel.step_offsets = step_offsets, panel.steps = plan_.product.taps() * steps;
  plan_.method.pair_rows(block, panel, paired_ + part * paired_part_bytes_);
}

// `source` is the first source pixel, or negative for padding.
void Rows::make_run_terms(const Pixels& span, int64_t source, int64_t group, int64_t skipped) {
  const Product& p = plan_.product;
  const Blocks& blocks = p.blocks;
  const bool is_float = p.storage == Storage::kFloats;
  if (is_float && !blocks.offset.data) return;
  const int64_t start = plan_.tap_steps * plan_.method.step_bytes;
  plan_.method.sum_runs(span, start);

  const int64_t runs = ceil_div(p.depth, blocks.size), first_run = skipped / blocks.size;
  const float per_value = is_float ? 1 : 1.0f / p.lhs.step();
  const float per_offset = is_float ? 1 : 1.0f / p.rhs.step();  // the multiplier holds both steps
  for (int64_t i = 0; i < span.count; ++i) {
    auto* terms = reinterpret_cast<RowTerms*>(span.staged + i * span.staged_stride + start);
    int64_t at = ((source + i) * p.groups + group) * runs + first_run;
    for (int64_t left = span.elements; left > 0; left -= blocks.size, ++terms, ++at) {
      float shift = plan_.formula.shift, scale = 1;
      if (source >= 0) {
        if (blocks.lhs_zero_point) shift -= blocks.lhs_zero_point[at];
        if (blocks.lhs_scale) scale = blocks.lhs_scale[at];
      } else if (!is_float) {
        shift = p.pad_value != 0, scale = p.pad_value;
      }
      shift *= per_value;
      const float sum = terms->sum + shift * std::min<int64_t>(left, blocks.size);
      *terms = {sum, shift, scale, sum * scale * per_offset};
    }
  }
}

void Rows::add_window_sums(size_t part, int64_t pixels) {
  const Formula& formula = plan_.formula;
  uint32_t factor = formula.per_byte;
  if (formula.counts_bits()) {
    for (const Part& rhs : formula.rhs) factor += formula.lhs[part].multiplier * rhs.multiplier;
  }
  const std::vector<int64_t>& taps = plan_.image.tap_offsets();
  const int64_t windows = pixels - taps.back(), rows = count;
  uint32_t* __restrict const sums = window_sums_, * __restrict const to = terms;
  const uint32_t* __restrict const from = pixel_sums_ + part * plan_.pixels;
  const double per_byte = 1.0 / plan_.pixel_bytes;  // a division for each row would take longer
  const auto origin = [&](int64_t r) { return int64_t(offsets_[r] * per_byte + 0.5); };
  if (taps.size() == 1 || windows > 4 * rows) {
    for (const int64_t tap : taps) {
      for (int64_t r = 0; r < rows; ++r) to[r] += factor * from[origin(r) + tap];
    }
    return;
  }
  // A window at every pixel is more additions than the rows need, but they go in vectors.
  std::fill_n(sums, windows, 0);
  for (const int64_t tap : taps) {
    for (int64_t i = 0; i < windows; ++i) sums[i] += from[i + tap];
  }
  for (int64_t r = 0; r < rows; ++r) to[r] += factor * sums[origin(r)];
}

}  // namespace bnnjax
