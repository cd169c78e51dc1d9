// This rank's tensors, as parts of named tensors. Saving and loading both start from these.
#pragma once

#include <halfstep/checkpoint.h>

#include "checkpoint/elements.h"
#include "checkpoint/host_stager.h"
#include "layout/part.h"

namespace halfstep::checkpoint {

struct LocalPart {
  std::string name;
  i64 instance = 0;
  TensorKind kind = TensorKind::parameter;
  bool per_rank = false;
  std::vector<std::string> aliases{};
  ElementType type{};
  Part part{};
  Part uncut{};  ///< The part before ZeRO sharded it.
  ElementView value{};
  std::optional<std::size_t> parameter{};
  Ranges box{};  ///< The box of the local tensor that `value` views. Empty for all of it.
  bool has_state = false;
  bool frozen = false;
  bool complex = false;
  bool hand_back = false;
  std::string notes{};
};

/// The elements of a parameter's state that belong to one local part.
struct PartState {
  ElementView step;
  std::vector<ElementView> moments;
  std::optional<ElementView> extra;
  std::vector<ElementView> scales{};  ///< 8-bit scales, from the first element's group on.
  i64 phase = 0;                      ///< The first element's place in its group.
  std::optional<ElementView> average{};
};

/// Waits for the optimizer's work, then lists this rank's parts. Throws ArgumentError.
std::vector<LocalPart> local_parts_of(const Contents& contents);
LocalPart local_part_of(const NamedTensor& named);
std::optional<PartState> state_of(const LocalPart& local_part, const Contents& contents);
std::shared_ptr<Communicator> ranks_of(const Contents& contents);
/// Uses one thread if any part is on a GPU, since the bus is then the bottleneck.
StagerPool stagers_for(const Contents& contents, const std::vector<LocalPart>& local_parts);

/// `name`, with the instance's ordinal appended if there are several instances.
std::string instance_name(const std::string& name, std::size_t ordinal, std::size_t instances);

}  // namespace halfstep::checkpoint
