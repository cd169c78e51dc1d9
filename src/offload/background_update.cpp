#include "offload/background_update.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace halfstep::offload {
namespace {

constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();

}  // namespace

const std::vector<std::size_t>& BackgroundUpdate::order(std::size_t segments) {
  if (order_.size() != segments) {
    order_.resize(segments);
    std::iota(order_.begin(), order_.end(), 0);
  } else if (next_turn_ > 0) {
    std::ranges::stable_sort(order_, {}, [this](std::size_t segment) { return turns_[segment]; });
  }
  turns_.assign(segments, kNever);
  next_turn_ = 0;
  return order_;
}

void BackgroundUpdate::start(const Pass& pass, std::function<void()> update) {
  missing_.assign(order_.size(), 0);
  for (std::size_t s = 0; s < pass.segments.size(); ++s)
    missing_[pass.stats[s]] = pass.segments[s].count;
  has_ended_ = false;
  ended_ = worker_.post([this, update = std::move(update)] {
    update();
    const std::scoped_lock lock(mutex_);
    has_ended_ = true;
    landed_.notify_all();
  });
}

void BackgroundUpdate::land(const Pass& batch) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t s = 0; s < batch.segments.size(); ++s)
    missing_[batch.stats[s]] -= batch.segments[s].count;
  landed_.notify_all();
}

void BackgroundUpdate::wait(std::optional<std::size_t> segment) {
  const bool is_known = segment && *segment < turns_.size();
  if (is_known && turns_[*segment] == kNever) turns_[*segment] = next_turn_++;
  if (!is_running()) return;
  if (is_known) {
    std::unique_lock lock(mutex_);
    const auto is_there = [&] { return has_ended_ || missing_[*segment] == 0; };
    landed_.wait(lock, is_there);
    if (!has_ended_) return;
  }
  ended_.get();
}

}  // namespace halfstep::offload
