#include "plan.h"

#include "carry.h"

namespace bnnjax {
namespace {

// Up to so many rows, unpacking to a panel costs more than it saves. The second is for the methods
// whose streams have the tallest tiles, or next to nothing to unpack.
constexpr int64_t kFewRows = 6, kFewRowsOfNarrowCodes = 8;
constexpr int64_t kStreamedWords = 8;  // as many rows of words as the L1 cache has ways
constexpr int64_t kStreamedColumns = 2048, kStreamedStagedBytes = 16 << 10;
constexpr int64_t kHalvedWords = 64, kHalvedSums = 8192;  // the least, and the most in a task
constexpr int64_t kFewestTableColumns = 256, kLeastTableDepth = 128;  // to pay for row tables
constexpr int64_t kTableColumns = 1024;    // their sums stay within an L2 cache
constexpr int64_t kPanelBytes = 40 << 10;  // about an L1 cache
constexpr int64_t kDeepPanelBytes = 96 << 10;
constexpr int64_t kStagedBytes = 240 << 10;  // with the sums, within an L2 cache
constexpr int64_t kBlockRows = 256, kBlockColumns = 256;
constexpr int64_t kTasksPerWorker = 4;
constexpr double kBytesPerStep = 16;  // that a core reads from memory in the time of a step

}  // namespace

Plan::Plan(const Product& p, const Kernels& kernels, const Threads& threads)
    : product(p), kernels(kernels), formula(p, kernels), image(p, formula.padding_error != 0) {
  form = choose_form();
  method = kernels.method({formula.arithmetic, formula.rhs.front().planes, form, p.blocks.size > 0,
                           p.words() % 2 == 0, p.taps(), formula.largest_byte});
  strip = form == Form::kNarrowPanel ? kStripColumns / 2 : kStripColumns;

  const double lanes = p.groups * round_up(p.columns, method.tile_columns);
  const double passes = formula.lhs.size() * formula.rhs.size() *
                        (formula.arithmetic == Arithmetic::kSmallBytes ? 2 : 1);
  work = p.rows() * lanes / kernels.lanes * (passes * p.taps() * steps(p.depth) + 2);
  if (!formula.counts_bits()) work += lanes * p.taps() * p.words() * p.rhs.bits * 4 / kBytesPerStep;
  workers = threads.worth_using(work);
  cut_depth();
  method.stream ? cut_into_wide_strips() : cut_into_panels();
  row_blocks = ceil_div(p.rows(), rows);
  column_blocks = ceil_div(p.columns, columns);
  pixels = image.most_pixels(rows);
}

Form Plan::choose_form() const {
  const Product& p = product;
  const bool is_float = p.storage == Storage::kFloats;
  if (!p.has_float_weights && p.blocks.size != kWordBits / 2) {  // only panels split a word
    const bool is_narrow = !formula.counts_bits() && p.rhs.bits <= (is_float ? 2 : 4);
    if (p.rows() <= (is_narrow ? kFewRowsOfNarrowCodes : kFewRows)) return Form::kStream;
    const int64_t table_rows = round_up(p.rows(), kLineBytes / (is_float ? 4 : 2));
    const bool has_tables =
        formula.arithmetic == Arithmetic::kBytes || formula.arithmetic == Arithmetic::kFloats;
    if (p.rhs.bits == 1 && has_tables && p.taps() == 1 && p.columns >= kFewestTableColumns &&
        p.depth >= kLeastTableDepth && 4 * p.rows() >= 3 * table_rows) {
      return Form::kRowTables;
    }
  }
  return p.columns <= kStripColumns / 2 && !p.blocks.size ? Form::kNarrowPanel : Form::kWidePanel;
}

int64_t Plan::steps(int64_t elements) const {
  if (method.stream) return ceil_div(elements, kWordBits) * method.steps_per_word;
  if (product.blocks.size == kWordBits / 2) {
    return ceil_div(elements, kWordBits / 2) * method.steps_per_word / 2;
  }
  return elements / kWordBits * method.steps_per_word + method.steps_for(elements % kWordBits);
}

int64_t Plan::most_words() const {
  const Product& p = product;
  if (form == Form::kRowTables) {  // whose float32 sums gain a term with each word, or each run
    const bool adds_each_word = p.storage == Storage::kFloats || p.blocks.size == kWordBits;
    return kMostFloatSteps * (adds_each_word ? 1 : 2);
  }
  if (form == Form::kStream) {  // with several rows, fewer passes over the sums matter more
    // One row of scaled byte dot products waits for memory, which serves fewer streams faster.
    const bool waits = p.blocks.size && p.storage != Storage::kFloats && kernels.dot_bits == 8;
    const int64_t streams = p.rows() > 1 ? 2 * kStreamedWords : kStreamedWords / (waits ? 2 : 1);
    return std::min(streams / formula.rhs.front().planes,
                    kStreamedStagedBytes / (p.rows() * method.steps_per_word * method.step_bytes));
  }
  return (method.pair_rows ? kDeepPanelBytes : kPanelBytes) /
         (p.taps() * method.steps_per_word * method.panel_bytes * strip);
}

void Plan::cut_depth() {
  const Product& p = product;
  const int64_t most = std::max<int64_t>(most_words(), 1);
  const int64_t run_words = std::max(p.blocks.size / kWordBits, method.takes_pairs ? 2 : 1);
  words = even_piece(ceil_div(p.words(), run_words), most / run_words) * run_words;
  words = std::min(words, p.words());
  if (form == Form::kStream && words > most && formula.arithmetic == Arithmetic::kBytes &&
      p.rhs.bits <= kernels.dot_bits) {
    begin_run = kernels.method({Arithmetic::kBytes, p.rhs.bits, form, false}).stream;
    piece = most;
  }
  depth_blocks = ceil_div(p.words(), words);
  tap_steps = steps(elements(0));
  tap_runs = p.blocks.size ? ceil_div(elements(0), p.blocks.size) : 0;
  pixel_bytes =
      round_up(tap_steps * method.step_bytes + tap_runs * sizeof(RowTerms), method.step_bytes);
  // Row tables read many rows at once, which an odd number of lines spreads over the cache's sets.
  if (form == Form::kRowTables) pixel_bytes = (ceil_div(pixel_bytes, kLineBytes) | 1) * kLineBytes;

  const bool is_long = p.has_float_sums() && additions() * depth_blocks > kMostAdditions;
  carry_blocks = is_long ? std::max<int64_t>(kMostAdditions / additions(), 1) : 0;
}

int64_t Plan::additions() const {
  const int64_t taps = product.taps();
  if (form == Form::kRowTables) return 1;
  if (product.blocks.size) return method.stream ? taps : ceil_div(taps * tap_runs, kMostScaledRuns);
  return method.stream ? taps * ceil_div(tap_steps, kMostFloatSteps)
                       : ceil_div(taps * tap_steps, kMostFloatSteps);
}

// Long rows of words come from memory fastest, so no worker gets more strips than it must. Under
// block scales, as in a language model, the depth is halved before the columns are. The shape alone
// decides that, because it changes the order of the additions.
void Plan::cut_into_wide_strips() {
  const Product& p = product;
  const bool has_tables = form == Form::kRowTables;
  rows = chunk = has_tables ? method.tile_rows : p.rows();
  if (!has_tables && p.blocks.size && p.groups * p.taps() == 1 && depth_blocks > 1 &&
      p.words() * p.rhs.bits >= kHalvedWords) {
    depth_parts = 2;
  }
  const int64_t shares = ceil_div(workers, p.groups * ceil_div(p.rows(), rows) * depth_parts);
  const int64_t widest = std::max(kStreamedColumns, depth_parts > 1 ? kHalvedSums / rows : 0);
  const int64_t share = ceil_div(p.columns, shares);
  const int64_t most =
      has_tables ? std::clamp(share, kFewestTableColumns, kTableColumns) : std::min(share, widest);
  columns = strip = even_piece(p.columns, most, kStripColumns);
}

void Plan::cut_into_panels() {
  const Product& p = product;
  // Neighbouring blocks both stage the halo that the window adds, so it must not dominate.
  const int64_t halo = image.most_pixels(1);
  const int64_t most_pixels =
      std::max<int64_t>(kStagedBytes / pixel_bytes / formula.lhs.size(), 2 * halo);
  // Bytes take longer to stage, so they get half the rows and twice the columns.
  const int64_t usual_rows = formula.arithmetic == Arithmetic::kBytes ? kBlockRows / 2 : kBlockRows;
  int64_t most_rows = std::clamp(halo, usual_rows, 16 * kBlockRows), most_columns = kBlockColumns;
  if (method.pair_rows) {  // which is slow enough to be worth sharing among more columns
    const int64_t pairs = kStagedBytes / paired_bytes() / formula.lhs.size();
    most_rows = std::min(most_rows, std::max<int64_t>(2 * pairs, kPairedRows));
    if (depth_blocks == 1 && formula.rhs.size() == 1) most_columns = kStreamedColumns / 2;
  }
  while (most_rows > method.tile_rows &&
         image.most_pixels(std::min(most_rows, p.rows())) > most_pixels) {
    most_rows -= ceil_div(most_rows, 8);
  }
  // Few rows fit in cache, so reuse each staged block for more columns.
  if (most_rows <= kBlockRows / 2) most_columns *= 2;
  most_columns =
      std::clamp(kBlockRows * kBlockColumns / 2 / p.rows(), most_columns, kStreamedColumns);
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
  chunk = method.pair_rows
              ? kPairedRows
              : method.tile_rows * std::clamp<int64_t>(160 / (p.taps() * tap_steps), 1, 8);
}

}  // namespace bnnjax
