// Reads the calls of a model that is being served.
#pragma once

#include <cstring>

#include "../driver/serving.h"
#include "checks.h"

namespace bnnjax {

// A call's operands, in order.
class InOrder {
 public:
  explicit InOrder(const ffi::RemainingArgs& arguments) : arguments_(arguments) {}

  ffi::AnyBuffer peek() const { return buffer_at(arguments_, taken_); }

  template <class T>
  T* take(const char* name, ffi::DataType type, const std::vector<int64_t>& shape) {
    const ffi::AnyBuffer buffer = buffer_at(arguments_, taken_++);
    require_buffer(name, buffer, type, shape);
    return static_cast<T*>(buffer.untyped_data());
  }

  const float* floats(const char* name, const std::vector<int64_t>& shape, bool is_there = true) {
    return is_there ? take<float>(name, ffi::F32, shape) : nullptr;
  }

 private:
  const ffi::RemainingArgs& arguments_;
  size_t taken_ = 0;
};

inline float* float_result(const ffi::RemainingRets& results, size_t index,
                           const std::vector<int64_t>& shape) {
  const ffi::AnyBuffer buffer = buffer_at(results, index);
  require_buffer("a result", buffer, ffi::F32, shape);
  return static_cast<float*>(buffer.untyped_data());
}

inline bool is_among(int64_t value, std::initializer_list<int64_t> options) {
  return std::find(options.begin(), options.end(), value) != options.end();
}

// For each matrix: its columns, whether it has a bias, and the fields of TileFormat in order.
constexpr size_t kMatrixNumbers = 27;

inline TileFormat read_tile_format(const int64_t* numbers) {
  struct {
    int64_t bits, chunk, block, scale_bytes, offset_bytes, factor_bits, step, centre, has_codebook;
    int64_t codebook[16];
  } n;
  std::memcpy(&n, numbers, sizeof n);
  require(is_among(n.bits, {1, 2, 3, 4, 5, 6, 8}) && is_among(n.scale_bytes, {2, 4}) &&
              is_among(n.offset_bytes, {0, 2, 4}) && is_among(n.factor_bits, {0, 4, 8}) &&
              is_among(n.step, {1, 2}) && (!n.has_codebook || n.bits == 4),
          "prepared weights have codes or scales of an unknown kind");
  require(0 < n.chunk && n.chunk <= kMostChunk && n.chunk % 32 == 0 &&
              (n.block == n.chunk || is_among(n.block, {16, 32, 64, 128})) &&
              n.chunk % n.block == 0 && n.chunk / n.block * n.factor_bits % 32 == 0,
          "prepared weights have chunks or blocks of an unknown size");
  TileFormat format = {};
  format.bits = int(n.bits), format.chunk = int(n.chunk), format.block = int(n.block);
  format.scale_bytes = int(n.scale_bytes), format.offset_bytes = int(n.offset_bytes);
  format.factor_bits = int(n.factor_bits), format.has_codebook = n.has_codebook;
  format.step = float(n.step), format.centre = float(n.centre);
  std::copy_n(n.codebook, 16, format.codebook);
  place_sections(format);
  return format;
}

inline Dense read_dense(const ffi::RemainingArgs& arguments, const ffi::RemainingRets& results,
                        Numbers settings, Numbers matrices, float epsilon) {
  require(settings.size() == 5 && matrices.size() && matrices.size() % kMatrixNumbers == 0,
          "a dense call needs five settings, and some matrices");
  InOrder operands(arguments);
  const Numbers shape = operands.peek().dimensions();
  require(shape.size() == 2 && shape[1] > 0, "x must be a matrix with some depth");
  Dense p = {};
  p.rows = shape[0], p.depth = shape[1], p.epsilon = epsilon;
  p.input_bits = int(settings[0]), p.input_block = settings[1], p.gate = Gate(settings[2]);
  const size_t count = matrices.size() / kMatrixNumbers, gates = p.gate != Gate::kNone;
  require(is_among(settings[0], {0, 2, 3, 4, 5, 6, 7, 8}) && p.input_block >= 0 &&
              p.input_block % kLeastBlock == 0 && is_among(settings[2], {0, 1, 2}) &&
              (!gates || (count == 2 && matrices[0] == matrices[kMatrixNumbers])) &&
              (!settings[4] || count == 1 + gates),
          "a dense call has settings that are unknown, or do not suit its matrices");
  p.x = operands.floats("x", {p.rows, p.depth});
  p.gains = operands.floats("the gains", {p.depth}, settings[3]);
  p.residual = operands.floats("the residual", {p.rows, matrices[0]}, settings[4]);
  for (size_t i = 0; i < count; ++i) {
    const int64_t* const numbers = &matrices[i * kMatrixNumbers];
    PreparedMatrix matrix = {read_tile_format(numbers + 2), nullptr, numbers[0], nullptr, nullptr};
    require(0 < matrix.columns && matrix.columns <= INT32_MAX, "a matrix must have some columns");
    const int64_t chunks =
        ceil_div(matrix.columns, kTileColumns) * ceil_div(p.depth, matrix.format.chunk);
    matrix.tiles = operands.take<std::byte>("tiles", ffi::U32, {1, chunks * matrix.format.end / 4});
    matrix.bias = operands.floats("a bias", {matrix.columns}, numbers[1]);
    if (i >= gates) matrix.out = float_result(results, i - gates, {p.rows, matrix.columns});
    p.matrices.push_back(matrix);
  }
  return p;
}

// The second and third results are the cache, which must share the operands' memory.
inline Attention read_attention(const ffi::RemainingArgs& arguments,
                                const ffi::RemainingRets& results, bool has_norms, float epsilon) {
  InOrder operands(arguments);
  const Numbers queries = operands.peek().dimensions();
  const ffi::AnyBuffer keys = buffer_at(results, 1), values = buffer_at(results, 2);
  require(queries.size() == 3 && keys.dimensions().size() == 4 && keys.element_count() > 0 &&
              (keys.element_type() == ffi::U16 || keys.element_type() == ffi::U32),
          "queries need three axes, and a cache four, of uint16 or uint32");
  Attention p = {};
  const int64_t pages = keys.dimensions()[0];
  p.pieces = queries[0], p.tokens = queries[1], p.epsilon = epsilon;
  p.kv_heads = keys.dimensions()[1], p.size = keys.dimensions()[2], p.heads = queries[2] / p.size;
  p.bytes = keys.element_type() == ffi::U16 ? 2 : 4;
  require(p.size % 2 == 0 && p.heads % p.kv_heads == 0, "the heads do not suit the cache");
  p.queries = operands.floats("the queries", {p.pieces, p.tokens, p.heads * p.size});
  p.keys = operands.floats("the keys", {p.pieces, p.tokens, p.kv_heads * p.size});
  p.values = operands.floats("the values", {p.pieces, p.tokens, p.kv_heads * p.size});
  p.cached_keys = operands.take<std::byte>("the cached keys", keys.element_type(),
                                           {pages, p.kv_heads, p.size, kPageSlots});
  p.cached_values = operands.take<std::byte>("the cached values", keys.element_type(),
                                             {pages, p.kv_heads, kPageSlots, p.width()});
  require(p.cached_keys == keys.untyped_data() && p.cached_values == values.untyped_data(),
          "the cache must be updated in place");
  p.cos = operands.floats("the cosines", {p.pieces, p.tokens, p.size / 2});
  p.sin = operands.floats("the sines", {p.pieces, p.tokens, p.size / 2});
  p.first = operands.take<int32_t>("the positions", ffi::S32, {p.pieces});
  p.count = operands.take<int32_t>("the counts", ffi::S32, {p.pieces});
  p.pages_per_piece = operands.peek().element_count() / std::max<int64_t>(p.pieces, 1);
  p.pages = operands.take<int32_t>("the pages", ffi::S32, {p.pieces, p.pages_per_piece});
  p.query_gains = operands.floats("the queries' gains", {p.size}, has_norms);
  p.key_gains = operands.floats("the keys' gains", {p.size}, has_norms);
  p.out = float_result(results, 0, {p.pieces, p.tokens, p.heads * p.size});
  for (int64_t i = 0; i < p.pieces; ++i) {
    const int64_t used = ceil_div(int64_t(p.first[i]) + p.count[i], kPageSlots);
    const int32_t* const own = p.pages + i * p.pages_per_piece;
    require(p.first[i] >= 0 && 0 <= p.count[i] && p.count[i] <= p.tokens &&
                used <= p.pages_per_piece &&
                std::all_of(own, own + used, [&](int64_t n) { return 0 <= n && n < pages; }),
            "a token lies outside the cache");
  }
  return p;
}

}  // namespace bnnjax
