// The header that data-parallel ranks exchange before averaging: each rank's request, and which
// gradients it has. Every exchange starts with one, so no call can pair with one of another kind.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "core/portable.h"

namespace halfstep {

struct Request {
  enum class Kind : u32 {
    nothing,   ///< The rank is querying another data-parallel group.
    backward,  ///< ZeRO's buckets follow.
    step,
    arrival,  ///< Wait for the other ranks to get this far.
    norms,    ///< Get the norm of each mean gradient.
    read,     ///< Get one whole mean gradient.
    edit,     ///< Like `read`, to replace every rank's own gradient.
  };

  Kind kind = Kind::nothing;
  u32 place = 0;  ///< The parameter's index in the data-parallel group's list.
  double norm_type = 0;

  bool operator==(const Request&) const = default;
};

/// A rank's backward passes since its last exchange.
struct NewPasses {
  u16 all = 0;
  u16 discards = 0;  ///< How often all gradients were discarded meanwhile.
  u16 since_discard = 0;
  u16 is_leftover = 0;  ///< The rank's gradients are still those that the last step used.
};

struct Status {
  Request request{};
  u32 failed = 0;
  u32 passes = 0;  ///< Backward passes since the last step.
  NewPasses new_passes{};
  u64 edits = 0;  ///< A hash of the factors and drops that the rank's gradients have had.
};

/// The part of this rank's gradient that is mixed with other ranks': at ZeRO stage 2, or once a
/// query has averaged it in place.
struct SentGradient {
  u64 history = 0;      ///< A hash of the gradient's edits, and of when they came.
  bool exists = false;  ///< That part exists only in the shards of the mean.
  bool lost = false;    ///< The mean was abandoned, and this gradient has not been dropped since.
};

/// Each rank's Status, and then a byte for each parameter of the data-parallel group.
class Headers {
 public:
  static std::string encode(const Status& status, std::string_view flags) {
    return std::string(reinterpret_cast<const char*>(&status), sizeof status).append(flags);
  }

  Headers() = default;
  explicit Headers(std::vector<std::string> slots) : slots_(std::move(slots)) {}

  // Inlined, it makes GCC 12 warn of a bad free that cannot happen.
  [[nodiscard, gnu::noinline]] std::vector<Status> statuses() const {
    std::vector<Status> all(ranks());
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      std::memcpy(&all[rank], slots_[rank].data(), sizeof(Status));
    }
    return all;
  }
  [[nodiscard]] std::size_t ranks() const { return slots_.size(); }
  [[nodiscard]] char flags(std::size_t rank, std::size_t place) const {
    return slots_[rank].at(sizeof(Status) + place);
  }
  /// How many ranks have set `flag` for the parameter.
  [[nodiscard]] std::size_t count(std::size_t place, char flag) const {
    std::size_t found = 0;
    for (std::size_t rank = 0; rank < ranks(); ++rank) found += (flags(rank, place) & flag) != 0;
    return found;
  }

 private:
  std::vector<std::string> slots_;
};

}  // namespace halfstep
