// Shares tasks between the calling thread and a borrowed pool.
#pragma once

#include <cstdint>
#include <functional>

namespace bnnjax {

struct Threads {
  int count;
  std::function<void(std::function<void()>)> schedule;

  // How many are worth waking for this many vector steps, each of a few instructions.
  int worth_using(double steps) const;
};

// Gives a worker its next task, or -1 once there is none.
using NextTask = std::function<int64_t()>;

// Calls `work` on up to `workers` threads, and returns once all `tasks` are done. If `work` or
// the pool throws, that is rethrown once no thread runs `work` any more.
void share(const Threads&, int workers, int64_t tasks,
           const std::function<void(const NextTask&)>& work);

}  // namespace bnnjax
