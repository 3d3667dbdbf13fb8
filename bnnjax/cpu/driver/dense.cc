// Products of floats with prepared weights: quantize some rows, then multiply them by every tile.
#include <algorithm>
#include <numeric>
#include <optional>

#include "rounded_images.h"
#include "scratch.h"
#include "serving.h"

namespace bnnjax {
namespace {

constexpr int64_t kMostRows = 256;  // their bytes and their sums stay in the L2 cache
// With many rows and weights that stay in the cache, each worker takes rows of its own, and never
// waits for another.
constexpr int64_t kOwnRows = 96, kCachedBytes = 3 << 20;
constexpr int64_t kFewestRowsApart = 6;
constexpr double kMostOutliers = 0.16;  // of the steps; with more, widening all is faster
constexpr int64_t kMostSums = 32 * kMostTiles * kTileColumns;  // that a task makes
// Three bytes hold a float to within 2^-24 of the largest in its block.
constexpr int kFloatParts = 3, kFloatBlock = 32;

// Some rows, in one form for each kind of matrix.
struct RowGroup {
  int64_t first, rows;
  std::vector<QuantizedRows> forms;
};

class DenseRun {
 public:
  DenseRun(const Dense& p, const Kernels& kernels, const Threads& threads)
      : p_(p),
        kernels_(kernels.serving),
        threads_(threads),
        depth_(p.depth()),
        parts_(p.input_bits ? 1 : kFloatParts),
        shift_(p.grid ? int(p.grid->shift) : 0) {
    const int64_t block = p.input_bits ? p.input_block : kFloatBlock;
    for (const PreparedMatrix& matrix : p.matrices) {
      const TileFormat& format = matrix.format;
      QuantizedRows x = {};
      x.chunk = format.chunk, x.chunks = ceil_div(depth_, x.chunk);
      x.code_bits = format.has_codebook ? 8 : format.bits;
      kernels_.plan_rows(x, p.grid && p.input_bits == 8 ? 128 : 127);
      // A chunk that has one scale may be one run, though its length is no power of two.
      x.run = int(
          std::gcd(format.block <= x.run ? format.block : std::gcd(format.block, x.run), block));
      x.may_set_apart &= !format.has_codebook && x.run >= kWordBits;
      const auto is_alike = [&](const QuantizedRows& other) {
        return other.chunk == x.chunk && other.run == x.run && other.code_bits == x.code_bits &&
               other.may_set_apart == x.may_set_apart;
      };
      const auto found = std::find_if(forms_.begin(), forms_.end(), is_alike);
      form_of_.push_back(found - forms_.begin());
      if (found == forms_.end()) forms_.push_back(x);
      biases_.push_back(shift_ && !x.is_wide ? shifted_bias(matrix) : matrix.bias);
      columns_ += matrix.columns;
      weight_bytes_ += ceil_div(matrix.columns, kTileColumns) * x.chunks * format.end;
    }
    input_block_ = block ? block : depth_ + kMostChunk;
    workspace_floats_ = round_up(2 * (depth_ + kMostChunk), kLineLanes);
    workspace_ = scratch_.take<float>(std::max(threads.count, 1) * workspace_floats_);
    if (p.rounds_images()) images_.emplace(p, kernels_, threads, scratch_);
    choose_outliers();
  }

  void run() {
    const int64_t rows = p_.rows(), workers = workers_for(rows);
    if (rows * parts_ >= 2 * kOwnRows * workers && weight_bytes_ <= kCachedBytes) {
      return run_apart(rows, workers);
    }
    const int64_t most = even_piece(rows, kMostRows / parts_);
    RowGroup group = new_group(most);
    for (int64_t first = 0; first < rows; first += most) {
      select(group, first, std::min(most, rows - first));
      const int64_t tasks =
          std::min<int64_t>(group.rows, threads_.worth_using(most * parts_ * depth_));
      share(threads_, int(tasks), tasks, [&](const NextTask& next) {
        for (int64_t task; (task = next()) >= 0;) {
          quantize(group, group.rows * task / tasks, group.rows * (task + 1) / tasks, task);
        }
      });
      multiply(group, workers_for(group.rows));
    }
  }

 private:
  const float* shifted_bias(const PreparedMatrix& matrix) {
    float* const bias = scratch_.take<float>(matrix.columns);
    for (int64_t c = 0; c < matrix.columns; ++c) {
      bias[c] = (matrix.bias ? matrix.bias[c] : 0) + p_.grid->scale * shift_ * matrix.sums[c];
    }
    return bias;
  }

