#include "state_tracker.h"

#include <bit>
#include <utility>

namespace halfstep::python {

void StateTracker::follow(std::vector<const math::RuleInfo*> rules) {
  rules_ = std::move(rules);
  seen_at_ = shown_at_ = std::nullopt;
}

template <class Visit>
void StateTracker::for_each_tensor(std::size_t index, const ParameterState& state,
                                   const Visit& visit) const {
  visit("step", state.step);
  for (std::size_t k = 0; k < state.moments.size(); ++k) {
    // Codes have keys of their own, so that no other optimizer takes them for values.
    const std::string name = rules_[index]->state[k].name;
    visit(state.scales.empty() ? name : name + "_codes", state.moments[k]);
    if (!state.scales.empty()) visit(name + "_scales", state.scales[k]);
  }
  if (const auto& master = state.master)
    visit(master->dtype == DType::int16 ? "master_remainder" : "master", *master);
  if (state.gradient) visit("gradient", *state.gradient);
}

nb::dict StateTracker::as_entry(std::size_t index, const ParameterState* state) const {
  nb::dict entry;
  if (state == nullptr) return entry;
  const bool is_flat = state == core_.state(index) && core_.shard(index);
  for_each_tensor(index, *state, [&](const std::string& key, const Tensor& tensor) {
    const bool pairs = tensors_.is_complex(index) && !is_flat && key != "step" &&
                       (tensor.dtype == DType::float32 || tensor.dtype == DType::float64);
    const nb::object real = to_torch(tensor);
    entry[intern(key.c_str())] = pairs ? host_.torch.attr("view_as_complex")(real) : real;
  });
  return entry;
}

bool StateTracker::views(nb::handle value, const Tensor& tensor) {
  if (!value || !nb::isinstance(value, host_.tensor_type)) return false;
  try {
    const TensorView& view = reader_.view(value);
    if (view.dtype != tensor.dtype || view.shape != tensor.shape) return false;
    for (std::size_t d = 0; d < view.strides.size(); ++d) {
      if (view.shape[d] > 1 && view.strides[d] != tensor.strides[d]) return tensor.elements() == 0;
    }
    return view.data == tensor.data || tensor.elements() == 0;
  } catch (const ArgumentError&) {
    return false;
  }
}

bool StateTracker::owns(std::size_t index, nb::handle entry) {
  const ParameterState* state = core_.state(index);
  if (state == nullptr || !PyDict_Check(entry.ptr())) return false;
  const auto get = [&](const char* key) {
    return nb::handle(PyDict_GetItemString(entry.ptr(), key));
  };
  bool all = true;
  for_each_tensor(index, *state, [&](const std::string& key, const Tensor& tensor) {
    all = all && (key == "gradient" || views(get(key.c_str()), tensor));
  });
  // Values that were assigned to an 8-bit moment take the place of its codes.
  for (std::size_t k = 0; k < state->scales.size(); ++k)
    all = all && !get(rules_[index]->state[k].name);
  return all;
}

std::uint64_t StateTracker::digest_of(nb::handle entry) {
  auto* tensor_type = reinterpret_cast<PyTypeObject*>(host_.tensor_type.ptr());
  std::uint64_t digest = 0;
  for (const auto [key, value] : nb::borrow<nb::dict>(entry)) {
    digest = mixed(digest, std::bit_cast<std::uintptr_t>(key.ptr()));
    if (!PyObject_TypeCheck(value.ptr(), tensor_type)) continue;
    const auto [data, layout] = reader_.signature(value);
    digest = mixed(mixed(digest, std::bit_cast<std::uintptr_t>(data)), layout);
  }
  return digest | 1;
}

bool StateTracker::still_owns(std::size_t index, nb::handle entry) {
  if (!PyDict_Check(entry.ptr())) return false;
  const std::uint64_t digest = digest_of(entry);
  if (digest == seen_[index].digest) return true;
  if (!owns(index, entry)) return false;
  Seen& seen = seen_[index] = {digest};
  seen.hints.add_object(entry.ptr());
  const auto* table =
      reinterpret_cast<char*>(reinterpret_cast<PyDictObject*>(entry.ptr())->ma_keys);
  seen.hints.add_object(table);
  seen.hints.add_object(table + 64);
  for (const auto [key, value] : nb::borrow<nb::dict>(entry)) {
    if (host_.is_plain(value)) seen.hints.add_tensor(value, false, host_);
  }
  return true;
}

bool StateTracker::matches(const nb::dict& state) {
  const auto& params = tensors_.params();
  if (std::exchange(seen_at_, core_.state_version()) != core_.state_version()) {
    seen_.assign(params.size(), {});
    with_state_ = 0;
    for (std::size_t i = 0; i < params.size(); ++i) with_state_ += moments_of(i) >= 0 ? 1 : 0;
  }
  // Iterating over the dict avoids a call of the tensors' __hash__, which is written in Python.
  std::size_t owned = 0;
  std::size_t next = 0;
  for (const auto [param, entry] : state) {
    const bool in_order = next < params.size() && param.is(params[next]);
    const auto index = in_order ? next : tensors_.index_of(param);
    if (!index) continue;
    next = *index + 1;
    if (const std::size_t ahead = *index + kHintsAhead; ahead < params.size()) {
      __builtin_prefetch(params[ahead].ptr());
      seen_[ahead].hints.fetch();
    }
    if (PyDict_Check(entry.ptr()) && PyDict_Size(entry.ptr()) == 0) continue;
    if (!still_owns(*index, entry)) return false;
    ++owned;
  }
  return owned == with_state_;
}

int StateTracker::moments_of(std::size_t index) const {
  const ParameterState* state = core_.state(index);
  return state == nullptr ? -1 : static_cast<int>(state->moments.size());
}

void StateTracker::note_shown() {
  if (std::exchange(shown_at_, core_.state_version()) == core_.state_version()) return;
  shown_.resize(rules_.size());
  for (std::size_t i = 0; i < shown_.size(); ++i) shown_[i] = moments_of(i);
}

nb::dict StateTracker::take_fresh() {
  nb::dict fresh;
  for (std::size_t i = 0; shown_at_ && shown_at_ != core_.state_version() && i < shown_.size();
       ++i) {
    if (shown_[i] != moments_of(i)) fresh[nb::int_(i)] = as_entry(i, core_.state(i));
  }
  note_shown();
  return fresh;
}

}  // namespace halfstep::python
