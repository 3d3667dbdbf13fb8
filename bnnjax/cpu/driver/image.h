// The padded image, as one line of pixels. A row of the product is an output position; its window
// starts at some pixel, and each tap lies a fixed number of pixels further on.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "problem.h"

namespace bnnjax {

class Image {
 public:
  // An edge is a set of taps that fall outside the image. Unless `tell_edges`, there is just one.
  Image(const Product&, bool tell_edges);

  const std::vector<int64_t>& tap_offsets() const { return tap_offsets_; }
  bool is_padded() const { return is_padded_; }
  int64_t edges() const { return inside_[0].size() * inside_[1].size() * inside_[2].size(); }

  // The most pixels that `rows` consecutive rows can touch.
  int64_t most_pixels(int64_t rows) const;
  // For each row: its origin, counted from the first row's and times `scale`, and its edge.
  void locate(int64_t first_row, int64_t rows, int64_t scale, int64_t* origins,
              int32_t* edges) const;

  template <class Visit>
  void for_taps_outside(int64_t edge, Visit visit) const {
    const int64_t across = inside_[2].size(), down = inside_[1].size();
    const Taps z = inside_[0][edge / across / down], y = inside_[1][edge / across % down],
               x = inside_[2][edge % across];
    int64_t tap = 0;
    for (int64_t k = 0; k < axes_[0].window; ++k) {
      for (int64_t j = 0; j < axes_[1].window; ++j) {
        for (int64_t i = 0; i < axes_[2].window; ++i, ++tap) {
          if (!(holds(z, k) && holds(y, j) && holds(x, i))) visit(tap);
        }
      }
    }
  }

  // Splits the pixels that these rows touch into spans, and returns how many there are in all.
  // Calls visit(pixel, counted from the first row's origin; count; source pixel, or -1 for
  // padding).
  template <class Visit>
  int64_t for_spans(int64_t first_row, int64_t rows, Visit visit) const {
    const int64_t first = origin(first_row);
    const int64_t end = origin(first_row + rows - 1) + tap_offsets_.back() + 1;
    if (is_whole_) return visit(0, end - first, first), end - first;
    const auto& [z, y, x] = axes_;
    int64_t padding_from = first;
    for (int64_t line = first / width_; line * width_ < end; ++line) {
      const int64_t j = line % height_ - y.before, k = line / height_ % depth_ - z.before;
      const int64_t start = line * width_ + x.before;
      const int64_t from = std::max(start, first);
      const int64_t to = std::min({start + x.input, (line + 1) * width_, end});
      if (j < 0 || j >= y.input || k < 0 || k >= z.input || from >= to) continue;
      if (padding_from < from) visit(padding_from - first, from - padding_from, -1);
      const int64_t item = line / height_ / depth_;
      visit(from - first, to - from, ((item * z.input + k) * y.input + j) * x.input + from - start);
      padding_from = to;
    }
    if (padding_from < end) visit(padding_from - first, end - padding_from, -1);
    return end - first;
  }

 private:
  using Taps = std::pair<int64_t, int64_t>;  // [first, end) along one axis
  static bool holds(Taps taps, int64_t i) { return taps.first <= i && i < taps.second; }

  // The pixel where a row's window starts.
  int64_t origin(int64_t row) const;

  int64_t batch_;
  std::array<Axis, 3> axes_;
  int64_t depth_, height_, width_;  // padded
  bool is_padded_ = false, is_whole_ = true;
  std::vector<int64_t> tap_offsets_;
  std::array<std::vector<Taps>, 3> inside_;      // the distinct ranges of taps inside the image
  std::array<std::vector<int32_t>, 3> edge_of_;  // by output position; empty if there is one edge
};

}  // namespace bnnjax
