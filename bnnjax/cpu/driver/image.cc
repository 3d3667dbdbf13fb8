#include "image.h"

namespace bnnjax {

Image::Image(const Product& p, bool tell_edges)
    : batch_(p.batch),
      axes_(p.axes),
      depth_(axes_[0].padded()),
      height_(axes_[1].padded()),
      width_(axes_[2].padded()) {
  const auto& [z, y, x] = axes_;
  tap_offsets_.reserve(p.taps());
  for (int64_t k = 0; k < z.window; ++k) {
    for (int64_t j = 0; j < y.window; ++j) {
      for (int64_t i = 0; i < x.window; ++i) {
        tap_offsets_.push_back((k * z.dilation * height_ + j * y.dilation) * width_ +
                               i * x.dilation);
      }
    }
  }
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = axes_[a];
    const bool padded = axis.before > 0 || axis.padded() > axis.input;
    is_padded_ |= padded;
    is_whole_ &= !padded && axis.padded() == axis.input;
    if (!padded || !tell_edges) {
      inside_[a] = {{0, axis.window}};
      continue;
    }
    edge_of_[a].resize(axis.output);
    for (int64_t i = 0; i < axis.output; ++i) {
      const auto taps_before = [&](int64_t position) {
        const int64_t distance = position + axis.before - i * axis.stride;
        if (distance > (axis.window - 1) * axis.dilation) return axis.window;
        return distance <= 0 ? 0 : ceil_div(distance, axis.dilation);
      };
      const Taps taps = {taps_before(0), taps_before(axis.input)};
      if (i == 0 || taps != inside_[a].back()) inside_[a].push_back(taps);
      edge_of_[a][i] = inside_[a].size() - 1;
    }
  }
}

int64_t Image::origin(int64_t row) const {
  if (row < axes_[2].output) return row * axes_[2].stride;  // spares a matmul the divisions
  const auto& [z, y, x] = axes_;
  const int64_t line = row / x.output, plane = line / y.output, item = plane / z.output;
  const int64_t padded_plane = item * depth_ + plane % z.output * z.stride;
  return (padded_plane * height_ + line % y.output * y.stride) * width_ + row % x.output * x.stride;
}

int64_t Image::most_pixels(int64_t rows) const {
  const auto& [z, y, x] = axes_;
  // Each step to the next row moves by the stride, and by more when it starts a line, a plane or
  // an item.
  const int64_t lines = ceil_div(rows - 1, x.output), planes = ceil_div(lines, y.output);
  const int64_t line_step = y.stride * width_ - (x.output - 1) * x.stride;
  const int64_t plane_step = z.stride * height_ * width_ - origin(y.output * x.output - 1);
  const int64_t item_step = tap_offsets_.back() + 1;
  const int64_t span = (rows - 1) * x.stride + (y.output > 1) * lines * line_step +
                       (z.output > 1) * planes * plane_step +
                       (batch_ > 1) * ceil_div(planes, z.output) * item_step;
  return std::min(span + item_step, batch_ * depth_ * height_ * width_);
}

void Image::locate(int64_t first_row, int64_t rows, int64_t scale, int64_t* origins,
                   int32_t* edges) const {
  const auto& [z, y, x] = axes_;
  const auto edge_at = [&](int a, int64_t i) { return edge_of_[a].empty() ? 0 : edge_of_[a][i]; };
  const int64_t base = origin(first_row), step = x.stride * scale;
  for (int64_t done = 0; done < rows;) {
    const int64_t row = first_row + done, line = row / x.output, i = row % x.output;
    const int64_t count = std::min(rows - done, x.output - i), start = (origin(row) - base) * scale;
    const int32_t line_edge =
        (edge_at(0, line / y.output % z.output) * inside_[1].size() + edge_at(1, line % y.output)) *
        inside_[2].size();
    for (int64_t n = 0; n < count; ++n) origins[done + n] = start + n * step;
    for (int64_t n = 0; n < count; ++n) edges[done + n] = line_edge + edge_at(2, i + n);
    done += count;
  }
}

}  // namespace bnnjax
