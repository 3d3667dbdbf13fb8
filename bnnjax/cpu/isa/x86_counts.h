// The popcount of each byte, looked up a nibble at a time, for want of a vector popcount.

constexpr int64_t kMostCountSteps = 31;  // a byte gains at most 8 per step

BNNJAX_INLINE Words count_bits(Words v) {
  static constexpr uint8_t kCounts[] = {0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4};
  const Words counts = repeat_16_bytes(kCounts);
  return shuffle_bytes(counts, v & 0x0F0F0F0F) + shuffle_bytes(counts, v >> 4 & 0x0F0F0F0F);
}
