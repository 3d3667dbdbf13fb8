// Each worker has a contiguous range of tasks, for locality, and then takes from the others'.
//
// The caller works too, and waits only for tasks that a running thread has claimed. So a busy pool
// cannot deadlock it, and a worker that wakes late finds nothing to do and delays no one.
#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <exception>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

namespace bnnjax {
namespace {

constexpr double kStepsPerWake = 7e3;  // measured: waking a thread costs its waker some 7 us

struct alignas(64) Range {
  std::atomic<int64_t> next;
  int64_t end;
};

struct Job {
  std::vector<Range> ranges;
  const std::function<void(const NextTask&)>* work;  // valid while some task is unfinished
  std::atomic<int64_t> unfinished;
  std::atomic<bool> failed{false};
  std::exception_ptr failure;  // the first one

  // Call this while handling an exception. Tasks that have not begun are then dropped.
  void fail() {
    if (!failed.exchange(true)) failure = std::current_exception();
  }

  void join(size_t worker) {
    size_t emptied = 0;
    int64_t claimed = 0;
    const auto claim = [&]() -> int64_t {
      for (; emptied < ranges.size(); ++emptied) {
        Range& range = ranges[(worker + emptied) % ranges.size()];
        const int64_t task = range.next.fetch_add(1, std::memory_order_relaxed);
        if (task < range.end) return ++claimed, task;
      }
      return -1;
    };
    int64_t first = claim();
    if (first < 0) return;
    try {
      if (!failed) (*work)([&] { return first >= 0 ? std::exchange(first, -1) : claim(); });
    } catch (...) {
      fail();
    }
    while (claim() >= 0) continue;
    unfinished.fetch_sub(claimed, std::memory_order_release);
  }
};

}  // namespace

// The caller wakes n workers one by one, so the time is n * wake + steps / n.
int Threads::worth_using(double steps) const {
  return int(std::clamp<double>(std::sqrt(steps / kStepsPerWake), 1, std::max(count, 1)));
}

void share(const Threads& threads, int workers, int64_t tasks,
           const std::function<void(const NextTask&)>& work) {
  workers = int(std::min<int64_t>(workers, tasks));
  if (workers <= 1) {
    int64_t next = 0;
    return work([&] { return next < tasks ? next++ : -1; });
  }
  const auto job = std::make_shared<Job>();
  job->ranges = std::vector<Range>(workers);
  for (int i = 0; i < workers; ++i) {
    job->ranges[i].next = tasks * i / workers;
    job->ranges[i].end = tasks * (i + 1) / workers;
  }
  job->work = &work;
  job->unfinished = tasks;
  try {
    for (int i = 1; i < workers; ++i) threads.schedule([job, i] { job->join(i); });
  } catch (...) {
    job->fail();  // workers that have begun still use `work`, so wait for them before throwing
  }
  job->join(0);
  // Sleeping would cost more than the last task takes.
  while (job->unfinished.load(std::memory_order_acquire) > 0) std::this_thread::yield();
  if (job->failure) std::rethrow_exception(job->failure);
}

}  // namespace bnnjax
