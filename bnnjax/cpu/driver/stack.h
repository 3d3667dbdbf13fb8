// Products of one shape, whose operands have more axes in front. They broadcast as in NumPy.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "problem.h"

namespace bnnjax {

class Stack {
 public:
  explicit Stack(std::vector<int64_t> shape) : shape_(std::move(shape)) {}

  const std::vector<int64_t>& shape() const { return shape_; }

  int64_t items() const {
    int64_t items = 1;
    for (const int64_t length : shape_) items *= length;
    return items;
  }

  // Sets `pointer`, a member of `first`, to an array whose leading axes have these lengths.
  template <class T>
  void bind(T*& pointer, void* array, const int64_t* lengths, int64_t item_bytes) {
    pointer = static_cast<T*>(array);
    if (shape_.empty()) return;
    members_.push_back(reinterpret_cast<char*>(&pointer) - reinterpret_cast<char*>(&first));
    strides_.resize(strides_.size() + shape_.size());
    auto stride = strides_.rbegin();
    for (size_t axis = shape_.size(); axis--; item_bytes *= lengths[axis]) {
      *stride++ = lengths[axis] == 1 ? 0 : item_bytes;
    }
  }

  Product item(int64_t index) const {
    Product item = first;
    for (size_t axis = shape_.size(); axis--; index /= shape_[axis]) {
      const int64_t place = index % shape_[axis];
      for (size_t i = 0; i < members_.size(); ++i) {
        char *const member = reinterpret_cast<char*>(&item) + members_[i], *pointer;
        std::memcpy(&pointer, member, sizeof pointer);
        pointer += place * strides_[i * shape_.size() + axis];
        std::memcpy(member, &pointer, sizeof pointer);
      }
    }
    return item;
  }

  Product first = {};

 private:
  std::vector<int64_t> shape_;
  std::vector<ptrdiff_t> members_;  // where each bound pointer lies in a Product
  std::vector<int64_t> strides_;    // [member][axis], in bytes
};

void run(const Stack&, const Kernels&, const Threads&);

}  // namespace bnnjax
