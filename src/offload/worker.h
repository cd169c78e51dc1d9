// A thread that runs tasks in order. It lasts, so that OpenMP keeps the team that it has started.
#pragma once

#include <functional>
#include <future>
#include <memory>

namespace halfstep::offload {

class Worker {
 public:
  Worker();
  /// Waits for all tasks.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// The first call starts the thread.
  std::future<void> post(std::function<void()> task);

 private:
  struct Thread;
  std::unique_ptr<Thread> thread_;
};

}  // namespace halfstep::offload