  // They are set apart if a few rows have few of them. The results are the same either way.
  void choose_outliers() {
    const auto may = [](const QuantizedRows& x) { return x.may_set_apart; };
    const auto found = std::find_if(forms_.begin(), forms_.end(), may);
    const int64_t rows = p_.rows(), samples = std::min<int64_t>(1 + rows / 64, 5);
    int64_t outliers = rows < kFewestRowsApart || parts_ > 1 ? samples * depth_ : 0;
    if (found != forms_.end() && !outliers) {
      RowGroup probe = new_group(1);
      for (int64_t i = 0; i < samples; ++i) {
        select(probe, rows * (2 * i + 1) / (2 * samples), 1);
        quantize(probe, 0, 1, 0);
        const QuantizedRows& x = probe.forms[found - forms_.begin()];
        for (int64_t c = 1; c <= x.chunks; ++c)
          outliers += x.terms[c * (x.chunk / x.run) - 1].end_outlier;
      }
    }
    for (QuantizedRows& x : forms_)
      x.may_set_apart &= outliers < kMostOutliers * samples * depth_ / 4;
  }

  int workers_for(int64_t rows) const {
    return threads_.worth_using(weight_bytes_ / 4 + double(columns_) * depth_ * rows * parts_ / 64);
  }

  void run_apart(int64_t rows, int64_t workers) {
    const int64_t count = round_up(ceil_div(rows * parts_, kOwnRows), workers);
    const int64_t most = round_up(ceil_div(rows, count), 12 / parts_);  // whole register tiles
    std::vector<RowGroup> groups;
    for (int64_t i = 0; i < workers; ++i) groups.push_back(new_group(most));
    std::atomic<int> joined{0};
    share(threads_, int(workers), ceil_div(rows, most), [&](const NextTask& next) {
      const int worker = joined++;
      RowGroup& group = groups[worker];
      for (int64_t task; (task = next()) >= 0;) {
        select(group, task * most, std::min(most, rows - task * most));
        quantize(group, 0, group.rows, worker);
        multiply(group, 1);
      }
    });
  }

  RowGroup new_group(int64_t rows) {
    RowGroup group = {0, 0, forms_};
    for (QuantizedRows& x : group.forms) {
      if (x.may_set_apart) {
        x.row_bytes = kMostChunk,
        x.outliers = scratch_.take<Outlier>(x.chunk / 4 * x.chunks * rows);
      }
      x.bytes = scratch_.take<int8_t>(x.chunks * rows * parts_ * x.row_bytes);
      x.terms = scratch_.take<RunTerms>(x.chunks * x.chunk / x.run * rows * parts_);
    }
    return group;
  }

  void select(RowGroup& group, int64_t first, int64_t rows) const {
    group.first = first, group.rows = rows;
    for (QuantizedRows& x : group.forms) x.rows = rows * parts_;
  }

  void quantize(const RowGroup& group, int64_t begin, int64_t end, int64_t worker) const {
    float* const workspace = workspace_ + worker * workspace_floats_;
    if (images_) {
      int8_t* const bytes = reinterpret_cast<int8_t*>(workspace);
      for (int64_t row = begin; row < end; ++row) {
        const float scale = images_->gather(group.first + row, bytes);
        for (const QuantizedRows& x : group.forms) {
          std::fill(bytes + depth_, bytes + x.chunks * x.chunk, x.is_wide ? -shift_ : 0);
          kernels_.stage_row(bytes, &scale, input_block_, shift_, row, x);
        }
      }
      return;
    }
    const float highest = p_.input_bits ? (1 << (p_.input_bits - 1)) - 1 : 127;
    for (int64_t row = begin; row < end; ++row) {
      const RowToQuantize own = {p_.x + (group.first + row) * depth_,
                                 depth_,
                                 p_.gains,
                                 p_.epsilon,
                                 input_block_,
                                 highest,
                                 parts_,
                                 row * parts_,
                                 workspace};
      for (const QuantizedRows& x : group.forms) kernels_.quantize_row(own, x);
    }
  }

  // A task takes some rows, and some tiles that are spread evenly over one matrix.
  void multiply(const RowGroup& group, int workers) const {
    const int64_t rows = group.rows;
    const bool looks_up = kernels_.looks_up(p_.matrices[0].format, group.forms[0]);
    const int64_t most_tiles = looks_up ? kMostTiles : rows * parts_ <= 2 ? 2 : 1;
    std::vector<int64_t> ends;  // of each matrix's tasks, for the first rows
    for (const PreparedMatrix& matrix : p_.matrices) {
      const int64_t own = matrix.out ? ceil_div(matrix.columns, most_tiles * kTileColumns) : 0;
      ends.push_back(ends.empty() ? own : ends.back() + own);
    }
    const int64_t across = ends.back(), most_rows = kMostSums / kTileColumns / most_tiles / parts_;
    // Few columns leave too few tasks to share, so the rows are split too.
    const int64_t shared = even_piece(rows, std::max<int64_t>(rows * across / workers / 4, 32), 8);
    const int64_t height = std::min(workers > 1 ? shared : rows, most_rows);
    share(threads_, workers, across * ceil_div(rows, height), [&](const NextTask& next) {
      for (int64_t task; (task = next()) >= 0;) {
        const int64_t row = task / across * height, own = task % across;
        const size_t index = std::upper_bound(ends.begin(), ends.end(), own) - ends.begin();
        const int64_t begin = index ? ends[index - 1] : 0;
        multiply_tiles(index, own - begin, ends[index] - begin, group, row,
                       std::min(height, rows - row));
      }
    });
  }

