// Functions of floats that epilogues and the serving kernels share.

BNNJAX_INLINE Floats load_floats(const float* from, int64_t count) {
  return Floats(load_first(from, count));
}

// Combines the lanes in a tree, in which each has a fixed place.
template <int kBytes = kVectorBytes, class T, class Combine>
BNNJAX_INLINE T across_lanes(const T* lanes, Combine combine) {
  if constexpr (kBytes == 16) {
    return combine(combine(lanes[0], lanes[2]), combine(lanes[1], lanes[3]));
  } else {
    typedef T Half __attribute__((vector_size(kBytes / 2)));
    const Half half = combine(load<Half>(lanes), load<Half>(lanes + kBytes / 8));
    return across_lanes<kBytes / 2>(reinterpret_cast<const T*>(&half), combine);
  }
}

BNNJAX_INLINE float lane_sum(Floats v) {
  return across_lanes(reinterpret_cast<const float*>(&v), [](auto a, auto b) { return a + b; });
}

template <class T, class Vector>
BNNJAX_INLINE T lane_max(Vector v) {
  return across_lanes(reinterpret_cast<const T*>(&v), [](auto a, auto b) { return a > b ? a : b; });
}

// To within two units in the last place, from -87 to 88. Several go in step, so that the processor
// can overlap their chains of multiply-adds.
template <int kCount>
BNNJAX_INLINE void bounded_exponentials(Floats (&x)[kCount]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves an exponent in the lowest bits
  constexpr float kFit[] = {8.36870e-3f, 4.166839e-2f, 0.16666521f, 0.49999994f, 1, 1};
  Floats rounded[kCount], series[kCount];
  for_tile<kCount, 1>([&](int i, int) BNNJAX_INLINE_LAMBDA {
    rounded[i] = in_register(multiply_add(x[i], splat(1.44269504f), splat(kRounder)));
    const Floats power = rounded[i] - kRounder;
    x[i] = multiply_add(power, splat(-0.693359375f), x[i]);  // ln 2, in two parts
    x[i] = multiply_add(power, splat(2.12194440e-4f), x[i]);
    series[i] = splat(1.38145e-3f);
  });
  for_tile<6, kCount>([&](int term, int i) BNNJAX_INLINE_LAMBDA {
    series[i] = in_register(multiply_add(series[i], x[i], splat(kFit[term])));
  });
  for_tile<kCount, 1>(
      [&](int i, int) BNNJAX_INLINE_LAMBDA { x[i] = series[i] * Floats(Words(rounded[i]) << 23); });
}

// It is 0 below -87, and stops growing at 88.
BNNJAX_INLINE Floats exponential(Floats x) {
  Floats y[] = {x > 88 ? splat(88.0f) : x};
  bounded_exponentials(y);
  return x < -87 ? Floats{} : y[0];
}

// Copies x, through an RMS norm if there are gains. Zeros complete the last vector.
BNNJAX_INLINE void copy_normalized(const float* x, int64_t count, const float* gains, float epsilon,
                                   float* out) {
  if (!gains) {
    for (int64_t i = 0; i < count; i += kLanes) store(out + i, load_floats(x + i, count - i));
    return;
  }
  Floats squares = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats v = load_floats(x + i, count - i);
    squares = multiply_add(v, v, squares);
  }
  const float factor = 1 / __builtin_sqrtf(lane_sum(squares) / count + epsilon);
  for (int64_t i = 0; i < count; i += kLanes) {
    store(out + i, load_floats(x + i, count - i) * (factor * load_floats(gains + i, count - i)));
  }
}

// The bits of the nearest float16, with ties to even.
BNNJAX_INLINE Words float16_bits(Floats x) {
  const Words magnitude = Words(x) & INT32_MAX;
  const Words normal = (magnitude - ((127u - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // The last place of a float32 near 0.5 is that of a subnormal float16.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
  Words bits = Ints(magnitude) < (127 - 14) << 23 ? subnormal : normal;
  bits = Ints(magnitude) >= (127 + 16) << 23 ? splat(0x7C00u) : bits;
  bits = Ints(magnitude) > 0x7F800000 ? splat(0x7E00u) : bits;
  return bits | (Words(x) >> 16 & 0x8000);
}

template <int kBytes>
BNNJAX_INLINE Floats load_reals(const std::byte* at) {
  if constexpr (kBytes == 2) return load_float16(at);
  return load<Floats>(at);
}
