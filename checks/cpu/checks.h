// Each check runs one random problem, and returns whether its results are right.
#pragma once

#include "kernels.h"

namespace bnnjax {

constexpr uint32_t kUnwritten = 0xDEADBEEF;

bool check_attention(const Kernels&);
bool check_binarize(const Kernels&);
bool check_dense(const Kernels&);
bool check_gradient(const Kernels&);
bool check_product(const Kernels&);
bool check_search(const Kernels&);
bool check_softmax_attention(const Kernels&);
bool check_stack(const Kernels&);
bool check_transposed(const Kernels&);

}  // namespace bnnjax
