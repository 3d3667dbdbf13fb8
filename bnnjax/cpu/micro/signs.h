// Binarizing, by bit pattern: see BitTest in kernels.h. And the bit planes of bytes.

template <class Element>
BNNJAX_INLINE Ints passes(const Element* x, BitTest test) {
  typedef Element Elements __attribute__((vector_size(sizeof(Element) * kLanes)));
  const Words pattern = __builtin_convertvector(load<Elements>(x), Words)
                        << (kWordBits - 8 * sizeof(Element));
  return ((pattern & test.mask) <= test.limit) | (pattern == 0x80000000u);
}

template <class Element>
BNNJAX_INLINE uint32_t sign_word(const Element* x, BitTest test) {
  uint32_t word = 0;
  BNNJAX_UNROLL
  for (int lane = 0; lane < kWordBits; lane += kLanes) {
    word |= lane_bits(passes(x + lane, test)) << lane;
  }
  return word;
}

template <class Element>
void pack_rows_of(const Signs signs) {
  const int64_t whole = signs.length / kWordBits, left = signs.length % kWordBits;
  uint32_t* out = signs.out;
  for (int64_t row = 0; row < signs.count; ++row) {
    const Element* x = reinterpret_cast<const Element*>(signs.x) + row * signs.stride;
    for (int64_t i = 0; i < whole; ++i, x += kWordBits) *out++ = sign_word(x, signs.test);
    if (!left) continue;
    Element last[kWordBits];
    if ((signs.count - 1 - row) * signs.stride < kWordBits) {  // a whole word would overrun x
      __builtin_memset(last, 0, sizeof last);
      x = static_cast<const Element*>(__builtin_memcpy(last, x, left * sizeof(Element)));
    }
    *out++ = sign_word(x, signs.test) & ((1u << left) - 1);
  }
}

template <class Element>
void pack_columns_of(const Signs signs) {
  __builtin_memset(signs.out, 0, 4 * signs.count);
  const int64_t whole = signs.count / kLanes * kLanes;
  for (int bit = 0; bit < signs.length; ++bit) {
    const Element* x = reinterpret_cast<const Element*>(signs.x) + bit * signs.stride;
    for (int64_t c = 0; c < whole; c += kLanes) {
      const Words bits = Words(passes(x + c, signs.test)) & 1u << bit;
      store(signs.out + c, load<Words>(signs.out + c) | bits);
    }
    if (whole == signs.count) continue;
    Element last[kLanes] = {};
    __builtin_memcpy(last, x + whole, (signs.count - whole) * sizeof(Element));
    const Ints bits = passes(last, signs.test);
    for (int64_t c = whole; c < signs.count; ++c) signs.out[c] |= bits[c - whole] & 1u << bit;
  }
}

#ifndef BNNJAX_HAS_PLANE_WORD
BNNJAX_INLINE uint32_t plane_word(const uint8_t* codes, int plane) {
  uint32_t word = 0;
  BNNJAX_UNROLL
  for (int i = 0; i < kWordBits; i += 8) {  // the product gathers eight bits in its top byte
    const uint64_t bits = load<uint64_t>(codes + i) >> plane & 0x0101010101010101;
    word |= uint32_t(bits * 0x0102040810204080 >> 56) << i;
  }
  return word;
}
#endif

void pack_planes(const Signs rows) {
  const int64_t whole = rows.length / kWordBits, left = rows.length % kWordBits;
  const int64_t words = (rows.stride + kWordBits - 1) / kWordBits;
  for (int64_t row = 0; row < rows.count; ++row) {
    const uint8_t* const x = reinterpret_cast<const uint8_t*>(rows.x) + row * rows.stride;
    const uint8_t* end = x + whole * kWordBits;
    uint8_t last[kWordBits] = {};
    if (left && (rows.count - 1 - row) * rows.stride < kWordBits) {  // a whole word would overrun x
      end = static_cast<const uint8_t*>(__builtin_memcpy(last, end, left));
    }
    for (int plane = 0; plane < rows.planes; ++plane) {
      uint32_t* const out = rows.out + (row * rows.planes + plane) * words;
      for (int64_t i = 0; i < whole; ++i) out[i] = plane_word(x + i * kWordBits, plane);
      if (left) out[whole] = plane_word(end, plane) & ((1u << left) - 1);
    }
  }
}

void pack_rows(const Signs& signs) {
  if (signs.bytes == 1) return pack_planes(signs);
  signs.bytes == 2 ? pack_rows_of<uint16_t>(signs) : pack_rows_of<uint32_t>(signs);
}

void pack_columns(const Signs& signs) {
  signs.bytes == 2 ? pack_columns_of<uint16_t>(signs) : pack_columns_of<uint32_t>(signs);
}
