// What this rank holds, as parts of named tensors. Saving and loading both start from it.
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
  Part uncut{};  ///< The part before ZeRO cut it.
  ElementView value{};
  std::optional<std::size_t> parameter{};
  Ranges box{};  ///< Of the local tensor, which `value` views. Empty for all of it.
};

/// A portion's elements of its parameter's state.
struct PartState {
  ElementView step;
  std::vector<ElementView> moments;
  std::optional<ElementView> extra;
  std::vector<ElementView> scales{};  ///< Of 8-bit moments, from the first element's group on.
  i64 phase = 0;                      ///< That element's place in its group.
};

/// It waits for the optimizer's work first. Throws ArgumentError.
std::vector<LocalPart> local_parts_of(const Contents& contents);
std::optional<PartState> state_of(const LocalPart& local_part, const Contents& contents);
std::shared_ptr<Communicator> ranks_of(const Contents& contents);
/// One thread where there is a GPU, whose link is the limit.
StagerPool stagers_for(const Contents& contents, const std::vector<LocalPart>& local_parts);

/// `name`, and which of several instances it is, counted in their order.
std::string instance_name(const std::string& name, std::size_t ordinal, std::size_t instances);

}  // namespace halfstep::checkpoint
