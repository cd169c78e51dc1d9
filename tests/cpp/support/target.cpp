#include "support/target.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace halfstep::test {
namespace {

constexpr const char* kIsaVariable = "HALFSTEP_ISA";

std::shared_ptr<void> allocate_on_host(std::size_t bytes) {
  return {std::calloc(std::max<std::size_t>(bytes, 1), 1), [](void* p) { std::free(p); }};
}

void copy_on_host(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }

constexpr Memory kHost{allocate_on_host, copy_on_host, copy_on_host};

/// A host copy of the memory from a view's lowest element to its highest.
struct ElementView {
  ElementView(const Memory& memory, const TensorView& view) : offsets(view.elements()) {
    const auto size = static_cast<std::int64_t>(size_of(view.dtype));
    for (std::int64_t i = 0; i < std::ssize(offsets); ++i) {
      std::int64_t offset = view.strides.empty() ? i : 0;
      std::int64_t rest = i;
      for (std::size_t d = view.strides.size(); d-- > 0; rest /= view.shape[d]) {
        offset += rest % view.shape[d] * view.strides[d];
      }
      offsets[i] = offset * size;
    }
    const auto [low, high] = std::ranges::minmax(offsets);
    for (auto& offset : offsets) offset -= low;
    start = static_cast<std::byte*>(view.data) + low;
    bytes.resize(high - low + size);
    memory.download(bytes.data(), start, bytes.size());
  }

  Sizes offsets;  // Of each element in `bytes`, in row-major order.
  std::byte* start;
  Bytes bytes;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Target& target) { return out << target.name; }

Target cpu_target(const std::string& isa) { return {.name = isa, .memory = kHost, .isa = isa}; }

std::vector<Target> targets() {
  std::vector<Target> found;
  for (const auto& isa : backends().cpu_available) found.push_back(cpu_target(isa));
  for (Target& target : cuda_targets()) found.push_back(std::move(target));
  return found;
}

Buffer::Buffer(const Target& target, DType dtype, Sizes shape)
    : memory_(target.memory), tensor_{{nullptr, dtype, std::move(shape), {}, target.device}} {
  tensor_.owner = memory_.allocate_zeroed(tensor_.bytes());
  tensor_.data = tensor_.owner.get();
}

Buffer::Buffer(const Target& target, Tensor tensor)
    : memory_(tensor.device.type == DeviceType::cpu ? kHost : target.memory),
      tensor_(std::move(tensor)) {}

Buffer Buffer::strided(Sizes shape, Sizes strides, std::int64_t offset) const {
  Buffer other = *this;
  other.tensor_.data = static_cast<std::byte*>(tensor_.data) + offset * size_of(tensor_.dtype);
  other.tensor_.shape = std::move(shape);
  other.tensor_.strides = std::move(strides);
  return other;
}

void Buffer::upload(const Values& values) const {
  if (std::ssize(values) != tensor_.elements()) throw std::length_error("Wrong number of values.");
  if (values.empty()) return;
  const std::size_t size = size_of(tensor_.dtype);
  const Bytes packed = encode(tensor_.dtype, values);
  ElementView window(memory_, tensor_);
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&window.bytes[window.offsets[i]], &packed[i * size], size);
  }
  memory_.upload(window.start, window.bytes.data(), window.bytes.size());
}

Values Buffer::download() const {
  if (tensor_.elements() == 0) return {};
  const std::size_t size = size_of(tensor_.dtype);
  const ElementView window(memory_, tensor_);
  Bytes packed(tensor_.bytes());
  for (std::size_t i = 0; i < window.offsets.size(); ++i) {
    std::memcpy(&packed[i * size], &window.bytes[window.offsets[i]], size);
  }
  return decode(tensor_.dtype, packed);
}

void Buffer::fill(double value) const { upload(Values(tensor_.elements(), value)); }

Values values_of(const Target& target, const ParameterState& state) {
  Values all = Buffer(target, state.step).download();
  const auto add = [&](const Tensor& t) { all = joined(all, Buffer(target, t).download()); };
  for (const Tensor& moment : state.moments) add(moment);
  for (const Tensor& scales : state.scales) add(scales);
  if (state.master) add(*state.master);
  return all;
}

void descend(const Target& target, Optimizer& optimizer, double lr) {
  for (const std::size_t index : optimizer.pending()) {
    const ParameterState& state = *optimizer.state(index);
    const Values gradient = Buffer(target, state.gradient.value()).download();
    if (gradient.empty()) continue;  // It is another rank's.
    const Buffer master(target, state.master.value_or(Tensor{optimizer.parameter(index).weight}));
    Values values = master.download();
    for (std::size_t i = 0; i < values.size(); ++i) values[i] -= lr * gradient.at(i);
    master.upload(values);
  }
}

ForcedIsa::ForcedIsa(const std::string& isa) {
  if (const char* previous = std::getenv(kIsaVariable)) previous_ = previous;
  setenv(kIsaVariable, isa.c_str(), 1);
}

ForcedIsa::~ForcedIsa() { setenv(kIsaVariable, previous_.c_str(), 1); }

Buffer Api::buffer(DType dtype, const Values& values) {
  Buffer made(GetParam(), dtype, {std::ssize(values)});
  made.upload(values);
  return made;
}

Param Api::param(std::string name, DType dtype, const Values& weight, const Values& gradient) {
  return {std::move(name), buffer(dtype, weight), buffer(dtype, gradient)};
}

Optimizer Api::build_groups(std::vector<Group> groups, Options options) {
  const ForcedIsa forced(GetParam().isa);
  if (GetParam().tweak) GetParam().tweak(options);
  return Optimizer(std::move(groups), std::move(options));
}

Optimizer Api::build(std::vector<Parameter> parameters, const Hyperparameters& hyperparameters,
                     Options options) {
  return build_groups({{"all", hyperparameters, std::move(parameters)}}, std::move(options));
}

Report Api::step(Optimizer& optimizer, const StepOptions& options) {
  std::ignore = optimizer.begin_backward();
  optimizer.step(options);
  return optimizer.report().value();
}

Values Api::read(const Tensor& tensor) { return Buffer(GetParam(), tensor).download(); }

double Api::updates(const Optimizer& optimizer, std::size_t parameter) {
  const ParameterState* state = optimizer.state(parameter);
  return state == nullptr ? 0 : read(state->step).at(0);
}

Values Api::snapshot(const Optimizer& optimizer, std::size_t parameter) {
  Values all = read({optimizer.parameter(parameter).weight});
  const ParameterState* state = optimizer.state(parameter);
  return state == nullptr ? all : joined(all, values_of(GetParam(), *state));
}

Values Api::snapshot(const Optimizer& optimizer) {
  Values all;
  for (std::size_t i = 0; i < optimizer.size(); ++i) {
    all = joined(std::move(all), snapshot(optimizer, i));
  }
  return all;
}

}  // namespace halfstep::test
