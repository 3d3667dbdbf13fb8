// Floats by the transpose of packed weights. A task takes 32 of the results' columns, and turns the
// weights that those need into floats a few at a time, in the L1 cache.
#include <algorithm>

#include "scratch.h"
#include "serving.h"

namespace bnnjax {
namespace {

constexpr int64_t kPanelColumns = 4 * kTileColumns, kMostRows = 768;

void expand(const Transposed& p, const ServingKernels& kernels, int64_t word, int64_t first,
            int64_t count, float* panel) {
  if (p.tiles) {
    const int64_t chunks = ceil_div(p.depth, p.format.chunk), groups = p.format.chunk / kWordBits;
    for (int64_t c = 0; c < count; c += kTileColumns) {
      const int64_t chunk = (first + c) / kTileColumns * chunks + word / groups;
      kernels.expand_tile(p.format, p.tiles + chunk * p.format.end, int(word % groups),
                          panel + c * kWordBits);
    }
    return;
  }
  StoredRows rows = {};
  rows.words = p.words + word * p.columns + first, rows.columns = count;
  rows.plane_stride = ceil_div(p.depth, kWordBits) * p.columns;
  rows.bits = p.code.bits, rows.flip = p.code.is_signed() ? UINT32_MAX : 0;
  for (int half = 0; half < 2; ++half) {
    const int64_t block = std::min((2 * word + half) * kWordBits / 2, p.depth - 1) / p.block;
    rows.scale[half] = p.scale + block * p.columns + first;
    rows.offset[half] = p.offset + block * p.columns + first;
  }
  kernels.expand_stored(rows, panel);
}

}  // namespace

void run(const Transposed& p, const Kernels& kernels, const Threads& threads) {
  const int64_t words = ceil_div(p.depth, kWordBits), height = even_piece(p.rows, kMostRows, 6);
  const int workers = threads.worth_using(double(p.rows + 8) * p.depth * p.columns / 16);
  share(threads, workers, words * ceil_div(p.rows, height), [&](const NextTask& next) {
    Scratch scratch;
    float* const panel = scratch.take<float>(kPanelColumns * kWordBits);
    float* const sums = scratch.take<float>(height * kWordBits);
    const auto* const weights = reinterpret_cast<const std::byte*>(panel);
    for (int64_t task; (task = next()) >= 0;) {
      const int64_t word = task % words, row = task / words * height;
      const int64_t rows = std::min(height, p.rows - row);
      for (int64_t first = 0; first < p.columns; first += kPanelColumns) {
        const int64_t count = std::min(kPanelColumns, p.columns - first);
        expand(p, kernels.serving, word, first, count, panel);
        kernels.serving.multiply_floats({p.x + row * p.columns + first, p.columns, weights,
                                         kWordBits, count, sums, kWordBits, first > 0, weights},
                                        rows);
      }
      const int64_t count = std::min<int64_t>(kWordBits, p.depth - word * kWordBits);
      for (int64_t r = 0; r < rows; ++r) {
        std::copy_n(sums + r * kWordBits, count, p.out + (row + r) * p.depth + word * kWordBits);
      }
    }
  });
}

}  // namespace bnnjax
