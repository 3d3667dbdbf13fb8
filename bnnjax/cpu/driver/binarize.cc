// Splits binarizing and rounding into tasks.
#include <algorithm>

#include "problem.h"

namespace bnnjax {

void run(const Binarize& problem, const Kernels& kernels, const Threads& threads) {
  Binarize p = problem;
  if (p.inner == 1 && p.planes == 1 && !p.rounding.scale &&
      p.length % kWordBits == 0) {  // then it is one long row
    p.length *= p.outer;
    p.outer = 1;
  }
  const int64_t words = ceil_div(p.length, kWordBits);
  // A task is a box of [outer, length, inner] that is one element thick in outer or in words.
  const int64_t length = std::min(p.length, p.inner == 1 ? kMostPackedAtOnce : kWordBits);
  const int64_t inner = std::min(p.inner, kMostPackedAtOnce / kWordBits * 4);
  const int64_t outer = p.inner == 1 ? kMostPackedAtOnce / length : 1;
  const int64_t across = ceil_div(p.inner, inner), down = ceil_div(p.length, length);

  const double steps = p.bytes == 1       ? p.planes / 2.0
                       : p.rounding.scale ? 12
                                          : 3;  // for a vector's lanes of elements
  const int workers = threads.worth_using(steps * p.outer * p.length * p.inner / kernels.lanes);
  share(threads, workers, ceil_div(p.outer, outer) * down * across, [&](const NextTask& next) {
    for (int64_t task; (task = next()) >= 0;) {
      const int64_t o = task / across / down * outer;
      const int64_t k = task / across % down * length, i = task % across * inner;
      Signs signs = {};
      signs.x = p.x + ((o * p.length + k) * p.inner + i) * p.bytes;
      signs.out =
          p.rounding.writes_bytes
              ? reinterpret_cast<uint32_t*>(reinterpret_cast<uint8_t*>(p.out) + o * p.length + k)
              : p.out + (o * p.planes * words + k / kWordBits) * p.inner + i;
      signs.length = std::min(length, p.length - k);
      signs.bytes = p.bytes, signs.planes = p.planes;
      signs.test = p.test, signs.rounding = p.rounding;
      signs.first = k;
      if (p.rounding.scale) signs.rounding.scale += o * p.rounding.scale_stride;
      if (p.rounding.zero_point) signs.rounding.zero_point += o * p.rounding.scale_stride;
      if (p.inner == 1) {
        signs.count = std::min(outer, p.outer - o);
        signs.stride = p.length;
        p.rounding.scale ? kernels.round_rows(signs) : kernels.pack_rows(signs);
      } else {
        signs.count = std::min(inner, p.inner - i);
        signs.stride = p.inner;
        kernels.pack_columns(signs);
      }
    }
  });
}

void run(const Extent& all, const Kernels& kernels, const Threads& threads) {
  const int64_t rows = ceil_div(kMostPackedAtOnce, all.length);
  const int64_t blocks = ceil_div(all.length, all.block_size);
  const int workers = threads.worth_using(3.0 * all.count * all.length / kernels.lanes);
  share(threads, workers, ceil_div(all.count, rows), [&](const NextTask& next) {
    for (int64_t task; (task = next()) >= 0;) {
      Extent some = all;
      some.x += task * rows * all.length, some.count = std::min(rows, all.count - task * rows);
      some.low += task * rows * blocks;
      if (some.high) some.high += task * rows * blocks;
      kernels.find_extent(some);
    }
  });
}

}  // namespace bnnjax
