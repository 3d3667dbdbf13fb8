// The two products of a backward pass. With g for the gradient of the result,
//
//   kernel[tap, k, n]               = the sum over rows of x[pixel under the tap, k] * g[row, n]
//   input[pixel under the tap, k]  += the sum over n of w[tap, k, n] * g[row, n]
//
// In both, the bits stand for x or w, and every (tap, k) meets the same floats of g. So those are
// the columns that share tables of sums of g. The lanes of a table are n in the first product and
// rows in the second. A word must run along the sum, which is not how either operand is packed. So
// the bits are transposed first, in squares of 32, to [word of the sum][word of k][tap][32 k].
#include <algorithm>
#include <cstring>
#include <memory>

#include "problem.h"
#include "scratch.h"

namespace bnnjax {
namespace {

constexpr int64_t kMostColumns = 1280, kFewestColumns = 256;  // of a task; more pay for the tables
constexpr int64_t kStepsPerLookUp = 3;                        // for a vector of a column's word
constexpr int64_t kTaskRows = 128;
constexpr int64_t kShortSumWords = 64, kLinesOfShortSums = 4;
constexpr int64_t kMostSummedWords = 256;  // in one float32 sum
constexpr int64_t kFewestTasks = 16;       // fewer than these split their sums

// Goes through the rows, and finds the pixels under their windows.
class Windows {
 public:
  Windows(const Gradient& p, int64_t row) : p_(p) {
    for (int i = 2; i >= 0; --i) at_[i] = row % p.axes[i].output, row /= p.axes[i].output;
    image_ = row;
  }

  // Calls visit(tap, pixel) for the taps of one row that lie inside the image, and moves on.
  template <class Visit>
  void next(Visit visit) {
    const auto& [z, y, x] = p_.axes;
    const auto along = [&](int i, auto inner) {
      const Axis& axis = p_.axes[i];
      int64_t at = at_[i] * axis.stride - axis.before;
      for (int64_t tap = 0; tap < axis.window; ++tap, at += axis.dilation) {
        if (0 <= at && at < axis.input) inner(tap, at);
      }
    };
    const int64_t height = y.input, width = x.input, down = y.window, across = x.window;
    const int64_t first_plane = image_ * z.input;
    along(0, [&](int64_t k, int64_t plane) {
      along(1, [&](int64_t j, int64_t line) {
        const int64_t tap = (k * down + j) * across;
        const int64_t pixel = ((first_plane + plane) * height + line) * width;
        along(2, [&](int64_t i, int64_t column) { visit(tap + i, pixel + column); });
      });
    });
    int i = 2;
    for (; i >= 0 && ++at_[i] == p_.axes[i].output; --i) at_[i] = 0;
    image_ += i < 0;
  }

 private:
  const Gradient& p_;
  int64_t image_, at_[3];
};

class Backward {
 public:
  Backward(const Gradient& p, const Kernels& kernels, const Threads& threads)
      : p_(p),
        kernels_(kernels),
        threads_(threads),
        rows_(p.batch * p.outputs()),
        summed_(p.of_kernel ? rows_ : p.columns),
        words_(ceil_div(summed_, kWordBits)),
        word_columns_(p.taps() * kWordBits),
        all_columns_(p.depth_words() * word_columns_),
        lines_(ceil_div(p.of_kernel ? p.columns : rows_, kLineLanes)),
        workers_(threads.worth_using(double(words_) * all_columns_ * lines_ * kStepsPerLookUp)),
        bits_(new uint32_t[words_ * all_columns_]) {}

  void run() {
    share(threads_, workers_, words_, [&](const NextTask& next) {
      for (int64_t word; (word = next()) >= 0;) transpose(word);
    });
    p_.of_kernel ? find_kernel_gradient() : find_input_gradient();
  }

