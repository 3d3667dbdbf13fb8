// Stands in for the compiler's header, so that the AVX-512 kernels can be tested on any x86.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
