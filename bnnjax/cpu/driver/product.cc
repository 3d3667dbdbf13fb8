// The driver of matmul and convolution: the loops around the micro-kernels.
#include "carry.h"
#include "depth_parts.h"
#include "plan.h"
#include "rows.h"
#include "scratch.h"
#include "stack.h"
#include "strip.h"
#include "unused_bits.h"

namespace bnnjax {
namespace {

constexpr double kStepsPerItem = 300;  // to start on an item of a stack
constexpr int64_t kItemsPerWorker = 4;

class Worker {
 public:
  Worker(const Plan& plan, DepthParts& parts)
      : plan_(plan),
        parts_(parts),
        rows_(plan, scratch_),
        strip_(plan, scratch_),
        one_pass_(plan.depth_blocks == 1 && plan.formula.rhs.size() == 1),
        sums_count_(one_pass_ ? plan.chunk * plan.strip : plan.rows * plan.columns),
        sums_(scratch_.take<uint32_t>(sums_count_)),
        totals_(scratch_.take<double>(plan.carry_blocks ? sums_count_ : 0)) {
    // Both cover whole strips. Stale bits past a ragged one's end could be slow denormals.
    if (plan.carry_blocks || plan.depth_parts > 1) std::fill_n(sums_, sums_count_, 0);
    if (plan.carry_blocks) std::fill_n(totals_, sums_count_, 0);
  }

  void run(int64_t task) {
    const Product& p = plan_.product;
    part_ = task % plan_.depth_parts, task /= plan_.depth_parts;
    first_block_ = plan_.depth_blocks * part_ / plan_.depth_parts;
    end_block_ = plan_.depth_blocks * (part_ + 1) / plan_.depth_parts;
    column_block_ = task % plan_.column_blocks;
    const int64_t group = task / plan_.column_blocks / plan_.row_blocks;
    const int64_t row_block = task / plan_.column_blocks % plan_.row_blocks;
    const int64_t first = column_block_ * plan_.columns;
    const int64_t end = std::min(first + plan_.columns, p.columns);
    for (int64_t depth_block = first_block_; depth_block < end_block_; ++depth_block) {
      rows_.stage(group, row_block, depth_block);
      for (int64_t column = first; column < end; column += plan_.strip) {
        strip_.select(group * p.columns + column, std::min(plan_.strip, end - column));
        if (strip_.output().is_masked()) continue;
        uint32_t* const sums = one_pass_ ? sums_ : sums_ + (column - first) * plan_.rows;
        for (const Part& part : plan_.formula.rhs) pass(part, depth_block, sums);
      }
    }
  }

  // For when the product's operands have changed, but not its shape.
  void forget() { rows_.forget(), strip_.forget(); }

 private:
  // All rows against one part of the strip's weights. The last pass finishes them.
  void pass(const Part& rhs, int64_t depth_block, uint32_t* sums) {
    const Formula& formula = plan_.formula;
    const bool is_first = depth_block == first_block_ && &rhs == &formula.rhs.front();
    const bool is_last = depth_block == end_block_ - 1 && &rhs == &formula.rhs.back();
    const Panel panel = plan_.method.stream
                            ? Panel{}
                            : strip_.panel(rhs, depth_block, rows_.steps, rows_.step_offsets);
    const int64_t chunk = is_last || plan_.method.pair_rows ? plan_.chunk : rows_.count;
    for (int64_t row = 0; row < rows_.count; row += chunk) {
      Block block = {};
      block.rows = std::min(chunk, rows_.count - row);
      block.sums = one_pass_ ? sums : sums + row * plan_.strip;
      block.sums_stride = plan_.strip;
      block.accumulate = !is_first;
      block.workspace = strip_.workspace();
      if (is_last && !plan_.method.stream) strip_.output().prefetch(rows_.first + row, block.rows);
      for (size_t part = 0; part < formula.lhs.size(); ++part, block.accumulate = true) {
        rows_.place(block, part, row);
        block.multiplier = formula.lhs[part].multiplier * rhs.multiplier;
        plan_.method.stream ? stream(block, rhs, depth_block) : multiply(block, panel);
      }
      if (plan_.carry_blocks && is_last) {
        add_totals(block.sums, totals_of(block), block.rows * block.sums_stride);
      } else if (plan_.carry_blocks && (depth_block + 1) % plan_.carry_blocks == 0) {
        carry_sums(block);
      }
      if (!is_last) continue;
      if (plan_.depth_parts > 1 && !parts_.complete(column_block_, part_, block.sums)) continue;
      Finish finish;
      finish.sums = block.sums;
      finish.sums_stride = block.sums_stride;
      finish.rows = block.rows;
      finish.edges = rows_.edges + row;
      finish.row_terms = rows_.terms + row;
      strip_.place(finish, rows_.first + row);
      plan_.kernels.finish(finish);
    }
  }