 private:
  void transpose(int64_t word) {
    uint32_t* const squares = &bits_[word * all_columns_];
    const int64_t first = word * kWordBits, count = elements(word), depth_words = p_.depth_words();
    std::fill_n(squares, all_columns_, 0);
    if (p_.of_kernel) {
      Windows windows(p_, first);
      for (int64_t r = 0; r < count; ++r) {
        windows.next([&](int64_t tap, int64_t pixel) {
          const uint32_t* const from = p_.words + pixel * depth_words;
          uint32_t* to = squares + tap * kWordBits + r;
          for (int64_t k = 0; k < depth_words; ++k, to += word_columns_) *to = from[k];
        });
      }
    } else {
      for (int64_t tap = 0; tap < p_.taps(); ++tap) {
        for (int64_t k = 0; k < depth_words; ++k) {
          std::copy_n(p_.words + (tap * depth_words + k) * p_.columns + first, count,
                      squares + k * word_columns_ + tap * kWordBits);
        }
      }
    }
    kernels_.transpose_bits(squares, all_columns_ / kWordBits);
  }

  // A task is some columns by some lines, over one part of the sum. The shape alone decides the
  // parts, because they change the order of the additions.
  void find_kernel_gradient() {
    const int64_t block = even_piece(p_.depth_words(), kMostColumns / word_columns_);
    // After a short sum, writing the results weighs more, and longer spans write faster.
    const int64_t lines = words_ <= kShortSumWords ? kLinesOfShortSums : 1;
    const int64_t across = ceil_div(lines_, lines), down = ceil_div(p_.depth_words(), block);
    const int64_t parts =
        std::max<int64_t>(std::min(kFewestTasks / (across * down), words_ / kShortSumWords), 1);
    const int64_t size = p_.taps() * p_.depth * p_.columns;
    const std::unique_ptr<float[]> others(new float[(parts - 1) * size]);

    share(threads_, workers_, parts * down * across, [&](const NextTask& next) {
      Scratch scratch;
      WordProduct product = start(scratch);
      const int64_t line_sums = block * word_columns_ * kLineLanes;
      float* const sums = scratch.take<float>(lines * line_sums);
      for (int64_t task; (task = next()) >= 0;) {
        const int64_t part = task / across / down, k = task / across % down * block;
        const int64_t n = task % across * lines * kLineLanes;
        const int64_t width = std::min(lines * kLineLanes, p_.columns - n);
        const int64_t count = std::min(block, p_.depth_words() - k);
        const int64_t first = words_ * part / parts, end = words_ * (part + 1) / parts;
        float* const out = (part ? &others[(part - 1) * size] : p_.out) + n;
        for (int64_t word = first; word < end; ++word) {
          select(product, word, k, count);
          product.accumulate = (word - first) % kMostSummedWords;
          for (int64_t lane = 0; lane < width; lane += kLineLanes) {
            product.x = p_.cotangent + word * kWordBits * p_.columns + n + lane;
            product.lanes = std::min<int64_t>(kLineLanes, width - lane);
            product.sums = sums + lane / kLineLanes * line_sums;
            kernels_.multiply_word(product);
          }
          if (word + 1 < end && (word + 1 - first) % kMostSummedWords) continue;
          write_columns(sums, line_sums, k, count, width, out, word - first >= kMostSummedWords);
        }
      }
    });
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < size; ++i) p_.out[i] += others[(part - 1) * size + i];
    }
  }

  void write_columns(const float* sums, int64_t line_sums, int64_t first, int64_t count,
                     int64_t width, float* out, bool accumulate) const {
    for_squares(first, count, [&](int64_t column, int64_t tap, int64_t k, int64_t channels) {
      for (int64_t c = 0; c < channels; ++c) {
        const float* from = sums + (column + c) * kLineLanes;
        float* to = out + (tap * p_.depth + k + c) * p_.columns;
        for (int64_t left = width; left > 0; left -= kLineLanes, to += kLineLanes) {
          if (left >= kLineLanes && !accumulate) {
            std::memcpy(to, from, kLineBytes);
          } else {
            for (int64_t i = 0; i < std::min<int64_t>(left, kLineLanes); ++i) {
              to[i] = accumulate ? to[i] + from[i] : from[i];
            }
          }
          from += line_sums;
        }
      }
    });
  }

