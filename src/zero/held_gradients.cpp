#include "zero/held_gradients.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace halfstep::zero {

void HeldGradients::hold(Marker packed, std::vector<std::shared_ptr<void>> owners) {
  if (packed && !owners.empty()) buckets_.push_back({std::move(packed), std::move(owners)});
}

void HeldGradients::release(std::size_t kept) {
  if (buckets_.size() <= kept) return;
  const auto end = buckets_.end() - static_cast<std::ptrdiff_t>(kept);
  side_.make_caller_wait(std::prev(end)->packed);
  buckets_.erase(buckets_.begin(), end);
}

void HeldGradients::release_unowned() {
  const auto newest = std::find_if(buckets_.rbegin(), buckets_.rend(), [](const Held& held) {
    return std::ranges::any_of(held.owners, std::logical_not());
  });
  release(newest - buckets_.rbegin());
}

}  // namespace halfstep::zero
