// The model of a device: a stream is a thread that works through a queue.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cuda_runtime_api.h>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

using Task = std::function<void()>;
class Stream;

struct Graph {
  std::vector<Task> tasks;
  std::vector<Stream *> streams; // Those that have joined its capture.
  std::atomic<bool> spoiled{false};
};

class Stream {
public:
  std::atomic<Graph *> capture{nullptr}; // While it is set, tasks go into that graph.

  void push(Task task) {
    if (Graph *graph = capture) {
      graph->tasks.push_back(std::move(task));
      return;
    }
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(task));
    if (pushed_++ == 0)
      std::thread([this] { work(); }).detach();
    changed_.notify_all();
  }

  bool isIdle() { return done_ == pushed_; }

  void synchronize() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this, last = pushed_.load()] { return done_ >= last; });
  }

private:
  void work() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [this] { return !queue_.empty(); });
      Task task = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
      done_++;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> queue_;
  std::atomic<long> pushed_{0}, done_{0};
};

Stream &streamOf(cudaStream_t handle);

inline long nowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