  // Neighbouring windows add to the same pixels, so a task takes whole images, in some channels.
  void find_input_gradient() {
    const int64_t images = ceil_div(kTaskRows, p_.outputs()), down = ceil_div(p_.batch, images);
    const int64_t share_of_columns = all_columns_ / ceil_div(2 * workers_, down);
    const int64_t most = std::clamp(share_of_columns, kFewestColumns, kMostColumns);
    const int64_t block = even_piece(p_.depth_words(), most / word_columns_);
    const int64_t across = ceil_div(p_.depth_words(), block);

    share(threads_, workers_, across * down, [&](const NextTask& next) {
      Scratch scratch;
      WordProduct product = start(scratch);
      product.sums = scratch.take<float>(block * word_columns_ * kLineLanes);
      float** const targets = scratch.take<float*>(p_.taps() * kLineLanes);
      for (int64_t task; (task = next()) >= 0;) {
        const int64_t first = task % down * images, end = std::min(first + images, p_.batch);
        const int64_t k = task / down * block, count = std::min(block, p_.depth_words() - k);
        const int64_t channels = std::min(count * kWordBits, p_.depth - k * kWordBits);
        int64_t cleared = first * p_.inputs();  // pixels are set to 0 just before they are needed
        const auto clear_until = [&](int64_t pixel) {
          for (; cleared < pixel; ++cleared) {
            std::fill_n(p_.out + cleared * p_.depth + k * kWordBits, channels, 0);
          }
        };
        Windows windows(p_, first * p_.outputs());
        for (int64_t row = first * p_.outputs(); row < end * p_.outputs(); row += kLineLanes) {
          product.lanes = std::min<int64_t>(kLineLanes, end * p_.outputs() - row);
          for (int64_t word = 0; word < words_; ++word) {
            select(product, word, k, count);
            product.x = p_.cotangent + row * p_.columns + word * kWordBits;
            product.accumulate = word > 0;
            kernels_.multiply_word(product);
          }
          std::fill_n(targets, p_.taps() * kLineLanes, nullptr);
          for (int64_t r = 0; r < product.lanes; ++r) {
            windows.next([&](int64_t tap, int64_t pixel) {
              clear_until(pixel + 1);
              targets[tap * kLineLanes + r] = p_.out + pixel * p_.depth;
            });
          }
          for_squares(k, count, [&](int64_t column, int64_t tap, int64_t at, int64_t length) {
            kernels_.add_to_rows(product.sums + column * kLineLanes, length,
                                 targets + tap * kLineLanes, at);
          });
        }
        clear_until(end * p_.inputs());
      }
    });
  }

  int64_t elements(int64_t word) const {
    return std::min<int64_t>(kWordBits, summed_ - word * kWordBits);
  }

  WordProduct start(Scratch& scratch) const {
    WordProduct product = {};
    product.stride = p_.columns;
    product.rows_are_lanes = !p_.of_kernel;
    product.lowest = p_.code.offset(), product.step = p_.code.plane_weight(0);
    product.tables = scratch.take<std::byte>(kTableLines * kLineBytes);
    return product;
  }

  // One word of the sum, for `count` words of k from `first` on.
  void select(WordProduct& product, int64_t word, int64_t first, int64_t count) const {
    product.elements = elements(word);
    product.words = &bits_[word * all_columns_ + first * word_columns_];
    product.columns = count * word_columns_;
  }

  // Calls visit(column among those selected, tap, k, how many k follow).
  template <class Visit>
  void for_squares(int64_t first, int64_t count, Visit visit) const {
    for (int64_t word = 0; word < count; ++word) {
      const int64_t k = (first + word) * kWordBits;
      for (int64_t tap = 0; tap < p_.taps(); ++tap) {
        visit(word * word_columns_ + tap * kWordBits, tap, k,
              std::min<int64_t>(kWordBits, p_.depth - k));
      }
    }
  }

  const Gradient& p_;
  const Kernels& kernels_;
  const Threads& threads_;
  const int64_t rows_, summed_, words_;       // the length of the sum, and its words
  const int64_t word_columns_, all_columns_;  // for one word of k, and for all
  const int64_t lines_;
  const int workers_;
  const std::unique_ptr<uint32_t[]> bits_;
};

}  // namespace

void run(const Gradient& problem, const Kernels& kernels, const Threads& threads) {
  Backward(problem, kernels, threads).run();
}

}  // namespace bnnjax