  void stream(Block block, const Part& rhs, int64_t depth_block) {
    const std::byte* const window = block.staged;
    for (int64_t tap = 0; tap < plan_.product.taps(); ++tap, block.accumulate = true) {
      if (plan_.carry_blocks && tap > 0 && tap % (kMostAdditions / 2) == 0) carry_sums(block);
      block.staged = window + rows_.step_offsets[tap * rows_.steps];
      const Weights w = strip_.weights(tap, rhs, depth_block);
      plan_.begin_run ? stream_in_pieces(block, w) : plan_.method.stream(block, w);
    }
  }

  void stream_in_pieces(Block block, Weights w) {
    Block begun = block;
    begun.sums = reinterpret_cast<uint32_t*>(block.workspace);
    begun.multiplier = 1, begun.accumulate = false;
    Run run = *w.runs.first;
    const int64_t steps = plan_.piece * plan_.method.steps_per_word;
    const int64_t bytes = steps * plan_.method.step_bytes;
    for (; w.count > plan_.piece; w.count -= plan_.piece, begun.accumulate = true) {
      Weights piece = w;
      piece.count = plan_.piece, piece.next = plan_.piece * w.word_stride;
      plan_.begin_run(begun, piece);
      w.words += piece.next, w.next -= piece.next;
      block.staged = begun.staged += bytes, block.begun = begun.sums;
      run.steps -= steps, run.row_terms -= bytes;
    }
    w.runs.first = &run;
    plan_.method.stream(block, w);
  }

  // A large window makes a single panel too long for a float32 sum.
  void multiply(Block block, Panel panel) {
    if (panel.runs.size) return multiply_runs(block, panel);
    const int64_t most = plan_.carry_blocks ? kMostAdditions * kMostFloatSteps : panel.steps;
    for (; panel.first_step < panel.steps; panel.first_step += most, block.accumulate = true) {
      if (panel.first_step > 0) carry_sums(block);
      panel.end_step = std::min(panel.first_step + most, panel.steps);
      plan_.method.multiply(block, panel);
    }
  }

  void multiply_runs(Block block, Panel panel) {
    for (int64_t left = panel.runs.count, adds = 1;; ++adds, block.accumulate = true) {
      panel.runs.count = std::min(left, kMostScaledRuns);
      plan_.method.multiply(block, panel);
      if ((left -= kMostScaledRuns) <= 0) return;
      if (plan_.carry_blocks && adds % kMostAdditions == 0) carry_sums(block);
      for (int i = 0; i < kMostScaledRuns; ++i) panel.first_step += panel.runs.first++->steps;
    }
  }

  double* totals_of(const Block& block) const { return totals_ + (block.sums - sums_); }

  void carry_sums(const Block& block) {
    carry(block.sums, totals_of(block), block.rows * block.sums_stride);
  }

  const Plan& plan_;
  DepthParts& parts_;
  int64_t column_block_ = 0, part_ = 0, first_block_ = 0, end_block_ = 0;  // of the task
  Scratch scratch_;
  Rows rows_;
  Strip strip_;
  const bool one_pass_;
  const int64_t sums_count_;
  uint32_t* const sums_;  // [strip][row][column]; only one chunk's, if a single pass finishes it
  double* const totals_;  // laid out like the sums
};

}  // namespace

void run(const Product& product, const Kernels& kernels, const Threads& threads) {
  if (product.is_depthwise()) return run_depthwise(product, kernels, threads);
  if (product.stage == Stage::kTopK && !product.search.candidates) {
    return run_top_k(product, kernels, threads);
  }
  const ClearedProduct cleared(product);
  const Plan plan(cleared.product, kernels, threads);
  DepthParts parts(plan);
  share(threads, plan.workers, plan.tasks(), [&](const NextTask& next) {
    Worker worker(plan, parts);
    for (int64_t task; (task = next()) >= 0;) worker.run(task);
  });
}

// Many items are shared out whole. A few large ones are each shared out in turn.
void run(const Stack& stack, const Kernels& kernels, const Threads& threads) {
  const int64_t items = stack.items();
  if (items > 1 && !stack.first.is_depthwise() && stack.first.stage != Stage::kTopK) {
    const Plan alone(stack.first, kernels, threads);
    const int workers = threads.worth_using(items * (alone.work + kStepsPerItem));
    if (alone.workers == 1 || items % workers == 0 || items >= kItemsPerWorker * workers) {
      return share(threads, workers, items, [&](const NextTask& next) {
        Product item = stack.first;
        const Plan plan(item, kernels, Threads{1, {}});
        DepthParts parts(plan);
        Worker worker(plan, parts);
        for (int64_t index; (index = next()) >= 0; worker.forget()) {
          const ClearedProduct cleared(stack.item(index));
          item = cleared.product;
          for (int64_t task = 0; task < plan.tasks(); ++task) worker.run(task);
        }
      });
    }
  }
  for (int64_t index = 0; index < items; ++index) run(stack.item(index), kernels, threads);
}

}  // namespace bnnjax
