// Holds the native kernels to plain loops on seeded, ragged problems, without JAX, so that they
// can run under sanitizers and emulators. Every buffer has its exact size.
//
// Usage: ragged ISA PROBLEMS, where ISA may be "best"
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "checks.h"
#include "random.h"

using namespace bnnjax;

namespace {

// Of every 20 problems, the rest are products.
constexpr bool (*kOthers[])(const Kernels&) = {check_binarize,
                                               check_binarize,
                                               check_gradient,
                                               check_search,
                                               check_search,
                                               check_stack,
                                               check_dense,
                                               check_dense,
                                               check_dense,
                                               check_attention,
                                               check_softmax_attention,
                                               check_transposed};

// An exception from the pool or from a task must reach the caller, after the last use of the work.
bool check_failure(bool in_pool) {
  std::vector<std::thread> pool;
  std::atomic<int> running{0};
  const Threads threads = {3, [&](std::function<void()> task) {
                             if (in_pool && !pool.empty()) {
                               while (running == 0) std::this_thread::yield();
                               throw std::runtime_error("no more threads");
                             }
                             pool.emplace_back(task);
                           }};
  bool passed = false;
  try {
    share(threads, 3, 30, [&](const NextTask& next) {
      ++running;
      int64_t task;
      do {
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
        task = next();
      } while (task >= 0 && (in_pool || task != 15));
      --running;
      if (task >= 0) throw std::runtime_error("a task failed");
    });
  } catch (const std::runtime_error&) {
    passed = running == 0;
  }
  for (std::thread& thread : pool) thread.join();
  return passed;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return std::puts("usage: ragged ISA PROBLEMS"), 2;
  const bool wants_best = std::string(argv[1]) == "best";
  const Kernels* kernels = best_kernels(wants_best ? "" : argv[1]);
#ifdef BNNJAX_EMULATE
  for (const Kernels* emulated : {&kAvx2Vnni, &kAvx512Bw, &kAvx512Vnni, &kAvx512}) {
    if (std::string(argv[1]) == emulated->name) kernels = emulated;
  }
#endif
  if (!kernels || (!wants_best && std::string(argv[1]) != kernels->name)) {
    return std::printf("%s does not run here\n", argv[1]), 2;
  }
  if (!check_failure(true) || !check_failure(false)) return std::puts("an exception is lost"), 1;
  int failed = 0;
  const int problems = std::atoi(argv[2]);
  for (int seed = 0; seed < problems; ++seed) {
    rng.seed(seed);
    if ((seed % 20 < int(std::size(kOthers)) ? kOthers[seed % 20] : check_product)(*kernels))
      continue;
    if (++failed <= 10) std::printf("seed %d differs\n", seed);
  }
  std::printf("%s: %d passed, %d failed\n", kernels->name, problems - failed, failed);
  return failed > 0;
}
