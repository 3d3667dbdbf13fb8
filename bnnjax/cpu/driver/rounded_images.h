// The input of a product with prepared weights as bytes, from which each row gathers its window.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "scratch.h"
#include "serving.h"

namespace bnnjax {

class RoundedImages {
 public:
  RoundedImages(const Dense& p, const ServingKernels& kernels, const Threads& threads,
                Scratch& scratch)
      : p_(p), size_(p.pixels() * p.channels), bytes_(scratch.take<int8_t>(p.batch * size_)) {
    // Under a fixed range, all images are rounded as one.
    const int64_t images = p.grid ? 1 : p.batch, size = p.batch * size_ / images;
    const int64_t pieces = ceil_div(size, kPiece);
    const auto for_pieces = [&](auto visit) {
      const int workers = threads.worth_using(images * size / 2);
      share(threads, workers, images * pieces, [&](const NextTask& next) {
        for (int64_t task; (task = next()) >= 0;) {
          const int64_t first = task % pieces * kPiece;
          visit(task, task / pieces * size + first, std::min(kPiece, size - first));
        }
      });
    };
    grids_.assign(images, p.grid ? *p.grid : Grid{});
    if (!p.grid) {
      std::vector<float> peaks(images * pieces);
      for_pieces([&](int64_t task, int64_t first, int64_t count) {
        peaks[task] = kernels.largest_magnitude(p.x + first, count);
      });
      const float highest = (1 << (p.input_bits - 1)) - 1;
      for (int64_t i = 0; i < images; ++i) {
        const float scale = kernels.largest_magnitude(&peaks[i * pieces], pieces) / highest;
        grids_[i] = {scale < 0x1p-126f ? 1 : scale, -highest, highest, 0};
      }
    }
    for_pieces([&](int64_t task, int64_t first, int64_t count) {
      if (kernels.round_to_grid(p.x + first, count, grids_[task / pieces], bytes_ + first)) {
        has_nan_ = true;
      }
    });
  }

  // Writes the bytes under a row's window, and returns their scale: NaN if they stand for one.
  float gather(int64_t row, int8_t* to) const {
    const auto& [z, y, x] = p_.axes;
    const int64_t line = row / x.output, plane = line / y.output, item = plane / z.output;
    const Grid& grid = grids_[p_.grid ? 0 : item];
    const int64_t left = row % x.output * x.stride - x.before;
    const bool is_one_piece = x.dilation == 1 && left >= 0 && left + x.window <= x.input;
    const int64_t taps = is_one_piece ? x.window : 1, count = taps * p_.channels;
    const bool may_have_nan = has_nan_;
    bool has_nan = false;
    for (int64_t c = 0, k = plane % z.output * z.stride - z.before; c < z.window;
         ++c, k += z.dilation) {
      for (int64_t b = 0, j = line % y.output * y.stride - y.before; b < y.window;
           ++b, j += y.dilation) {
        for (int64_t a = 0, i = left; a < x.window; a += taps, i += x.dilation, to += count) {
          if (std::min({i, j, k}) < 0 || i >= x.input || j >= y.input || k >= z.input) {
            std::memset(to, -int(grid.shift), count);
            continue;
          }
          const int64_t first = item * size_ + ((k * y.input + j) * x.input + i) * p_.channels;
          std::memcpy(to, bytes_ + first, count);
          if (may_have_nan) {
            has_nan |=
                std::any_of(p_.x + first, p_.x + first + count, [](float v) { return v != v; });
          }
        }
      }
    }
    return has_nan ? NAN : grid.scale;
  }

 private:
  static constexpr int64_t kPiece = 8192;  // elements in a task

  const Dense& p_;
  const int64_t size_;  // of an image
  int8_t* const bytes_;
  std::vector<Grid> grids_;
  std::atomic<bool> has_nan_{false};
};

}  // namespace bnnjax
