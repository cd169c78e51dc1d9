#include "checkpoint/local_parts.h"

#include <algorithm>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "core/text.h"
#include "step/state_view.h"

namespace halfstep::checkpoint {
namespace {

/// Moves `data` on by `elements`, which may be negative: a shard is addressed like its whole.
TensorView shifted(TensorView view, i64 elements) {
  const auto address = reinterpret_cast<std::uintptr_t>(view.data) + elements * size_of(view.dtype);
  view.data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  return view;
}

TensorView narrowed(TensorView view, const Ranges& box) {
  if (box.empty()) return view;
  if (view.strides.empty()) view.strides = dense_strides(view.shape, row_major(box.size()));
  i64 start = 0;
  for (std::size_t d = 0; d < box.size(); ++d) {
    start += box[d].begin * view.strides[d];
    view.shape[d] = box[d].size();
  }
  return shifted(view, start);
}

void check(const LocalPart& local_part) {
  require(!local_part.name.empty() && local_part.name.size() <= kMostNameBytes, "A tensor in a ",
          "checkpoint needs a name of 1 to ", kMostNameBytes, " bytes, not '",
          shortened(local_part.name), "'.");
  require(!local_part.part.shape_known() || is_within_limits(local_part.part.shape), "'",
          local_part.name, "' has more than ", kMostDims, " dimensions or 2^48 elements.");
  const TensorView& view = local_part.value.view;
  const bool adjacent = !strided_layout(view, row_major(view.shape.size()), local_part.name);
  require(adjacent || size_of(view.dtype) > 1, "'", local_part.name,
          "' has elements of one byte, and must be contiguous.");
}

void add_parameter(const Entry& entry, Location location, std::vector<LocalPart>& local_parts) {
  Placement& placement = location.placement;
  if (placement.name.empty()) placement.name = entry.name;
  const i64 elements = entry.weight.elements();
  const Range held = location.elements.value_or(Range{0, elements});
  require(held.begin >= 0 && held.size() >= 0 && held.end <= elements, "The location of '",
          placement.name, "' has elements ", held.begin, " to ", held.end, ", of ", elements, ".");
  LocalPart local_part{.name = placement.name,
                       .instance = placement.instance,
                       .aliases = location.aliases,
                       .type = element_type(entry.weight.dtype),
                       .value = {entry.weight, held.begin},
                       .parameter = location.parameter,
                       .has_state = entry.state.has_value(),
                       .frozen = location.frozen && !entry.state,
                       .complex = location.complex};
  local_part.part = local_part.uncut =
      part_of(placement, location.elements ? TensorView{.shape = {held.size()}} : entry.weight);

  const auto& shape = entry.weight.shape;
  const Range own = entry.range();
  if (entry.order == row_major(shape.size()) || own.size() == 0 || own.size() == elements) {
    const i64 begin = std::clamp(own.begin, held.begin, held.end);
    const i64 end = std::clamp(own.end, begin, held.end);
    local_part.part = flat_range_of(local_part.uncut, {begin - held.begin, end - held.begin});
    local_part.value.first = begin;
    local_parts.push_back(std::move(local_part));
    return;
  }
  // A shard of a tensor that is not row-major is stored as a few boxes.
  for (const Ranges& box : boxes_of(shape, entry.order, own)) {
    const auto part = location.elements ? std::nullopt : box_of(local_part.uncut, shape, box);
    if (!part) {
      throw ArgumentError(
          cat("'", local_part.name, "' is not contiguous, and its shape ", shape,
              " is not that of its placement. Under ZeRO, it needs one of the two."));
    }
    local_part.part = *part;
    local_part.box = box;
    local_part.value.view = narrowed(entry.weight, box);
    local_parts.push_back(local_part);
  }
}

}  // namespace

LocalPart local_part_of(const NamedTensor& named) {
  const std::string& name = named.placement.name;
  if (named.hand_back) {
    require(named.kind == TensorKind::state, "'", name,
            "' is no state, and cannot be handed back.");
    return {.name = name,
            .instance = named.placement.instance,
            .kind = named.kind,
            .aliases = named.aliases,
            .type = element_type(DType::uint8),
            .hand_back = true};
  }
  const auto type =
      named.stored_as.empty() ? element_type(named.tensor.dtype) : element_type(named.stored_as);
  if (!type || type->size() != size_of(named.tensor.dtype)) {
    throw ArgumentError(cat("'", name, "' is ", named.tensor.dtype, ", and cannot be stored as '",
                            named.stored_as, "'."));
  }
  require(named.kind != TensorKind::parameter, "'", name, "' is not the optimizer's, so its kind ",
          "must be weight, buffer, state or extra.");
  require(!named.per_rank || named.kind == TensorKind::extra, "'", name,
          "' is no extra, and cannot be kept per rank.");
  TensorView view = named.tensor;
  view.dtype = type->carrier;
  const auto flaw = flaw_of(view, true);
  require(flaw.empty(), "'", name, "' ", flaw, ".");
  const Part part = part_of(named.placement, view);
  LocalPart local_part{.name = name,
                       .instance = named.placement.instance,
                       .kind = named.kind,
                       .per_rank = named.per_rank,
                       .aliases = named.aliases,
                       .type = *type,
                       .part = part,
                       .uncut = part,
                       .value = {view, 0},
                       .frozen = named.frozen && named.kind == TensorKind::weight,
                       .notes = named.notes};
  check(local_part);
  return local_part;
}

std::vector<LocalPart> local_parts_of(const Contents& contents) {
  std::vector<LocalPart> local_parts;
  if (contents.optimizer != nullptr) {
    const StateView view(*contents.optimizer);
    view.wait();
    std::vector<Location> locations = contents.locations;
    const auto& given = view.placements();
    for (std::size_t i = 0; contents.locations.empty() && i < contents.optimizer->size(); ++i) {
      locations.push_back({i, i < given.size() ? given[i] : Placement{}});
    }
    for (const Location& location : locations) {
      add_parameter(view.entry(location.parameter), location, local_parts);
    }
  }
  std::ranges::for_each(local_parts, check);
  for (const NamedTensor& named : contents.tensors) local_parts.push_back(local_part_of(named));
  return local_parts;
}

std::optional<PartState> state_of(const LocalPart& local_part, const Contents& contents) {
  if (!local_part.parameter) return std::nullopt;
  const Entry& entry = StateView(*contents.optimizer).entry(*local_part.parameter);
  if (!entry.state) return std::nullopt;
  const auto window_of = [&](const TensorView& held) {
    TensorView whole = shifted(held, -entry.range().begin);
    whole.shape = entry.weight.shape;
    whole.strides = dense_strides(whole.shape, entry.order);
    return ElementView{narrowed(whole, local_part.box), local_part.value.first};
  };
  const ParameterState& state = *entry.state;
  PartState windows{{state.step, 0}, {}, {}};
  for (const Tensor& moment : state.moments) windows.moments.push_back(window_of(moment));
  if (state.master) windows.extra = window_of(*state.master);
  if (state.average) windows.average = window_of(*state.average);
  if (state.scales.empty()) return windows;
  const i64 first = larger<i64>(local_part.value.first - entry.range().begin, 0);
  for (const Tensor& scales : state.scales)
    windows.scales.push_back({scales, first / math::kGroup});
  windows.phase = first % math::kGroup;
  return windows;
}

std::shared_ptr<Communicator> ranks_of(const Contents& contents) {
  if (contents.group) return contents.group;
  if (contents.optimizer == nullptr) return std::make_shared<Alone>();
  return StateView(*contents.optimizer).ranks();
}

StagerPool stagers_for(const Contents& contents, const std::vector<LocalPart>& local_parts) {
  const bool any_gpu = std::ranges::any_of(
      local_parts, [](const LocalPart& p) { return p.value.view.device.type != DeviceType::cpu; });
  return {any_gpu ? 1 : contents.threads, contents.stream};
}

std::string instance_name(const std::string& name, std::size_t ordinal, std::size_t instances) {
  return instances == 1 ? name : cat(name, "[", ordinal, " of ", instances, "]");
}

}  // namespace halfstep::checkpoint
