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

  bool has_more() const { return taken_ < arguments_.size(); }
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

inline const std::byte* take_tiles(InOrder& operands, const TileFormat& format, int64_t depth,
                                   int64_t columns) {
  require(0 < std::min(depth, columns) && std::max(depth, columns) <= INT32_MAX,
          "a matrix must have some rows and columns");
  const int64_t chunks = ceil_div(columns, kTileColumns) * ceil_div(depth, format.chunk);
  return operands.take<std::byte>("tiles", ffi::U32, {1, chunks * format.end / 4});
}

// The settings are the bits and the block of the input, the gate, and whether there are a norm and
// a grid.
inline Dense read_dense(const ffi::RemainingArgs& arguments, const ffi::RemainingRets& results,
                        const ffi::Dictionary& attributes) {
  const auto numbers = [&](const char* name) { return attribute<Numbers>(attributes, name); };
  const Numbers settings = numbers("settings"), matrices = numbers("matrices");
  require(settings.size() == 5 && matrices.size() && matrices.size() % kMatrixNumbers == 0,
          "a dense call needs five settings, and some matrices");
  InOrder operands(arguments);
  const Numbers image = operands.peek().dimensions();
  Dense p = {};
  read_geometry(p, image, numbers("kernel"), numbers("window"));
  p.channels = image.back(), p.epsilon = attribute<float>(attributes, "epsilon");
  p.input_bits = int(settings[0]), p.input_block = settings[1], p.gate = Gate(settings[2]);
  const bool has_residual = read_steps(p.epilogue, numbers("steps"));
  const size_t count = matrices.size() / kMatrixNumbers, gates = p.gate != Gate::kNone;
  require(is_among(settings[0], {0, 2, 3, 4, 5, 6, 7, 8}) && p.input_block >= 0 &&
              (p.input_block == kLeastBlock || p.input_block % kWordBits == 0) &&
              is_among(settings[2], {0, 1, 2}) &&
              (!gates || (count == 2 && matrices[0] == matrices[kMatrixNumbers])) &&
              (!p.epilogue.step_count || count == 1 + gates),
          "a dense call has settings that are unknown, or do not suit its matrices");
  std::vector<int64_t> shape(image.begin(), image.end());
  p.x = operands.floats("x", shape);
  p.gains = operands.floats("the gains", {p.depth()}, settings[3]);
  p.grid = reinterpret_cast<const Grid*>(operands.floats("the grid", {4}, settings[4]));
  require(!p.rounds_images() || (p.input_bits && !p.input_block && !p.gains),
          "a window or a grid takes rounded inputs, without blocks or a norm");
  if (const Grid* grid = p.grid) {
    const float most = p.input_bits == 8 ? 128 : 127;
    require(std::abs(grid->shift) <= 127 + (grid->shift > 0) &&
                grid->lowest - grid->shift >= -most && grid->lowest <= grid->highest &&
                grid->highest - grid->shift <= 127,
            "the grid does not fit a byte");
  }
  for (size_t i = 1; i + 1 < shape.size(); ++i) shape[i] = p.axes[4 + i - shape.size()].output;
  shape.back() = matrices[0];
  const int64_t vectors = vectors_of_steps(p.epilogue);
  p.vectors = operands.floats("the epilogue's vectors", {vectors, matrices[0]}, vectors);
  p.epilogue.residual = operands.floats("the residual", shape, has_residual);
  for (size_t i = 0; i < count; ++i) {
    const int64_t* const own = &matrices[i * kMatrixNumbers];
    PreparedMatrix matrix = {read_tile_format(own + 2), nullptr, own[0], nullptr, nullptr, nullptr};
    require(!p.grid || p.input_bits < 8 || matrix.format.bits != 6,
            "6-bit weights cannot meet a whole byte");
    matrix.tiles = take_tiles(operands, matrix.format, p.depth(), matrix.columns);
    matrix.bias = operands.floats("a bias", {matrix.columns}, own[1]);
    matrix.sums = operands.floats("the sums", {matrix.columns}, p.grid);
    shape.back() = matrix.columns;
    if (i >= gates) matrix.out = float_result(results, i - gates, shape);
    p.matrices.push_back(matrix);
  }
  return p;
}

// `weights` has the fields of a TileFormat; or for the stored layout, a code and the block size.
inline Transposed read_transposed(const ffi::RemainingArgs& arguments,
                                  const ffi::RemainingRets& results, Numbers weights) {
  InOrder operands(arguments);
  const Numbers x = operands.peek().dimensions(), out = buffer_at(results, 0).dimensions();
  require(x.size() == 2 && out.size() == 2 && x[1] > 0, "x and the result must be matrices");
  Transposed p = {};
  p.rows = x[0], p.columns = x[1], p.depth = out[1];
  p.x = operands.floats("x", {p.rows, p.columns});
  p.out = float_result(results, 0, {p.rows, p.depth});
  if (weights.size() == kMatrixNumbers - 2) {
    p.format = read_tile_format(weights.begin());
    p.tiles = take_tiles(operands, p.format, p.depth, p.columns);
    return p;
  }
  require(weights.size() == 3 && weights[2] > 0 && weights[2] % kLeastBlock == 0,
          "stored weights need a code, and whole blocks");
  p.code = read_code(Numbers(weights.begin(), 2)), p.block = weights[2];
  const int64_t words = p.code.bits * ceil_div(p.depth, kWordBits);
  p.words = operands.take<uint32_t>("the words", ffi::U32, {words, p.columns});
  p.scale = operands.floats("the scales", {ceil_div(p.depth, p.block), p.columns});
  p.offset = operands.floats("the offsets", {ceil_div(p.depth, p.block), p.columns});
  return p;
}

inline SoftmaxAttention read_softmax_attention(const ffi::RemainingArgs& arguments,
                                               const ffi::RemainingRets& results, float scale,
                                               float hidden) {
  InOrder operands(arguments);
  const Numbers queries = operands.peek().dimensions(),
                values = buffer_at(arguments, 2).dimensions();
  require(queries.size() == 4 && values.size() == 4 && values[1] > 0 && values[2] > 0 &&
              queries[2] % values[2] == 0 && queries[3] > 0,
          "queries and values need four axes, some keys, and heads that suit each other");
  SoftmaxAttention p = {};
  p.batch = queries[0], p.tokens = queries[1], p.heads = queries[2], p.size = queries[3];
  p.slots = values[1], p.kv_heads = values[2], p.value_size = values[3];
  p.scale = scale, p.hidden = hidden;
  p.queries = operands.floats("the queries", {p.batch, p.tokens, p.heads, p.size});
  p.keys = operands.floats("the keys", {p.batch, p.slots, p.kv_heads, p.size});
  p.values = operands.floats("the values", {p.batch, p.slots, p.kv_heads, p.value_size});
  p.out = float_result(results, 0, {p.batch, p.tokens, p.heads, p.value_size});
  if (!operands.has_more()) return p;
  const Numbers bias = operands.peek().dimensions();
  std::vector<int64_t> shape = {p.batch, p.heads, p.tokens, p.slots};
  for (int64_t i = 2, stride = p.slots; i >= 0 && bias.size() == 4; stride *= shape[i--]) {
    if (bias[i] == 1) shape[i] = 1;
    p.bias_strides[i] = shape[i] > 1 ? stride : 0;
  }
  p.bias = operands.floats("the bias", shape);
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
