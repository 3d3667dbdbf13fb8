// Reads memory and does nothing else, to measure the bandwidth that a kernel could have.
#include <cstdint>

using Line = uint64_t __attribute__((vector_size(64), aligned(8)));

// Which number of streams is fastest, and whether prefetching helps, differs between processors.
template <int kStreams, bool kPrefetches>
uint64_t read_lines(const Line* lines, int64_t count) {
  Line sum = {};
  const int64_t length = count / kStreams;
  for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
      const Line* line = lines + stream * length + i;
      if (kPrefetches) __builtin_prefetch(line + 16);
      sum ^= *line;
    }
  }
  return sum[0] ^ sum[1] ^ sum[2] ^ sum[3] ^ sum[4] ^ sum[5] ^ sum[6] ^ sum[7];
}

// Reads one thread's share of each buffer, in one of four ways.
extern "C" uint64_t read_buffers(const Line* const* buffers, const int64_t* bytes, int count,
                                 int thread, int threads, int way) {
  const decltype(&read_lines<1, false>) ways[] = {read_lines<1, false>, read_lines<4, false>,
                                                  read_lines<4, true>, read_lines<8, true>};
  uint64_t sum = 0;
  for (int i = 0; i < count; ++i) {
    const int64_t share = bytes[i] / sizeof(Line) / threads;
    sum ^= ways[way](buffers[i] + thread * share, share);
  }
  return sum;
}
