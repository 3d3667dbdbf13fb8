#include "strip.h"

namespace bnnjax {
namespace {

int64_t panel_bytes(const Plan& plan) {
  if (plan.form == Form::kRowTables)
    return kLineBytes * (kTableLines + kLinesPerColumn * plan.strip);
  if (plan.form == Form::kStream) return plan.begin_run ? 4 * plan.rows * plan.strip : 0;
  const int64_t steps = plan.product.taps() * plan.tap_steps + plan.method.has_column_terms;
  return steps * plan.method.panel_bytes * plan.strip;
}

Block one_row(const uint32_t* words, uint32_t* sums) {
  static constexpr int64_t kNoOffset = 0;
  Block block = {};
  block.staged = reinterpret_cast<const std::byte*>(words);
  block.row_offsets = &kNoOffset;
  block.rows = 1;
  block.sums = sums;
  return block;
}

}  // namespace

Strip::Strip(const Plan& plan, Scratch& scratch)
    : plan_(plan),
      counts_matter_(plan.formula.per_count ||
                     (plan.formula.padding_error && plan.image.is_padded())),
      terms_stride_(round_up(plan.strip, kStripColumns)),
      panel_(scratch.take<std::byte>(panel_bytes(plan))),
      ragged_(scratch.take<uint32_t>(plan.formula.rhs.front().planes * plan.words * terms_stride_)),
      zeros_(scratch.take<uint32_t>(plan.words)),
      tap_counts_(scratch.take<uint32_t>(counts_matter_ * plan.product.taps() * terms_stride_)),
      terms_(scratch.take<uint32_t>((plan.image.edges() + 1) * terms_stride_)),
      output_(plan.product, terms_stride_, scratch),
      scales_(plan, scratch) {
  std::fill_n(zeros_, plan.words, 0);
}

void Strip::select(int64_t first, int64_t count) {
  if (first == first_) return;
  first_ = first;
  count_ = count;
  panel_part_ = nullptr;
  has_terms_ = false;
  output_.select(first, count);
}

Weights Strip::stored(int64_t tap, const Part& part, int64_t first_word, int64_t words,
                      int64_t unit) {
  const Product& p = plan_.product;
  Weights w = {};
  w.word_stride = p.channels_out();
  w.plane_stride = p.words() * w.word_stride;
  w.words = p.weights + (tap * p.rhs.bits + part.first_plane) * w.plane_stride +
            first_word * w.word_stride + first_;
  w.count = std::min(words, p.words() - first_word);
  w.columns = round_up(count_, unit);
  w.planes = part.planes;
  w.flip = p.rhs.is_signed() && part.first_plane + part.planes == p.rhs.bits ? UINT32_MAX : 0;
  w.step = p.rhs.step();
  w.runs.lowest = p.rhs.lowest();

  // Kernels read whole tiles. Surplus columns do no harm, unless they lie past the last weight.
  const int64_t end = w.words - p.weights + (w.planes - 1) * w.plane_stride +
                      (w.count - 1) * w.word_stride + w.columns;
  if (end <= p.taps() * p.rhs.bits * w.plane_stride) return w;
  uint32_t* copy = ragged_;
  for (int plane = 0; plane < w.planes; ++plane) {
    for (int64_t word = 0; word < w.count; ++word, copy += w.columns) {
      const uint32_t* from = w.words + plane * w.plane_stride + word * w.word_stride;
      std::fill(std::copy_n(from, count_, copy), copy + w.columns, 0);
    }
  }
  w.words = ragged_;
  w.word_stride = w.columns;
  w.plane_stride = w.count * w.columns;
  return w;
}

Weights Strip::weights(int64_t tap, const Part& part, int64_t depth_block) {
  const Runs runs = plan_.product.blocks.size ? runs_of(tap, depth_block) : Runs{};
  Weights w = stored(tap, part, depth_block * plan_.words, plan_.words, plan_.method.tile_columns);
  if (runs.size) w.runs = runs;
  // The next strip of the task, or after its last the first one in the next block of words.
  const int64_t in_task = first_ % plan_.product.columns % plan_.columns;
  const bool is_last = in_task + plan_.strip >= plan_.columns;
  w.next = is_last ? w.count * w.word_stride - in_task : plan_.strip;
  return w;
}

Runs Strip::runs_of(int64_t tap, int64_t depth_block) {
  const Runs runs = scales_.select(tap, depth_block, first_, count_);
  for (int64_t i = 0; runs.first->code_sums && i < runs.count; ++i) {
    const int64_t first = depth_block * plan_.words * kWordBits + i * runs.size;
    sum_codes(tap, first, std::min(first + runs.size, plan_.product.depth),
              scales_.code_sums(tap, i));
  }
  return runs;
}

// The sums of the unsigned codes of the elements [first, end), from the planes' and-popcount
// products with a mask.
void Strip::sum_codes(int64_t tap, int64_t first, int64_t end, float* sums) {
  const Product& p = plan_.product;
  const int64_t first_word = first / kWordBits, words = ceil_div(end, kWordBits) - first_word;
  uint32_t mask[kMostRunWords];
  std::fill_n(mask, words, UINT32_MAX);
  mask[0] <<= first % kWordBits;
  mask[words - 1] &= UINT32_MAX >> (round_up(end, kWordBits) - end);
  const auto stream = plan_.kernels.method({Arithmetic::kAnd, 1, Form::kStream, false}).stream;
  Block block = one_row(mask, terms_);
  for (int plane = 0; plane < p.rhs.bits; ++plane, block.accumulate = true) {
    block.multiplier = p.rhs.plane_weight(plane) / p.rhs.step();
    stream(block, stored(tap, {plane, 1, 0}, first_word, words, kStripColumns));
  }
  const int32_t flipped = (p.rhs.offset() - p.rhs.lowest()) * (end - first);
  for (int64_t c = 0; c < round_up(count_, kStripColumns); ++c)
    sums[c] = int32_t(terms_[c]) + flipped;
}

Panel Strip::panel(const Part& part, int64_t depth_block, int64_t steps_per_tap,
                   const int64_t* step_offsets) {
  const int64_t taps = plan_.product.taps();
  const int64_t steps = taps * steps_per_tap, columns = round_up(count_, plan_.method.tile_columns);
  Panel panel = {panel_, step_offsets, steps, columns, 0, steps, {}, plan_.method.most_steps};
  if (panel_part_ != &part || panel_depth_block_ != depth_block) {
    panel_part_ = &part;
    panel_depth_block_ = depth_block;
    if (plan_.product.has_float_weights) return copy_floats(panel, depth_block), panel;
    for (int64_t tap = 0; tap < taps; ++tap) {
      plan_.method.unpack(weights(tap, part, depth_block), panel, tap * steps_per_tap,
                          steps_per_tap);
    }
  }
  if (plan_.product.blocks.size) panel.runs = scales_.of_all_taps();
  return panel;
}

// Float weights need no unpacking: each element is a step.
void Strip::copy_floats(const Panel& panel, int64_t depth_block) {
  const Product& p = plan_.product;
  const int64_t width = plan_.method.tile_columns, elements = panel.steps / p.taps();
  uint32_t* to = reinterpret_cast<uint32_t*>(panel.data);
  for (int64_t column = 0; column < count_; column += width) {
    for (int64_t tap = 0; tap < p.taps(); ++tap) {
      const int64_t row = tap * p.depth + depth_block * plan_.words * kWordBits;
      const uint32_t* from = p.weights + row * p.channels_out() + first_ + column;
      for (int64_t k = 0; k < elements; ++k, from += p.channels_out(), to += width) {
        std::fill(std::copy_n(from, std::min(width, count_ - column), to), to + width, 0);
      }
    }
  }
}

// The popcounts of the weights are their xor-popcount product with a row of zeros.
void Strip::count_taps() {
  const Product& p = plan_.product;
  const auto stream = plan_.kernels.method({Arithmetic::kXor, 1, Form::kStream, false}).stream;
  Block block = one_row(zeros_, tap_counts_);
  for (int64_t tap = 0; tap < p.taps(); ++tap, block.sums += terms_stride_) {
    for (int plane = 0; plane < p.rhs.bits; ++plane) {
      block.multiplier = p.rhs.plane_weight(plane) / p.rhs.step();
      for (int64_t word = 0; word < p.words(); word += plan_.words) {
        block.accumulate = plane > 0 || word > 0;
        stream(block, stored(tap, {plane, 1, 0}, word, plan_.words, kStripColumns));
      }
    }
  }
}

// The formula's terms for each column: one row for each way in which a window can overhang.
void Strip::make_terms() {
  const Product& p = plan_.product;
  const Formula& formula = plan_.formula;
  const int64_t width = round_up(count_, kWordBits);
  if (!counts_matter_) return void(std::fill_n(terms_, width, formula.constant));
  count_taps();
  const auto add_counts = [&](uint32_t* __restrict sums, int64_t tap) {
    const uint32_t* __restrict counts = tap_counts_ + tap * terms_stride_;
    for (int64_t c = 0; c < width; ++c) sums[c] += counts[c];
  };
  uint32_t* const inside = terms_ + plan_.image.edges() * terms_stride_;
  std::fill_n(inside, width, 0);
  if (formula.per_count) {
    for (int64_t tap = 0; tap < p.taps(); ++tap) add_counts(inside, tap);
    for (int64_t c = 0; c < width; ++c) inside[c] *= formula.per_count;
  }
  const uint32_t per_count = formula.padding_error * p.rhs.step();
  const uint32_t per_tap = formula.padding_error * p.rhs.offset() * uint32_t(p.depth);
  for (int64_t edge = 0; edge < plan_.image.edges(); ++edge) {
    uint32_t* const terms = terms_ + edge * terms_stride_;
    uint32_t constant = formula.constant;
    std::fill_n(terms, width, 0);
    plan_.image.for_taps_outside(edge, [&](int64_t tap) {
      add_counts(terms, tap);
      constant += per_tap;
    });
    for (int64_t c = 0; c < width; ++c) terms[c] = terms[c] * per_count + inside[c] + constant;
  }
}

void Strip::place(Finish& finish, int64_t row) {
  finish.terms = plan_.product.has_float_sums() ? nullptr : terms_;
  finish.terms_stride = terms_stride_;
  if (finish.terms && !std::exchange(has_terms_, true)) make_terms();
  output_.place(finish, row);
}

}  // namespace bnnjax
