// Working memory that a thread keeps between calls, since fresh pages cost more than a small call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

namespace bnnjax {

// One per thread at a time. A worker asks for its buffers in the same order on every call.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    for (Buffer& buffer : buffers_) {
      if (buffer.bytes > kMostKept) buffer = {};
    }
  }

  // Uninitialized, and aligned for any vector.
  template <class T>
  T* take(int64_t count) {
    if (taken_ == buffers_.size()) buffers_.emplace_back();
    Buffer& buffer = buffers_[taken_++];
    if (const size_t bytes = count * sizeof(T); bytes > buffer.bytes) {
      buffer.lines.reset(new Line[(bytes + sizeof(Line) - 1) / sizeof(Line)]);
      buffer.bytes = bytes;
    }
    return reinterpret_cast<T*>(buffer.lines.get());
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kMostKept = 0;  // a reused, larger buffer would hide an overrun
#else
  static constexpr size_t kMostKept = 1 << 20;
#endif
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  struct Buffer {
    std::unique_ptr<Line[]> lines;
    size_t bytes = 0;
  };
  static std::vector<Buffer>& of_this_thread() {
    thread_local std::vector<Buffer> buffers;
    return buffers;
  }

  std::vector<Buffer>& buffers_ = of_this_thread();
  size_t taken_ = 0;
};

}  // namespace bnnjax
