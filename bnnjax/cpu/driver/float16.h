// Reads float16 on a processor that has no instruction for it.
#pragma once

#include <cstdint>
#include <cstring>

namespace bnnjax {

// No step yields a subnormal float32, which XLA's threads would flush to zero.
inline float float16_value(uint16_t bits) {
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  const uint32_t widened = (exponent == 31 ? 255 : exponent + 127 - 15) << 23 | fraction << 13;
  float magnitude;
  std::memcpy(&magnitude, &widened, sizeof magnitude);
  if (exponent == 0) magnitude = fraction * 0x1p-24f;
  return bits >> 15 ? -magnitude : magnitude;
}

}  // namespace bnnjax
