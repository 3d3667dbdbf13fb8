// The steps of an epilogue, on a tile of values in registers: see Step in _epilogue.py. Each costs
// one branch for the tile.

BNNJAX_INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (1 + exponential(-of)); }

// x times the normal distribution function. Its tail is a polynomial to the power of -16, to within
// 1e-6 (the form of Abramowitz and Stegun's 7.1.28).
BNNJAX_INLINE Floats gelu(Floats x) {
  constexpr float kFit[] = {6.21899426e-06f, 4.66509882e-05f, 5.13391569e-05f, 3.40919034e-03f,
                            2.20837742e-02f, 5.20739593e-02f, 1.04427385e+00f};
  Floats size = Floats(Words(x) & INT32_MAX), root = splat(kFit[0]);
  size = size < 10 ? size : splat(10.0f);
  BNNJAX_UNROLL
  for (int i = 1; i < 7; ++i) root = multiply_add(root, size, splat(kFit[i]));
  BNNJAX_UNROLL
  for (int i = 0; i < 4; ++i) root *= root;
  return (x < 0 ? Floats{} : x) - size / root;
}

// Too long to be repeated in every tile.
__attribute__((noinline)) void activate(Step step, Floats* x, int count) {
  const auto each = [&](auto function) BNNJAX_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) x[i] = function(x[i]);
  };
  if (step == Step::kGelu) return each(gelu);
  if (step == Step::kSilu) return each([](Floats v) { return times_sigmoid(v, v); });
  each([](Floats v) {
    return times_sigmoid(v, v * multiply_add(v * v, splat(0.071354816f), splat(1.5957691f)));
  });
}

// `take` loads the next of the epilogue's vectors.
template <int kRows, int kVectors, class Take, class Residual>
BNNJAX_INLINE void apply_steps(Floats (&x)[kRows][kVectors], const Epilogue& e, Take take,
                               Residual residual) {
  Floats a[kVectors] = {}, b[kVectors];
  for (int i = 0; i < e.step_count; ++i) {
    if (e.steps[i] != Step::kAddResidual && e.steps[i] < Step::kGelu) take(a);
    switch (e.steps[i]) {
      case Step::kAdd: BNNJAX_EACH(x[r][v] += a[v]); break;
      case Step::kMultiply: BNNJAX_EACH(x[r][v] *= a[v]); break;
      case Step::kMultiplyAdd:
        take(b);
        BNNJAX_EACH(x[r][v] = multiply_add(x[r][v], a[v], b[v]));
        break;
      case Step::kMax: BNNJAX_EACH(x[r][v] = x[r][v] < a[v] ? a[v] : x[r][v]); break;
      case Step::kMin: BNNJAX_EACH(x[r][v] = x[r][v] > a[v] ? a[v] : x[r][v]); break;
      case Step::kPrelu: BNNJAX_EACH(x[r][v] = x[r][v] >= 0 ? x[r][v] : x[r][v] * a[v]); break;
      case Step::kAddResidual: BNNJAX_EACH(x[r][v] += residual(r, v)); break;
      case Step::kMultiplyAddResidual:
        BNNJAX_EACH(x[r][v] = multiply_add(x[r][v], a[v], residual(r, v)));
        break;
      default:
        Floats in_memory[kRows * kVectors];
        BNNJAX_EACH(in_memory[r * kVectors + v] = x[r][v]);
        activate(e.steps[i], in_memory, kRows * kVectors);
        BNNJAX_EACH(x[r][v] = in_memory[r * kVectors + v]);
    }
  }
}
