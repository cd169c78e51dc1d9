// A communicator that shows each exchange to `watch` before it starts.
#pragma once

#include <halfstep/communicator.h>

#include <functional>
#include <utility>

namespace halfstep::test {

class Watched final : public Communicator {
 public:
  explicit Watched(std::shared_ptr<Communicator> inner) : inner_(std::move(inner)) {}
  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  [[nodiscard]] bool reaches(Device device) const override { return inner_->reaches(device); }
  void all_gather(const Slots& slots) override { inner_->all_gather(slots); }
  void all_to_all(const Pieces& pieces) override { inner_->all_to_all(pieces); }
  std::unique_ptr<Pending> start_exchange(const Exchange& exchange,
                                          const std::shared_ptr<void>& memory) override {
    if (watch) watch(exchange);
    return inner_->start_exchange(exchange, memory);
  }

  std::function<void(const Exchange&)> watch;

 private:
  std::shared_ptr<Communicator> inner_;
};

}  // namespace halfstep::test
