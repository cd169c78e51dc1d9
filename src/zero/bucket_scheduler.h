// Decides when which gradients are sent, so that all ranks make the same calls in one order.
//
// A backward pass is a round: a header, every bucket of a shared schedule, and a second header that
// says which gradients the rank lacks. A gradient that is not ready by the round's end goes as
// zeros. A round never waits for another rank for long.
//
// A step, or a query about the means, sends a header too. If it meets another rank's round header,
// this rank has run fewer passes, and joins in with zeros. Once no rank is in a round, the headers
// tell which gradients exist, and which some rank has still to send.
#pragma once

#include <deque>
#include <optional>
#include <utility>

#include "comm/collectives.h"
#include "zero/header_exchange.h"
#include "zero/held_gradients.h"
#include "zero/reducer.h"

namespace halfstep::zero {

class BucketScheduler {
 public:
  /// Headers use `ops`, on the caller's stream. Gradients use `side`.
  BucketScheduler(const ShardPlan& shard_plan, Entries entries, DeviceOps& ops, SideStream& side,
                  double norm_type);

  /// Marks a gradient as complete, and sends the buckets that are now due. With an `owner` of its
  /// memory, the gradient may be sent from where it lies.
  void ready(Entries entries, std::size_t parameter, std::shared_ptr<void> owner, int threads);
  /// Notes that the gradient was set or cleared outside a round.
  void changed(std::size_t parameter);
  /// Returns those of the `missing` gradients that all other ranks are known to lack too.
  std::vector<std::size_t> end_round(Entries entries, Indices missing, int threads);

  /// Throws StepError for a gradient that cannot be sent.
  void check(Entries entries) const;
  /// Exchanges and returns headers. Collective over each shard group that has a status.
  std::vector<Headers> meet(Entries entries, std::span<const std::optional<Status>> own,
                            int threads);
  /// Whether any rank has a gradient at `place` in its shard group's list.
  static bool is_present(const Headers& headers, std::size_t place);
  /// Collective over the shard group. Completes the means at `places` in its list, and returns the
  /// parameters that have one. `resent` gradients have changed on all ranks since the headers.
  std::vector<std::size_t> complete(Entries entries, int shard_group, const Headers& headers,
                                    Indices places, Indices resent, int threads);
  /// Collective over the shard group, at a step. Adapts the schedule to the gradients' order.
  void end_meeting(int shard_group, const Headers& headers);
  /// Ends all messages in flight, so that the scheduler can be destroyed.
  void finish(int threads);
  /// Forgets all that was sent, and starts the next step.
  void reset(int threads);

  // At stage 2, gradients that have been sent exist only in the means, mixed with other ranks'. A
  // rank can change only its own shard of those, so all must do the same between the same rounds.

  /// The parameters whose gradients have been sent, and must now be cleared.
  std::vector<std::size_t> take_sent() { return std::exchange(sent_, {}); }
  /// Call before the caller frees gradients that it has not lent.
  void release_unowned() { held_.release_unowned(); }
  /// Multiplies what was sent of a gradient, or drops it if there is no factor.
  void edit_sent(Entries entries, std::size_t parameter, std::optional<double> factor, int threads);
  /// Drops the means after the ranks' histories diverged, and marks their gradients as lost.
  void abandon(int shard_group, int threads);
  [[nodiscard]] SentGradient sent(std::size_t parameter) const;
  [[nodiscard]] bool holds_gradients() const;

  [[nodiscard]] Reducer& reducer() { return reducer_; }
  [[nodiscard]] const Reducer& reducer() const { return reducer_; }

 private:
  struct Track {
    bool ready = false;        // Ready in this round.
    bool announced = false;    // Ready in any round since the reset.
    bool contributed = false;  // The mean holds a gradient of this rank's.
    bool unsent = true;        // The mean lacks the present gradient, if there is one.
    bool sets_differ = false;  // The mean covers only this rank's set so far.
    bool lost = false;
    u64 sends = 0;  // Sends since the reset; equal on all ranks.
    u64 history = 0;
    std::shared_ptr<void> owner{};  // Holds the memory of a gradient that is ready.
  };

  /// Also allocates the means of these parameters.
  std::vector<Bucket> make_buckets(Indices order);
  void learn(const ShardGroup& shard_group, const Headers& headers);
  void advance(Entries entries, bool to_end, int threads);
  void send(Entries entries, const Bucket& bucket, bool in_round, int threads);
  [[nodiscard]] std::string flags(Entries entries, const ShardGroup& shard_group) const;

  const ShardPlan& shard_plan_;
  SideStream& side_;
  HeldGradients held_;
  AdaptiveTimeout timeout_;
  Reducer reducer_;
  std::vector<Track> tracks_;
  std::deque<HeaderExchange> exchanges_;  // One per shard group.
  std::vector<std::size_t> sent_;

  std::vector<Bucket> buckets_;
  bool in_round_ = false;
  std::size_t next_bucket_ = 0;
  std::size_t next_parameter_ = 0;  // Earlier parameters of the next bucket are ready.

  std::vector<std::size_t> arrivals_;
  std::string scheduled_;  // The parameters announced when the schedule was learnt.
  std::string last_announced_;
};

}  // namespace halfstep::zero
