#include "scales.h"

namespace bnnjax {

Scales::Scales(const Plan& plan, Scratch& scratch)
    : plan_(plan),
      blocks_(plan.product.blocks),
      slots_((plan.method.stream ? 1 : plan.product.taps()) * plan.tap_runs),
      stride_(round_up(plan.strip, kStripColumns)),
      needs_code_sums_(
          plan.product.storage != Storage::kFloats &&
          (plan.formula.shift || plan.product.blocks.lhs_zero_point || plan.scales_padding())),
      runs_(scratch.take<Run>(slots_)),
      code_sums_(scratch.take<float>(needs_code_sums_ * slots_ * stride_)),
      copies_(
          scratch.take<std::byte>(slots_ * stride_ * (blocks_.scale.bytes + blocks_.offset.bytes))),
      lowest_(scratch.take<float>(blocks_.zero_point.data ? slots_ * stride_ : 0)) {
  const Product& p = plan.product;
  const bool is_float = p.storage == Storage::kFloats;
  per_weight_ = is_float ? 1 : 1.0f / p.rhs.step();  // the multiplier holds the step
  shared_ = {runs_,
             0,
             blocks_.size,
             blocks_.scale.bytes,
             blocks_.offset.bytes,
             !is_float && (blocks_.lhs_scale || plan.scales_padding()),
             per_weight_ * p.rhs.lowest()};
}

Runs Scales::select(int64_t tap, int64_t depth_block, int64_t first, int64_t count) {
  const Product& p = plan_.product;
  const Blocks& b = blocks_;
  const int64_t elements = plan_.elements(depth_block), run_steps = plan_.steps(b.size);
  const int64_t steps = plan_.steps(elements), columns = round_up(count, plan_.method.tile_columns);
  const int64_t skipped = depth_block * plan_.words * kWordBits;
  const int64_t terms = plan_.image.tap_offsets()[tap] * plan_.pixel_bytes * !plan_.method.stream +
                        plan_.tap_steps * plan_.method.step_bytes;
  // Many tiles read a panel's scales, and rows that lie far apart would evict each other from the
  // L1 cache. Kernels also read whole tiles, which may end past the operand.
  const bool copies = !plan_.method.stream || columns > count;
  int64_t block = tap * ceil_div(p.depth, b.rhs_size) + skipped / b.rhs_size;
  int64_t in_block = skipped % b.rhs_size;
  count_ = ceil_div(elements, b.size);
  for (int64_t i = 0; i < count_; ++i) {
    std::byte* copy = copies_ + slot(tap, i) * stride_ * (b.scale.bytes + b.offset.bytes);
    const int64_t start = block * p.channels_out() + first;
    const auto of_strip = [&](Array part) -> const std::byte* {
      if (!part.data) return nullptr;
      const std::byte* const from = part.data + start * part.bytes;
      if (!copies) return from;
      const int64_t bytes = count * part.bytes;
      std::fill(std::copy_n(from, bytes, copy), copy + columns * part.bytes, std::byte{0});
      for (int64_t next = 0; !plan_.method.stream && next < bytes; next += kLineBytes) {
        __builtin_prefetch(from + bytes + next);  // for the next strip
      }
      return std::exchange(copy, copy + stride_ * part.bytes);
    };
    float* const lowest = b.zero_point.data ? lowest_ + slot(tap, i) * stride_ : nullptr;
    if (lowest) {
      plan_.kernels.find_lowest(b.zero_point.data + start * b.zero_point.bytes, b.zero_point.bytes,
                                count, shared_.lowest, -per_weight_, lowest);
      std::fill(lowest + count, lowest + columns, 0);
    }
    runs_[slot(tap, i)] = {std::min(run_steps, steps - i * run_steps),
                           terms + i * int64_t(sizeof(RowTerms)),
                           of_strip(b.scale),
                           of_strip(b.offset),
                           lowest,
                           needs_code_sums_ ? code_sums(tap, i) : nullptr};
    if ((in_block += b.size) == b.rhs_size) ++block, in_block = 0;
  }
  return runs(slot(tap, 0), count_);
}

Runs Scales::runs(int64_t first, int64_t count) const {
  Runs runs = shared_;
  runs.first += first, runs.count = count;
  return runs;
}

}  // namespace bnnjax
