#include "plan.h"

#include "carry.h"

namespace bnnjax {
namespace {

constexpr int64_t kFewRows = 6;        // up to here, unpacking to a panel costs more than it saves
constexpr int64_t kStreamedWords = 8;  // as many rows of weights as a prefetcher can follow
constexpr int64_t kStreamedColumns = 2048;
constexpr int64_t kPanelBytes = 40 << 10;    // about an L1 cache
constexpr int64_t kStagedBytes = 192 << 10;  // with the sums, within an L2 cache
constexpr int64_t kBlockRows = 256, kBlockColumns = 256;
constexpr int64_t kTasksPerWorker = 4;

// The length of each of the fewest equal pieces that are about `most` long, in whole `unit`s.
int64_t even_piece(int64_t total, int64_t most, int64_t unit = 1) {
  return round_up(ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1))), unit);
}

}  // namespace

Plan::Plan(const Product& p, const Kernels& kernels, const Threads& threads)
    : product(p), kernels(kernels), formula(p, kernels), image(p, formula.padding_error != 0) {
  const bool streams = p.rows() <= kFewRows && !p.has_float_weights;
  const Form form = streams                          ? Form::kStream
                    : p.columns <= kStripColumns / 2 ? Form::kNarrowPanel
                                                     : Form::kWidePanel;
  method = kernels.method(formula.arithmetic, formula.rhs.front().planes, form);
  strip = form == Form::kNarrowPanel ? kStripColumns / 2 : kStripColumns;

  const double vectors =
      double(p.rows()) * p.groups * round_up(p.columns, method.tile_columns) / kernels.lanes;
  const double passes = formula.lhs.size() * formula.rhs.size();
  workers = threads.worth_using(vectors * (passes * p.taps() * steps(p.depth) + 2));
  cut_depth();
  cut_rows_and_columns();
}

int64_t Plan::steps(int64_t elements) const {
  if (method.stream) return ceil_div(elements, kWordBits) * method.steps_per_word;
  return elements / kWordBits * method.steps_per_word + method.steps_for(elements % kWordBits);
}

void Plan::cut_depth() {
  const Product& p = product;
  const int64_t panel_bytes_per_word =
      p.taps() * method.steps_per_word * method.panel_bytes * strip;
  words = even_piece(p.words(), method.stream ? kStreamedWords / formula.rhs.front().planes
                                              : kPanelBytes / panel_bytes_per_word);
  depth_blocks = ceil_div(p.words(), words);
  const int64_t tap_steps = steps(std::min(p.depth, words * kWordBits));
  pixel_bytes = tap_steps * method.step_bytes;
  const int64_t runs = method.stream ? p.taps() * ceil_div(tap_steps, kFloatRunSteps)
                                     : ceil_div(p.taps() * tap_steps, kFloatRunSteps);
  const bool is_long = p.storage == Storage::kFloats && runs * depth_blocks > kMostFloatRuns;
  carry_blocks = is_long ? std::max<int64_t>(kMostFloatRuns / runs, 1) : 0;
}

void Plan::cut_rows_and_columns() {
  const Product& p = product;
  if (method.stream) {
    rows = chunk = p.rows();
    const int64_t share = ceil_div(p.columns * p.groups, workers > 1 ? 2 * workers : 1);
    columns = strip = even_piece(p.columns, std::min(share, kStreamedColumns), kStripColumns);
  } else {
    // Neighbouring blocks both stage the halo that the window adds, so it must not dominate.
    const int64_t halo = image.most_pixels(1);
    const int64_t most_pixels =
        std::max<int64_t>(kStagedBytes / pixel_bytes / formula.lhs.size(), 2 * halo);
    int64_t most_rows = std::clamp(halo, kBlockRows, 16 * kBlockRows), most_columns = kBlockColumns;
    while (most_rows > method.tile_rows && image.most_pixels(most_rows) > most_pixels) {
      most_rows -= ceil_div(most_rows, 8);
    }
    // Few rows fit in cache, so reuse each staged block for more columns.
    if (most_rows < kBlockRows / 2) most_columns *= 2;
    for (;;) {
      rows = even_piece(p.rows(), most_rows, method.tile_rows);
      columns = even_piece(p.columns, most_columns, strip);
      const int64_t tasks = p.groups * ceil_div(p.rows(), rows) * ceil_div(p.columns, columns);
      if (workers == 1 || tasks >= kTasksPerWorker * workers) break;
      if (columns > strip) {
        most_columns = std::min(most_columns, columns) / 2;
      } else if (rows > 8 * method.tile_rows) {
        most_rows = std::min(most_rows, rows) / 2;
      } else {
        break;
      }
    }
    // A chunk is short, so that its results are stored while the next one is computed, but long
    // enough to outweigh the cost of the calls.
    const int64_t panel_steps = p.taps() * pixel_bytes / method.step_bytes;
    chunk = method.tile_rows * std::clamp<int64_t>(160 / panel_steps, 1, 8);
  }
  row_blocks = ceil_div(p.rows(), rows);
  column_blocks = ceil_div(p.columns, columns);
  pixels = image.most_pixels(rows);
}

}  // namespace bnnjax
