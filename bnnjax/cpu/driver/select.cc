// Chooses the instruction set at run time.
#include <string_view>

#include "../kernels.h"

#if defined(BNNJAX_X86)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace bnnjax {

const Kernels* best_kernels(const char* cap) {
  struct Candidate {
    const Kernels& kernels;
    bool supported;
  };
#if defined(BNNJAX_X86)
  unsigned leaf_1 = 0, leaf_7 = 0, unused;  // for two flags that older compilers have no name for
  __get_cpuid(1, &unused, &unused, &leaf_1, &unused);
  __get_cpuid_count(7, 1, &leaf_7, &unused, &unused, &unused);
  [[maybe_unused]] const bool has_f16c = leaf_1 >> 29 & 1, has_avx_vnni = leaf_7 >> 4 & 1;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2") && has_f16c;
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_avx512_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
#endif
  const Candidate candidates[] = {
    {kPortable, true},
#if defined(BNNJAX_X86)
    {kAvx2, has_avx2},
#if defined(BNNJAX_HAS_AVX2_VNNI)
    {kAvx2Vnni, has_avx2 && has_avx_vnni},
#endif
    {kAvx512Bw, has_avx512},
    {kAvx512Vnni, has_avx512_vnni},
    {kAvx512, has_avx512_vnni && __builtin_cpu_supports("avx512vpopcntdq")},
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
