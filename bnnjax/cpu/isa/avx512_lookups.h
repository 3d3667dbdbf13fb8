// Few rows of bytes by one plane of weights, with AVX-512's permute of 16-bit lanes.
//
// Step s takes nibble s from both halves of a word. Its table has the 16 sums that the four
// activations of the low half's nibble can give, and then those of the high half's. So a permute
// does 128 products, where a byte dot product does 64 and needs twice the unpacking.
struct ByteLookups {
  static constexpr int kPlanes = 1, kRounds = 4, kShift = 4, kStepBytes = kVectorBytes;
  static constexpr int64_t kMostSteps = 64;  // 256 bytes sum to an int16
  static constexpr bool kIsFloat = false;
  using Sum = Shorts;

  static BNNJAX_INLINE Words weights(Words word, float, Floats) {
    return (word & 0x000F000F) | 0x00100000;
  }
  static BNNJAX_INLINE Words activations(const std::byte* at) { return load<Words>(at); }
  static BNNJAX_INLINE Shorts step(Shorts sum, Words table, Words index) {
    return sum + Shorts(_mm512_permutexvar_epi16(__m512i(index), __m512i(table)));
  }
  static BNNJAX_INLINE Words total(Shorts sum) { return add_halves(sum); }

  static int32_t sum(const std::byte* at, int64_t steps) {
    int32_t sum = 0;
    for (; steps--; at += kStepBytes)
      sum += load<int16_t>(at + 2 * 15) + load<int16_t>(at + 2 * 31);
    return sum;
  }

  // Stages bytes as for dot products, a few words at a time, and makes the tables from those.
  static void stage(const Pixels& pixels) {
    const Pixels in = pixels;
    // By entry: whether it holds each of its four elements, and how far on those are staged.
    Shorts is_set[4], place;
    for (int entry = 0; entry < 32; ++entry) {
      for (int bit = 0; bit < 4; ++bit) is_set[bit][entry] = -(entry >> bit & 1);
      place[entry] = entry / 16 * 2;
    }
    constexpr int64_t kMostWords = 8;
    for (int64_t i = 0; i < in.count; ++i) {
      for (int64_t first = 0; kRounds * first < in.steps; first += kMostWords) {
        int8_t bytes[kMostWords][kWordBits];
        const int64_t words = least(kMostWords, in.steps / kRounds - first);
        Pixels part = in;
        part.source += i * in.source_stride + first * (in.planes ? 4 : kWordBits);
        part.staged = reinterpret_cast<std::byte*>(bytes);
        part.count = 1, part.elements -= first * kWordBits, part.steps = 8 * words;
        stage_bytes(part);
        std::byte* table = in.staged + i * in.staged_stride + first * kRounds * kStepBytes;
        for (int64_t word = 0; word < words; ++word) {
          const __m512i values = _mm512_cvtepi8_epi16(load<__m256i>(bytes[word]));
          for (int s = 0; s < kRounds; ++s, table += kStepBytes) {
            Shorts sums = {};
            for (int bit = 0; bit < 4; ++bit) {
              const int16_t k = 4 * s + bit, at = k % 8 * 4 + k / 8;
              sums += Shorts(_mm512_permutexvar_epi16(__m512i(place + at), values)) & is_set[bit];
            }
            store(table, sums);
          }
        }
      }
    }
  }
};
