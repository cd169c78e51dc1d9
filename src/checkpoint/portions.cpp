#include "checkpoint/portions.h"

#include <algorithm>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "core/text.h"
#include "step/stepper.h"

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

void check(const Portion& portion) {
  require(!portion.name.empty() && portion.name.size() <= kMostNameBytes, "A tensor in a ",
          "checkpoint needs a name of 1 to ", kMostNameBytes, " bytes, not '",
          shortened(portion.name), "'.");
  require(!portion.part.shape_known() || is_within_limits(portion.part.shape), "'", portion.name,
          "' has more than ", kMostDims, " dimensions or 2^48 elements.");
  const TensorView& view = portion.value.view;
  const bool adjacent = !walk_in_order(view, row_major(view.shape.size()), portion.name);
  require(adjacent || size_of(view.dtype) > 1, "'", portion.name,
          "' has elements of one byte, and must be contiguous.");
}

void add_parameter(const Entry& entry, Location location, std::vector<Portion>& portions) {
  Placement& placement = location.placement;
  if (placement.name.empty()) placement.name = entry.name;
  const i64 elements = entry.weight.elements();
  const Range held = location.elements.value_or(Range{0, elements});
  require(held.begin >= 0 && held.size() >= 0 && held.end <= elements, "The location of '",
          placement.name, "' has elements ", held.begin, " to ", held.end, ", of ", elements, ".");
  Portion portion{.name = placement.name,
                  .instance = placement.instance,
                  .aliases = location.aliases,
                  .type = element_type(entry.weight.dtype),
                  .value = {entry.weight, held.begin},
                  .parameter = location.parameter};
  portion.part = portion.uncut =
      part_of(placement, location.elements ? TensorView{.shape = {held.size()}} : entry.weight);

  const auto& shape = entry.weight.shape;
  const Range own = entry.range();
  if (entry.order == row_major(shape.size()) || own.size() == 0 || own.size() == elements) {
    const i64 begin = std::clamp(own.begin, held.begin, held.end);
    const i64 end = std::clamp(own.end, begin, held.end);
    portion.part = flat_range_of(portion.uncut, {begin - held.begin, end - held.begin});
    portion.value.first = begin;
    portions.push_back(std::move(portion));
    return;
  }
  // A range in another order than the file's is a few boxes.
  for (const Ranges& box : boxes_of(shape, entry.order, own)) {
    const auto part = location.elements ? std::nullopt : box_of(portion.uncut, shape, box);
    if (!part) {
      throw ArgumentError(
          cat("'", portion.name, "' is not contiguous, and its shape ", shape,
              " is not that of its placement. Under ZeRO, it needs one of the two."));
    }
    portion.part = *part;
    portion.box = box;
    portion.value.view = narrowed(entry.weight, box);
    portions.push_back(portion);
  }
}

Portion portion_of(const NamedTensor& named) {
  const std::string& name = named.placement.name;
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
  return {name,          named.placement.instance,
          named.kind,    named.per_rank,
          named.aliases, *type,
          part,          part,
          {view, 0}};
}

}  // namespace

std::vector<Portion> portions_of(const Contents& contents) {
  std::vector<Portion> portions;
  if (contents.optimizer != nullptr) {
    Stepper& stepper = stepper_of(*contents.optimizer);
    stepper.check_layout();
    stepper.wait();
    stepper.backend->control();  // It waits for a GPU.
    std::vector<Location> locations = contents.locations;
    const auto& given = stepper.team.placements();
    for (std::size_t i = 0; contents.locations.empty() && i < contents.optimizer->size(); ++i) {
      locations.push_back({i, i < given.size() ? given[i] : Placement{}});
    }
    for (const Location& location : locations) {
      add_parameter(stepper.parameters.at(location.parameter), location, portions);
    }
  }
  for (const NamedTensor& named : contents.tensors) portions.push_back(portion_of(named));
  std::ranges::for_each(portions, check);
  return portions;
}

std::optional<StateWindows> state_of(const Portion& portion, const Contents& contents) {
  if (!portion.parameter) return std::nullopt;
  const Entry& entry = stepper_of(*contents.optimizer).parameters.at(*portion.parameter);
  if (!entry.state) return std::nullopt;
  const auto window_of = [&](const TensorView& held) {
    TensorView whole = shifted(held, -entry.range().begin);
    whole.shape = entry.weight.shape;
    whole.strides = dense_strides(whole.shape, entry.order);
    return Window{narrowed(whole, portion.box), portion.value.first};
  };
  const ParameterState& state = *entry.state;
  StateWindows windows{{state.step, 0}, {}, {}};
  for (const Tensor& moment : state.moments) windows.moments.push_back(window_of(moment));
  if (state.master) windows.extra = window_of(*state.master);
  if (state.scales.empty()) return windows;
  const i64 first = larger<i64>(portion.value.first - entry.range().begin, 0);
  for (const Tensor& scales : state.scales)
    windows.scales.push_back({scales, first / math::kGroup});
  windows.phase = first % math::kGroup;
  return windows;
}

std::shared_ptr<Communicator> ranks_of(const Contents& contents) {
  if (contents.group) return contents.group;
  if (contents.optimizer == nullptr) return std::make_shared<Alone>();
  return stepper_of(*contents.optimizer).team.shared_group();
}

Crew crew_for(const Contents& contents, const std::vector<Portion>& portions) {
  const bool any_gpu = std::ranges::any_of(
      portions, [](const Portion& p) { return p.value.view.device.type != DeviceType::cpu; });
  return {any_gpu ? 1 : contents.threads, contents.stream};
}

std::string instance_name(const std::string& name, std::size_t ordinal, std::size_t instances) {
  return instances == 1 ? name : cat(name, "[", ordinal, " of ", instances, "]");
}

}  // namespace halfstep::checkpoint
