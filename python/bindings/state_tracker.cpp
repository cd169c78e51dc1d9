#include "state_tracker.h"

#include <bit>
#include <utility>

#include "backend/cpu/threads.h"
#include "math/ema.h"

namespace halfstep::python {
namespace {

constexpr std::size_t kLeastToShare = 4096;  // Fewer values take less time than waking the threads.
constexpr i64 kElementsPerValue = 64;        // A step updates so many while this looks at a tensor.
constexpr std::size_t kSmallTableBytes = 112;  // Of a dict with four string keys.

/// The start of CPython's dict, which the stable ABI hides. Its table is only prefetched, so
/// another layout would cost time and nothing else.
struct DictHead {
  PyObject object;
  std::uint64_t counts[2];
  const void* table;
};

void fetch_bytes(const void* start, std::size_t count) {
  const auto* bytes = static_cast<const char*>(start);
  for (std::size_t at = 0; at < count; at += 64) prefetch(bytes + at);
  prefetch(bytes + count - 1);
}

}  // namespace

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
  if (state.average) visit(math::kAverage, *state.average);
}

nb::object StateTracker::as_array(std::size_t index, const Tensor& tensor, bool is_flat) const {
  const bool pairs = tensors_.is_complex(index) && !is_flat &&
                     (tensor.dtype == DType::float32 || tensor.dtype == DType::float64);
  const nb::object real = to_torch(tensor);
  return pairs ? host_.torch.attr("view_as_complex")(real) : real;
}

nb::dict StateTracker::as_entry(std::size_t index, const ParameterState* state) const {
  nb::dict entry;
  if (state == nullptr) return entry;
  const bool is_flat = state == core_.state(index) && core_.shard(index);
  for_each_tensor(index, *state, [&](const std::string& key, const Tensor& tensor) {
    entry[intern(key.c_str())] = as_array(index, tensor, is_flat || key == "step");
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
    all = all && views(get(key.c_str()), tensor);
  });
  // Values that were assigned to an 8-bit moment take the place of its codes.
  for (std::size_t k = 0; k < state->scales.size(); ++k)
    all = all && !get(rules_[index]->state[k].name);
  // A spare moment may have been dropped. SGD's state may hold None in its place.
  for (const math::StateSlot& slot : rules_[index]->state.subspan(state->moments.size()))
    all = all && !(get(slot.name) && is_tensor(get(slot.name)));
  return all && (state->average || !get(math::kAverage));
}

// Iterating over the dict avoids a call of the tensors' __hash__, which is written in Python.
void StateTracker::list_entries(const nb::dict& state) {
  const auto& params = tensors_.params();
  listed_.clear();
  std::size_t next = 0;
  PyObject* param = nullptr;
  PyObject* entry = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(state.ptr(), &at, &param, &entry) != 0;) {
    const bool in_order = next < params.size() && param == params[next].ptr();
    const auto index = in_order ? next : tensors_.index_of(param);
    if (!index) continue;
    next = *index + 1;
    listed_.push_back({*index, entry});
  }
}

/// Lists the entries' values, and digests their keys. Returns false if an entry is no dict.
bool StateTracker::list_values() {
  constexpr std::size_t kLead = 6;
  values_.clear();
  for (std::size_t i = 0; i < listed_.size(); ++i) {
    if (i + 2 * kLead < listed_.size()) {
      fetch_bytes(listed_[i + 2 * kLead].entry, sizeof(DictHead));
      if (PyObject* later = listed_[i + kLead].entry; PyDict_Check(later)) {
        fetch_bytes(reinterpret_cast<const DictHead*>(later)->table, kSmallTableBytes);
      }
    }
    Listed& one = listed_[i];
    if (!PyDict_Check(one.entry)) return false;
    one.begin = values_.size();
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(one.entry, &at, &key, &value) != 0;) {
      one.digest = mixed(one.digest, std::bit_cast<std::uintptr_t>(key));
      values_.push_back(value);
    }
    one.end = values_.size();
  }
  return true;
}

/// Only reads memory, so other threads may help while the caller's holds the GIL.
void StateTracker::digest_values(std::span<Listed> entries) const {
  for (Listed& one : entries) {
    for (std::size_t at = one.begin; at < one.end; ++at) {
      host_.memory.fetch_ahead(values_, at);
      const TensorSignature signature = host_.memory.signature(values_[at]);
      one.is_direct &= signature.layout != 0 || !is_tensor(values_[at]);
      one.digest = mixed(one.digest, signature);
    }
  }
}

std::uint64_t StateTracker::ask_for_digest(nb::handle entry) {
  std::uint64_t digest = 0;
  for (const auto [key, value] : nb::borrow<nb::dict>(entry)) {
    digest = mixed(digest, std::bit_cast<std::uintptr_t>(key.ptr()));
    if (is_tensor(value)) digest = mixed(digest, reader_.signature(value));
  }
  return digest;
}

bool StateTracker::is_tensor(nb::handle value) const {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(host_.tensor_type.ptr()));
}

bool StateTracker::matches(const nb::dict& state, int threads) {
  const std::size_t size = tensors_.params().size();
  if (std::exchange(seen_at_, core_.state_version()) != core_.state_version()) {
    seen_.assign(size, 0);
    with_state_ = 0;
    for (std::size_t i = 0; i < size; ++i) with_state_ += arrays_of(i) >= 0 ? 1 : 0;
  }
  list_entries(state);
  if (!list_values()) return false;
  if (values_.size() < kLeastToShare) threads = 1;
  const int workers = cpu::worker_count(threads, std::ssize(values_) * kElementsPerValue);
  cpu::run_ranges(std::ssize(listed_), workers, [this](i64 begin, i64 end, int /*thread*/) {
    digest_values(std::span(listed_).subspan(begin, end - begin));
  });
  std::vector<std::pair<Listed, nb::object>> doubtful;
  std::size_t owned = 0;
  for (const Listed& one : listed_) {
    if (one.begin == one.end) continue;
    ++owned;
    if (one.is_direct && (one.digest | 1) == seen_[one.index]) continue;
    doubtful.emplace_back(one, nb::borrow(one.entry));
  }
  // Only from here on may Python run, which could free what was borrowed above.
  for (const auto& [one, entry] : doubtful) {
    const std::uint64_t digest = (one.is_direct ? one.digest : ask_for_digest(entry)) | 1;
    if (digest != seen_[one.index] && !owns(one.index, entry)) return false;
    seen_[one.index] = digest;
  }
  return owned == with_state_;
}

int StateTracker::arrays_of(std::size_t index) const {
  const ParameterState* state = core_.state(index);
  return state == nullptr ? -1 : static_cast<int>(state->moments.size()) + (state->average ? 1 : 0);
}

void StateTracker::note_shown() {
  if (std::exchange(shown_at_, core_.state_version()) == core_.state_version()) return;
  shown_.resize(rules_.size());
  for (std::size_t i = 0; i < shown_.size(); ++i) shown_[i] = arrays_of(i);
}

nb::dict StateTracker::take_fresh() {
  nb::dict fresh;
  for (std::size_t i = 0; shown_at_ && shown_at_ != core_.state_version() && i < shown_.size();
       ++i) {
    if (shown_[i] != arrays_of(i)) fresh[nb::int_(i)] = as_entry(i, core_.state(i));
  }
  note_shown();
  return fresh;
}

}  // namespace halfstep::python
