// Keeps the error of a float sum from growing with its length.
//
// A register sums up to kMostFloatSteps steps, and is then added to a float32 sum. After about
// kMostAdditions of those, that sum is carried into a float64 total and starts again at 0.
#pragma once

#include <cstdint>
#include <cstring>

namespace bnnjax {

constexpr int64_t kMostAdditions = 16;
constexpr int64_t kMostScaledRuns = 32;  // a tile adds up so many before it adds to the sums

// `sums` holds the bits of floats.
inline void carry(uint32_t* __restrict sums, double* __restrict totals, int64_t count) {
  for (int64_t i = 0; i < count; ++i) totals[i] += reinterpret_cast<float*>(sums)[i];
  std::memset(sums, 0, 4 * count);
}

// Ends the sums: adds their totals back, and leaves those at 0 for the next ones.
inline void add_totals(uint32_t* __restrict sums, double* __restrict totals, int64_t count) {
  for (int64_t i = 0; i < count; ++i) reinterpret_cast<float*>(sums)[i] += totals[i];
  std::memset(totals, 0, 8 * count);
}

}  // namespace bnnjax
