// Interfaces for averaging gradients over a data-parallel group and for sharding optimizer state.
// The base classes are the single-rank case; AllReduceSync and ZeroSync are the others.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "step/stand_ins.h"
#include "zero/header.h"
#include "zero/shard_plan.h"

namespace halfstep {

/// Which ranks keep which elements' state. A non-const call that names a parameter is collective
/// over that parameter's data-parallel group.
class Sharding {
 public:
  virtual ~Sharding() = default;

  [[nodiscard]] virtual bool is_sharded() const { return false; }
  /// Sets each sharded parameter's range, and whether this rank counts it in the norm.
  virtual void assign(Parameters& /*parameters*/) const {}
  [[nodiscard]] virtual std::optional<Range> shard(std::size_t /*parameter*/) const { return {}; }
  [[nodiscard]] virtual std::vector<Shard> owners(std::size_t /*parameter*/) const { return {}; }
  [[nodiscard]] virtual std::optional<u64> signature(Entries /*entries*/) const { return {}; }

  /// Starts the all-gather of these weights' shards. `before_sending` may be empty.
  virtual void start_gather(Entries /*entries*/, Indices /*parameters*/,
                            const BeforeSending& /*before_sending*/, int /*threads*/) {}
  /// Waits for the all-gather of one weight, or of all. Not collective.
  virtual void wait(std::optional<std::size_t> /*parameter*/) {}
  /// Waits for all weights, and for the GPU's stream.
  virtual void finish() {}

  /// Whether `holds` is true on all ranks. Throws ArgumentError unless all name the same parameter.
  virtual bool on_all_ranks(std::size_t /*parameter*/, bool holds) { return holds; }
  /// Gathers the shards of one state tensor. Each of its elements covers `per` parameter elements.
  virtual Tensor whole_of(const Entry& /*entry*/, std::size_t /*parameter*/, const Tensor& own,
                          i64 /*per*/) {
    return own;
  }
  /// Turns the norms of this rank's shards into the norms of the whole parameters.
  virtual void join_norms(std::size_t /*data_group*/, std::span<double> /*norms*/, double /*p*/) {}
};

class GradientSync {
 public:
  explicit GradientSync(std::vector<DataGroup> groups = {}) : data_groups_(std::move(groups)) {}
  virtual ~GradientSync() = default;

  [[nodiscard]] std::span<const DataGroup> data_groups() const { return data_groups_; }
  [[nodiscard]] virtual Sharding& sharding() { return unsharded_; }
  virtual void set_stream(void* /*stream*/) {}
  virtual void add_memory(MemoryUse& /*use*/) const {}
  /// Frees the device memory that holds nothing between steps. It is allocated again when needed.
  virtual void release_buffers() {}

  // Backward-pass hooks. See the Optimizer methods of the same names.

  virtual void gradient_changed(std::size_t /*parameter*/) {}
  virtual void gradient_ready(Parameters& /*all*/, std::size_t /*parameter*/,
                              const std::shared_ptr<void>& /*owner*/, int /*threads*/) {}
  virtual std::vector<std::size_t> end_backward(Parameters& /*all*/, Indices /*missing*/,
                                                int /*threads*/) {
    return {};
  }
  virtual void edit_sent(Parameters& /*all*/, std::size_t /*parameter*/,
                         std::optional<double> /*factor*/) {}
  virtual std::vector<std::size_t> take_sent(const Parameters& /*all*/) { return {}; }
  [[nodiscard]] virtual SentGradient sent(std::size_t /*parameter*/) const { return {}; }
  [[nodiscard]] virtual bool holds_gradients() const { return false; }

  // The calls of GradientExchange. `data_group` is an index into `data_groups()`.

  /// Throws StepError for a gradient that cannot be sent.
  virtual void check(Entries /*entries*/) const {}
  /// Exchanges and returns headers. Collective over each data-parallel group that has a status.
  virtual std::vector<Headers> meet(const SyncScope& /*scope*/,
                                    std::span<const std::optional<Status>> /*own*/) {
    return {};
  }
  /// Whether any rank has a gradient at `place` in the group's parameter list.
  [[nodiscard]] virtual bool is_present(const Headers& /*headers*/, std::size_t /*place*/) const {
    return false;
  }
  /// Collective and idempotent. Averages the gradients at `places` in the group's parameter list.
  /// The gradients of `resent` have changed on all ranks since the headers.
  virtual void average(const SyncScope& /*scope*/, std::size_t /*data_group*/,
                       const Headers& /*headers*/, Indices /*places*/, Indices /*resent*/) {}
  /// Collective, once a step has all of the group's means. Null `headers` mean averaging failed.
  virtual void close(std::size_t /*data_group*/, const Headers* /*headers*/, int /*threads*/) {}
  /// After a step's exchange, the caller may write to its gradients without telling the optimizer.
  virtual void end_exchange(Parameters& /*all*/, bool /*for_step*/) {}

  /// The NaN and inf counts of the gradients this rank sent, if the means hide their origin.
  virtual std::vector<math::Faults> sent_faults() { return {}; }
  /// Collective, at a step that is skipped for them. Completes the result of `sent_faults`.
  virtual void trace_faults(std::span<math::Faults> /*sent*/) {}
  /// See Work::measured. Valid until the next call of any method.
  virtual std::span<const math::Totals* const> measured(Entries /*entries*/) { return {}; }
  virtual void end_step(int /*threads*/) {}

 private:
  std::vector<DataGroup> data_groups_;
  Sharding unsharded_;
};

std::unique_ptr<GradientSync> make_all_reduce_sync(std::vector<DataGroup> data_groups);
/// `plan` must have a shard group.
std::unique_ptr<GradientSync> make_zero_sync(zero::ShardPlan plan, Entries entries,
                                             const Options& options, void* stream);

}  // namespace halfstep
