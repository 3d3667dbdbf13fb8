// Packs codes, a byte each, into the sections that prepared weights have for them.
#include <algorithm>
#include <cstring>

#include "serving.h"

namespace bnnjax {
namespace {

// The field of kWidth bits from bit `lowest` on, of a group's eight steps.
template <int kWidth>
void write_plane(const uint32_t (&steps)[8], int lowest, uint32_t* words) {
  constexpr int kFields = 8 / kWidth;
  for (int word = 0; word < kWidth; ++word) {
    uint32_t packed = 0;
    for (int field = 0; field < kFields; ++field) {
      const uint32_t own = steps[word * kFields + field] >> lowest;
      packed |= (own & ((1u << kWidth) - 1) * 0x01010101u) << field * kWidth;
    }
    words[(lowest + word) * kTileColumns] = packed;
  }
}

}  // namespace

void write_codes(const TileFormat& format, const uint8_t* codes, int64_t columns, int64_t depth,
                 uint8_t flip, std::byte* tiles) {
  const int64_t chunks = ceil_div(depth, format.chunk);
  const int bits = format.bits;
  for (int64_t column = 0; column < round_up(columns, kTileColumns); ++column) {
    for (int64_t chunk = 0, row = 0; chunk < chunks; ++chunk) {
      std::byte* const own = tiles + (column / kTileColumns * chunks + chunk) * format.end;
      uint32_t* words = reinterpret_cast<uint32_t*>(own + format.codes) + column % kTileColumns;
      for (const int64_t end = row + format.chunk; row < end; row += 32) {
        uint32_t steps[8] = {};
        if (column < columns && row + 32 <= depth) {
          std::memcpy(steps, codes + column * depth + row, 32);
        } else if (column < columns && row < depth) {
          std::memcpy(steps, codes + column * depth + row, depth - row);
        }
        for (uint32_t& step : steps) step ^= flip * 0x01010101u;
        if (bits & 8) write_plane<8>(steps, 0, words);
        if (bits & 4) write_plane<4>(steps, 0, words);
        if (bits & 2) write_plane<2>(steps, bits & 4, words);
        if (bits & 1) write_plane<1>(steps, bits & 6, words);
        words += bits * kTileColumns;
      }
    }
  }
}

}  // namespace bnnjax
