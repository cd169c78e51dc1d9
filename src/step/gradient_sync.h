// How gradients become their mean over a data group, and who then keeps which state. The base
// classes are the local case. AllReduceSync and ZeroSync are the other two.
#pragma once

#include <optional>
#include <vector>

#include "step/stand_ins.h"
#include "zero/header.h"
#include "zero/shard_plan.h"

namespace halfstep {

using Indices = std::span<const std::size_t>;

/// Which ranks keep which elements' state. A call that names a parameter is collective over its
/// data group if it is not const.
class Sharding {
 public:
  virtual ~Sharding() = default;

  [[nodiscard]] virtual bool is_sharded() const { return false; }
  /// Tells a sharded parameter its range, and whether this rank counts it in the norm.
  virtual void assign(Parameters& /*parameters*/) const {}
  [[nodiscard]] virtual std::optional<Range> shard(std::size_t /*parameter*/) const { return {}; }
  [[nodiscard]] virtual std::vector<Shard> owners(std::size_t /*parameter*/) const { return {}; }
  [[nodiscard]] virtual std::optional<u64> signature(Entries /*entries*/) const { return {}; }

  /// Starts to bring every rank the others' shards of these weights.
  virtual void start_gather(Entries /*entries*/, Indices /*parameters*/, int /*threads*/) {}
  /// Waits for one weight that is being gathered, or for all. It is local.
  virtual void wait(std::optional<std::size_t> /*parameter*/) {}
  /// The same, and also for the GPU's stream.
  virtual void finish() {}

  /// Whether `holds` on all ranks. Throws ArgumentError unless all name the same parameter.
  virtual bool on_all_ranks(std::size_t /*parameter*/, bool holds) { return holds; }
  /// All ranks' arrays of state as one. Each element stands for `per` of the parameter's.
  virtual Tensor whole_of(const Entry& /*entry*/, std::size_t /*parameter*/, const Tensor& own,
                          i64 /*per*/) {
    return own;
  }
  /// Turns the norms of this rank's shards of a data group's parameters into those of the wholes.
  virtual void join_norms(std::size_t /*data_group*/, std::span<double> /*norms*/, double /*p*/) {}
};

/// What an exchange of gradients works on.
struct SyncScope {
  Parameters& parameters;
  DeviceContext& device;
  StandIns& stand_ins;
  int threads;
};

/// The part of this rank's gradient that exists only in the mean, as at ZeRO stage 2.
struct SentGradient {
  u64 history = 0;  ///< A hash of its edits, and of when they came.
  bool exists = false;
  bool lost = false;  ///< The mean was abandoned, and this gradient has not been dropped since.
};

class GradientSync {
 public:
  virtual ~GradientSync() = default;

  [[nodiscard]] virtual std::vector<const DataGroup*> data_groups() const { return {}; }
  [[nodiscard]] virtual Sharding& sharding() { return unsharded_; }
  virtual void set_stream(void* /*stream*/) {}
  virtual void add_memory(MemoryUse& /*use*/) const {}

  // During backward. Optimizer's calls of these names say what they do.

  virtual void gradient_changed(std::size_t /*parameter*/) {}
  virtual void gradient_ready(Parameters& /*all*/, std::size_t /*parameter*/, int /*threads*/) {}
  virtual std::vector<std::size_t> end_backward(Parameters& /*all*/, Indices /*missing*/,
                                                int /*threads*/) {
    return {};
  }
  virtual void edit_sent(Parameters& /*all*/, std::size_t /*parameter*/,
                         std::optional<double> /*factor*/) {}
  virtual std::vector<std::size_t> take_sent(const Parameters& /*all*/) { return {}; }
  [[nodiscard]] virtual SentGradient sent(std::size_t /*parameter*/) const { return {}; }
  [[nodiscard]] virtual bool holds_gradients() const { return false; }

  // For a GradientExchange. A data group goes by its place in `data_groups`.

  /// Throws StepError for a gradient that cannot be sent.
  virtual void check(Entries /*entries*/) const {}
  /// Collective over each data group that has a status, whose headers it returns.
  virtual std::vector<Headers> meet(const SyncScope& /*scope*/,
                                    std::span<const std::optional<Status>> /*own*/) {
    return {};
  }
  /// Collective. Gives the entries at `places` in the data group's list their means. Doing so twice
  /// does no harm. The gradients of `resent` have changed on all ranks since the headers.
  virtual void average(const SyncScope& /*scope*/, std::size_t /*data_group*/,
                       const Headers& /*headers*/, Indices /*places*/, Indices /*resent*/) {}
  /// Collective, once a step has all means of the data group. Null `headers` say that it cannot.
  virtual void close(std::size_t /*data_group*/, const Headers* /*headers*/, int /*threads*/) {}
  /// After `for_step`, the caller may write to its gradients without a word.
  virtual void end_exchange(Parameters& /*all*/, bool /*for_step*/) {}

  // At the end of a step.

  /// The NaNs and infinities that this rank has sent, if the means hide whose they were.
  virtual std::vector<math::Faults> sent_faults() { return {}; }
  virtual void end_step(int /*threads*/) {}

 private:
  Sharding unsharded_;
};

}  // namespace halfstep
