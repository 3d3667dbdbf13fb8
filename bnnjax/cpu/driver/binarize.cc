// Splits binarizing into tasks.
#include <algorithm>

#include "problem.h"

namespace bnnjax {
namespace {

constexpr int64_t kTaskElements = 1 << 14;  // a multiple of the word size

}  // namespace

void run(const Binarize& problem, const Kernels& kernels, const Threads& threads) {
  Binarize p = problem;
  if (p.inner == 1 && p.length % kWordBits == 0) {  // rows of whole words are one long row
    p.length *= p.outer;
    p.outer = 1;
  }
  const int64_t words = ceil_div(p.length, kWordBits);
  // A task is a box of [outer, length, inner] that is one element thick in outer or in words.
  const int64_t length = std::min(p.length, p.inner == 1 ? kTaskElements : kWordBits);
  const int64_t inner = std::min(p.inner, kTaskElements / kWordBits * 4);
  const int64_t outer = p.inner == 1 ? kTaskElements / length : 1;
  const int64_t across = ceil_div(p.inner, inner), down = ceil_div(p.length, length);

  const int workers = threads.worth_using(3.0 * p.outer * p.length * p.inner / kernels.lanes);
  share(threads, workers, ceil_div(p.outer, outer) * down * across, [&](const NextTask& next) {
    for (int64_t task; (task = next()) >= 0;) {
      const int64_t o = task / across / down * outer;
      const int64_t k = task / across % down * length, i = task % across * inner;
      Signs signs = {};
      signs.x = p.x + ((o * p.length + k) * p.inner + i) * p.bytes;
      signs.out = p.out + (o * words + k / kWordBits) * p.inner + i;
      signs.length = std::min(length, p.length - k);
      signs.bytes = p.bytes;
      signs.test = p.test;
      if (p.inner == 1) {
        signs.count = std::min(outer, p.outer - o);
        signs.stride = p.length;
        kernels.pack_rows(signs);
      } else {
        signs.count = std::min(inner, p.inner - i);
        signs.stride = p.inner;
        kernels.pack_columns(signs);
      }
    }
  });
}

}  // namespace bnnjax
