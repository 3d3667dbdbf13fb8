// A few packed weights as floats, transposed, for the gradient of a product's input.

void expand_stored(const StoredRows& rows, float* to) {
  const StoredRows w = rows;
  Words first_bits;
  for (int lane = 0; lane < kLanes; ++lane) first_bits[lane] = 1u << lane;
  for (int64_t column = 0; column < w.columns; ++column, to += kWordBits) {
    Ints codes[kPageVectors] = {};
    for (int plane = w.bits; plane--;) {
      const uint32_t flip = plane == w.bits - 1 ? w.flip : 0;
      const Words word = splat(w.words[plane * w.plane_stride + column] ^ flip);
      BNNJAX_UNROLL
      for (int v = 0; v < kPageVectors; ++v) {
        const Words bits = first_bits << v * kLanes;
        codes[v] += codes[v] - ((word & bits) == bits);
      }
    }
    BNNJAX_UNROLL
    for (int v = 0; v < kPageVectors; ++v) {
      const int half = 2 * v / kPageVectors;
      store(to + v * kLanes, multiply_add(to_floats(Words(codes[v])), splat(w.scale[half][column]),
                                          splat(w.offset[half][column])));
    }
  }
}

void expand_tile(const TileFormat& format, const std::byte* chunk, int group, float* to) {
  BlockScales blocks[kMostBlocks];
  read_scales(format, chunk, blocks);
  const bool has_offsets = format.offset_bytes || format.centre != 0;
  const uint32_t midpoint = format.has_codebook ? 128 : 1 << (format.bits - 1);
  Words bytes[kTileVectors][8];
  with_codes(format, [&](auto codes) BNNJAX_INLINE_LAMBDA {
    for (int v = 0; v < kTileVectors; ++v) {
      const std::byte* const own =
          chunk + format.codes + group * codes.kGroupBytes + v * kVectorBytes;
      BNNJAX_UNROLL
      for (int step = 0; step < 8; ++step) bytes[v][step] = codes.bytes(own, step);
    }
  });
  alignas(kLineBytes) float values[kWordBits][kTileColumns];
  for (int k = 0; k < kWordBits; ++k) {
    const BlockScales& block = blocks[(kWordBits * group + k) / format.block];
    for (int c = 0; c < kTileColumns; c += kLanes) {
      const Words code = bytes[c / kLanes][k / 4] >> k % 4 * 8 & 0xFF;
      const Floats offset = has_offsets ? load<Floats>(block.offset + c) : Floats{};
      store(values[k] + c,
            multiply_add(to_floats(code - midpoint), load<Floats>(block.scale + c), offset));
    }
  }
  transpose_page(values[0], kTileColumns, kWordBits, kTileColumns, to);
}
