// Products of floats with prepared weights: quantize the rows, then share out the tiles.
#include <algorithm>
#include <numeric>

#include "scratch.h"
#include "serving.h"

namespace bnnjax {
namespace {

constexpr int64_t kMostRows = 256;  // their bytes and their sums stay in the L2 cache
constexpr int64_t kMostSums = 32 * kMostTiles * kTileColumns;  // that a task makes
// Three bytes hold a float to within 2^-24 of the largest in its block.
constexpr int kFloatParts = 3, kFloatBlock = 32;

class DenseRun {
 public:
  DenseRun(const Dense& p, const Kernels& kernels, const Threads& threads)
      : p_(p),
        kernels_(kernels.serving),
        threads_(threads),
        parts_(p.input_bits ? 1 : kFloatParts) {
    const int64_t block = p.input_bits ? p.input_block : kFloatBlock;
    const int64_t rows = std::min(p.rows * parts_, kMostRows);
    for (const PreparedMatrix& matrix : p.matrices) {
      const TileFormat& format = matrix.format;
      QuantizedRows x = {};
      x.chunk = format.chunk, x.chunks = ceil_div(p.depth, x.chunk);
      x.code_bits = format.has_codebook ? 8 : format.bits;
      x.run = int(std::gcd(std::gcd(format.block, kernels_.longest_run(x.code_bits)), block));
      const auto is_alike = [&](const QuantizedRows& other) {
        return other.chunk == x.chunk && other.run == x.run && other.code_bits == x.code_bits;
      };
      const auto found = std::find_if(forms_.begin(), forms_.end(), is_alike);
      form_of_.push_back(found - forms_.begin());
      if (found == forms_.end()) {
        x.bytes = scratch_.take<int8_t>(x.chunks * rows * kMostChunk);
        x.terms = scratch_.take<RunTerms>(x.chunks * x.chunk / x.run * rows);
        forms_.push_back(x);
      }
      columns_ += matrix.columns;
      weight_bytes_ += ceil_div(matrix.columns, kTileColumns) * x.chunks * format.end;
    }
    input_block_ = block ? block : p.depth + kMostChunk;
    workspace_floats_ = round_up(2 * (p.depth + kMostChunk), kLineLanes);
    workspace_ = scratch_.take<float>(std::max(threads.count, 1) * workspace_floats_);
  }

  void run() {
    const int64_t most = even_piece(p_.rows, kMostRows / parts_);
    for (int64_t first = 0; first < p_.rows; first += most) {
      const int64_t rows = std::min(most, p_.rows - first);
      quantize(first, rows);
      multiply(first, rows);
    }
  }

 private:
  void quantize(int64_t first, int64_t rows) {
    for (QuantizedRows& x : forms_) x.rows = rows * parts_;
    const float highest = p_.input_bits ? (1 << (p_.input_bits - 1)) - 1 : 127;
    const int64_t tasks = std::min<int64_t>(rows, threads_.worth_using(rows * parts_ * p_.depth));
    share(threads_, int(tasks), tasks, [&](const NextTask& next) {
      for (int64_t task; (task = next()) >= 0;) {
        for (int64_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) {
          const RowToQuantize own = {p_.x + (first + row) * p_.depth,
                                     p_.depth,
                                     p_.gains,
                                     p_.epsilon,
                                     input_block_,
                                     highest,
                                     parts_,
                                     row * parts_,
                                     workspace_ + task * workspace_floats_};
          for (const QuantizedRows& x : forms_) kernels_.quantize_row(own, x);
        }
      }
    });
  }

  // A task takes some rows, and some tiles that are spread evenly over one matrix.
  void multiply(int64_t first, int64_t rows) {
    const double products = double(columns_) * p_.depth * rows * parts_;
    const int workers = threads_.worth_using(weight_bytes_ / 4 + products / 64);
    const bool looks_up = kernels_.looks_up(p_.matrices[0].format, forms_[0]);
    const int64_t most_tiles = looks_up ? kMostTiles : rows * parts_ <= 2 ? 2 : 1;
    std::vector<int64_t> ends;  // of each matrix's tasks, for the first rows
    for (const PreparedMatrix& matrix : p_.matrices) {
      const int64_t own = matrix.out ? ceil_div(matrix.columns, most_tiles * kTileColumns) : 0;
      ends.push_back(ends.empty() ? own : ends.back() + own);
    }
    const int64_t across = ends.back(), most_rows = kMostSums / kTileColumns / most_tiles / parts_;
    // Few columns leave too few tasks to share, so the rows are split too.
    const int64_t shared = even_piece(rows, std::max<int64_t>(rows * across / workers / 4, 32), 8);
    const int64_t height = std::min(shared, most_rows);
    share(threads_, workers, across * ceil_div(rows, height), [&](const NextTask& next) {
      for (int64_t task; (task = next()) >= 0;) {
        const int64_t row = task / across * height, own = task % across;
        const size_t index = std::upper_bound(ends.begin(), ends.end(), own) - ends.begin();
        const int64_t begin = index ? ends[index - 1] : 0;
        multiply_tiles(index, own - begin, ends[index] - begin, first, row,
                       std::min(height, rows - row));
      }
    });
  }

  // Every `step`th tile from `tile` on. `row` counts from `first`, the first that is quantized.
  void multiply_tiles(size_t index, int64_t tile, int64_t step, int64_t first, int64_t row,
                      int64_t rows) const {
    const PreparedMatrix &matrix = p_.matrices[index], &gate = p_.matrices[0];
    const int count = int(ceil_div(ceil_div(matrix.columns, kTileColumns) - tile, step));
    alignas(kLineBytes) float sums[kMostSums], gate_sums[kMostSums];
    const auto product = [&](size_t i, float* out) {
      const PreparedMatrix& own = p_.matrices[i];
      const QuantizedRows& x = forms_[form_of_[i]];
      const int64_t bytes = x.chunks * own.format.end;
      const Tiles tiles = {&own.format, own.tiles + tile * bytes, step * bytes, count};
      kernels_.multiply_tiles(tiles, x, row * parts_, rows * parts_, out);
    };
    // Another core may hold the first results' lines, and they can come while the product runs.
    for (int64_t i = 0; i < count * kTileColumns; i += kLineLanes) {
      const int64_t column = (tile + i / kTileColumns * step) * kTileColumns + i % kTileColumns;
      const int64_t place = (first + row) * matrix.columns + std::min(column, matrix.columns - 1);
      __builtin_prefetch(matrix.out + place, 1);
      if (p_.residual) __builtin_prefetch(p_.residual + place);
    }
    if (p_.gate != Gate::kNone) product(0, gate_sums);
    product(index, sums);
    for (int i = 0; i < count; ++i) {
      const int64_t column = (tile + i * step) * kTileColumns,
                    own = i * rows * parts_ * kTileColumns;
      const int64_t place = (first + row) * matrix.columns + column;
      TileResults results = {};
      results.sums = sums + own, results.gate_sums = gate_sums + own;
      results.bias = matrix.bias ? matrix.bias + column : nullptr;
      if (p_.gate != Gate::kNone && gate.bias) results.gate_bias = gate.bias + column;
      results.residual = p_.residual ? p_.residual + place : nullptr;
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
  const int parts_;
  Scratch scratch_;
  std::vector<QuantizedRows> forms_;  // one for each kind of matrix
  std::vector<int64_t> form_of_;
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
