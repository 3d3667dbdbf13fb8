// Chooses the instruction set at run time.
#include <string_view>

#include "../kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace bnnjax {

const Kernels* best_kernels(const char* cap) {
  struct Candidate {
    const Kernels& kernels;
    bool supported;
  };
  const Candidate candidates[] = {
    {kPortable, true},
#if defined(BNNJAX_X86)
    {kAvx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
    {kAvx512, __builtin_cpu_supports("avx512vpopcntdq") && __builtin_cpu_supports("avx512vnni") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl")},
#elif defined(BNNJAX_ARM)
    {kNeon, true},
#if defined(__linux__)
    {kNeonDot, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0},
#elif defined(__APPLE__)
    {kNeonDot, true},
#endif
#endif
  };
  const Kernels* best = nullptr;
  for (const Candidate& candidate : candidates) {
    if (candidate.supported) best = &candidate.kernels;
    if (std::string_view(cap) == candidate.kernels.name) return best;
  }
  return *cap ? nullptr : best;
}

}  // namespace bnnjax