  // Every `step`th tile from `tile` on. `row` counts from the group's first.
  void multiply_tiles(size_t index, int64_t tile, int64_t step, const RowGroup& group, int64_t row,
                      int64_t rows) const {
    const PreparedMatrix& matrix = p_.matrices[index];
    const int count = int(ceil_div(ceil_div(matrix.columns, kTileColumns) - tile, step));
    const float* const residual = p_.epilogue.residual;
    alignas(kLineBytes) float sums[kMostSums], gate_sums[kMostSums];
    const auto product = [&](size_t i, float* out) {
      const PreparedMatrix& own = p_.matrices[i];
      const QuantizedRows& x = group.forms[form_of_[i]];
      const int64_t bytes = x.chunks * own.format.end;
      const int64_t place = (group.first + row) * matrix.columns + tile * kTileColumns;
      const Tiles tiles = {&own.format,
                           own.tiles + tile * bytes,
                           step * bytes,
                           count,
                           own.out ? own.out + place : nullptr,
                           residual ? residual + place : nullptr,
                           matrix.columns};
      kernels_.multiply_tiles(tiles, x, row * parts_, rows * parts_, out);
    };
    // Another core may hold the first results' lines, and they can come while the product runs.
    for (int64_t i = 0; i < count * kTileColumns; i += kLineLanes) {
      const int64_t column = (tile + i / kTileColumns * step) * kTileColumns + i % kTileColumns;
      const int64_t place =
          (group.first + row) * matrix.columns + std::min(column, matrix.columns - 1);
      __builtin_prefetch(matrix.out + place, 1);
      if (residual) __builtin_prefetch(residual + place);
    }
    if (p_.gate != Gate::kNone) product(0, gate_sums);
    product(index, sums);
    for (int i = 0; i < count; ++i) {
      const int64_t column = (tile + i * step) * kTileColumns,
                    own = i * rows * parts_ * kTileColumns;
      const int64_t place = (group.first + row) * matrix.columns + column;
      TileResults results = {};
      results.sums = sums + own, results.gate_sums = gate_sums + own;
      results.bias = biases_[index] ? biases_[index] + column : nullptr;
      if (p_.gate != Gate::kNone && biases_[0]) results.gate_bias = biases_[0] + column;
      results.epilogue = &p_.epilogue, results.vectors = p_.vectors ? p_.vectors + column : nullptr;
      results.residual = residual ? residual + place : nullptr;
      results.out = matrix.out + place;
      results.rows = rows, results.stride = matrix.columns;
      results.columns = std::min<int64_t>(kTileColumns, matrix.columns - column);
      results.parts = parts_, results.gate = p_.gate;
      kernels_.write_tile(results);
    }
  }

  const Dense& p_;
  const ServingKernels& kernels_;
  const Threads& threads_;
  const int64_t depth_;
  const int parts_, shift_;
  Scratch scratch_;
  std::optional<RoundedImages> images_;
  std::vector<QuantizedRows> forms_;  // of every group, but for their memory
  std::vector<int64_t> form_of_;
  std::vector<const float*> biases_;
  int64_t input_block_, columns_ = 0, weight_bytes_ = 0, workspace_floats_;
  float* workspace_;
};

}  // namespace

void place_sections(TileFormat& f) {
  f.blocks = f.chunk / f.block;
  const int reals = (f.factor_bits ? 1 : f.blocks) * kTileColumns;
  const int factors = f.blocks * f.factor_bits / 8 * kTileColumns;
  f.offsets = reals * f.scale_bytes;
  f.scale_factors = f.offsets + reals * f.offset_bytes;
  f.offset_factors = f.scale_factors + factors;
  f.codes = f.offset_factors + (f.offset_bytes ? factors : 0);
  f.end = f.codes + f.chunk * f.bits / 8 * kTileColumns;
}

void run(const Dense& p, const Kernels& kernels, const Threads& threads) {
  DenseRun(p, kernels, threads).run();
}

}  // namespace bnnjax
