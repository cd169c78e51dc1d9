#include "offload/worker.h"

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <tuple>

namespace halfstep::offload {

struct Worker::Thread {
  void push(std::packaged_task<void()> task) {
    {
      const std::scoped_lock lock(mutex);
      tasks.push_back(std::move(task));
    }
    posted.notify_one();
  }

  /// An empty task ends the thread.
  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      posted.wait(lock, [this] { return !tasks.empty(); });
      std::packaged_task<void()> task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      if (!task.valid()) return;
      task();
    }
  }

  std::mutex mutex;
  std::condition_variable posted;
  std::deque<std::packaged_task<void()>> tasks;
  pid_t owner = getpid();
  std::thread thread{[this] { serve(); }};
};

Worker::Worker() = default;

Worker::~Worker() {
  if (!thread_) return;
  if (thread_->owner != getpid()) {   // A forked child has no thread to wait for.
    std::ignore = thread_.release();  // NOLINT(bugprone-unused-return-value)
    return;
  }
  thread_->push({});
  thread_->thread.join();
}

std::future<void> Worker::post(std::function<void()> task) {
  if (!thread_) thread_ = std::make_unique<Thread>();
  std::packaged_task<void()> packaged(std::move(task));
  auto done = packaged.get_future();
  thread_->push(std::move(packaged));
  return done;
}

}  // namespace halfstep::offload
