// Decides when which gradients are sent, so that all ranks make the same calls.
//
// A backward pass is a round: a header, then every bucket of a shared schedule. A gradient that is
// not ready by the round's end goes as zeros. The step sends a header too. If that meets a round's,
// this rank has run fewer passes, and joins in with zeros. Once all headers are the step's, they
// tell which gradients exist, and which some rank has still to send.
#pragma once

#include <optional>
#include <utility>

#include "comm/collectives.h"
#include "zero/reducer.h"

namespace halfstep::zero {

class Rounds {
 public:
  Rounds(const Sharing& sharing, Entries entries, Tools& tools);

  /// Backward is done with this gradient. Sends the buckets that are thus due.
  void ready(Entries entries, std::size_t parameter, int threads);
  /// The gradient was set or cleared outside a round.
  void changed(std::size_t parameter);
  void end_round(Entries entries, int threads);
  /// Collective. Completes the means, and returns the parameters that have one. A rank with a
  /// `failure` only lets the others know; one that finds a failure sets it.
  std::vector<std::size_t> settle(Entries entries, int threads, std::optional<Failure>& failure);
  /// Takes in all that is on its way.
  void finish(int threads);
  /// Forgets all that was sent.
  void reset(int threads);

  /// At stage 2, the parameters whose gradients have been sent, and must now be cleared.
  std::vector<std::size_t> take_sent() { return std::exchange(sent_, {}); }
  /// Whether the means hold gradients of this rank's that exist nowhere else.
  [[nodiscard]] bool holds_gradients() const;
  [[nodiscard]] Reducer& reducer() { return reducer_; }
  [[nodiscard]] const Reducer& reducer() const { return reducer_; }

 private:
  struct Track {
    bool ready = false;        // In this round.
    bool announced = false;    // In any round since the reset.
    bool contributed = false;  // The mean holds a gradient of this rank's.
    bool unsent = true;        // The mean lacks the present gradient, if there is one.
  };
  struct Talk {
    std::size_t slot_bytes = 0;
    Device device;
    std::shared_ptr<void> in_round;  // Slots whose own says so for good.
    std::shared_ptr<void> at_step;
    std::unique_ptr<Parcel> parcel;
    bool sets_differ = false;
  };
  /// What all ranks' headers come to, for each parameter of a circle.
  struct Tally {
    std::string any;
    std::string all;
  };

  void schedule(std::span<const std::size_t> order);
  void say(int circle, const std::shared_ptr<void>& slots);
  void advance(Entries entries, bool to_end, int threads);
  void send(Entries entries, const Bucket& bucket, bool in_round, int threads);
  [[nodiscard]] std::string header(Entries entries, const Circle& circle, bool failed) const;
  std::vector<Tally> meet(Entries entries, bool failed, int threads);
  void learn(const Circle& circle, const Tally& tally);

  const Sharing& sharing_;
  Tools& tools_;
  Reducer reducer_;
  std::vector<Track> tracks_;
  std::vector<Talk> talks_;
  std::vector<std::size_t> sent_;

  std::vector<Bucket> buckets_;
  bool in_round_ = false;
  std::size_t next_bucket_ = 0;
  std::size_t next_parameter_ = 0;  // Those before it in that bucket are ready.

  std::vector<std::size_t> arrivals_;
  std::string scheduled_;  // Which were announced when the schedule was learnt.
  std::string last_announced_;
};

}  // namespace halfstep::zero
