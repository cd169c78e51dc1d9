// Where the parameters of ranks on threads lie, and how the ranks reach them.
#pragma once

#include "support/target.h"
#include "support/thread_ranks.h"

namespace halfstep::test {

struct Site {
  Target target;
  ThreadRank::Copy queue_copy{};
  ThreadRank::Order order_streams{};

  [[nodiscard]] std::vector<Rank> ranks(int count) const {
    std::vector<Rank> made = thread_ranks(count);
    for (const Rank& rank : made) {
      rank->queue_copy = queue_copy;
      rank->order_streams = order_streams;
    }
    return made;
  }
};

inline std::ostream& operator<<(std::ostream& out, const Site& site) {
  return out << site.target.name << (site.queue_copy ? "_reached" : "");
}

/// The host and, if there is one, a GPU. The last of them is one that the communicator reaches.
std::vector<Site> sites();

/// Its helpers may be used from any rank's thread.
class Threads : public testing::TestWithParam<Site> {
 protected:
  static const Target& target() { return GetParam().target; }

  static void run(int count, const std::function<void(const Rank&)>& body) {
    run_ranks(GetParam().ranks(count), body);
  }

  /// Its weights are ones.
  static Param param(std::string name, const Values& gradient, DType dtype = DType::float32) {
    const Sizes shape{std::ssize(gradient)};
    Param made{std::move(name), {target(), dtype, shape}, {target(), dtype, shape}};
    made.weight.fill(1);
    made.gradient.upload(gradient);
    return made;
  }

  static Optimizer build(std::vector<Group> groups, Options options = {.loss_scale = 1.0}) {
    if (target().tweak) target().tweak(options);
    return Optimizer(std::move(groups), std::move(options));
  }

  static Report step(Optimizer& optimizer) {
    std::ignore = optimizer.begin_backward();
    optimizer.step();
    return optimizer.report().value();
  }

  /// What the next step throws, once as many have followed as errors come late.
  template <class E>
  static std::string error_of_step(Optimizer& optimizer) {
    return error_from<E>([&] {
      for (int t = 0; t <= target().lag; ++t) optimizer.step();
    });
  }
};

/// Part of a tensor of one dimension.
inline Placement slice(std::int64_t size, std::int64_t begin, std::int64_t end) {
  return {.global_shape = Sizes{size}, .indices = {{{begin, end}}}};
}

}  // namespace halfstep::test
