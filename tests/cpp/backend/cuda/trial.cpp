#include "trial.h"

#include <array>
#include <cstring>

namespace halfstep::test {
namespace {

#ifdef HALFSTEP_TESTS_EMULATE_CUDA
constexpr std::array kOrders{"late", "reversed", "eager"};
void choose_order(int order) { emulator::set_order(static_cast<emulator::Order>(order)); }
#else
constexpr std::array kOrders{"hardware"};
void choose_order(int) {}
#endif

Buffer room_for(const Target& target, DType dtype, std::int64_t count, const Layout& layout) {
  return {target, dtype, {layout.offset + count * layout.stride}};
}

Buffer filled(const Buffer& room, const Layout& layout, const Values& values) {
  Buffer view = room.strided({std::ssize(values)}, {layout.stride}, layout.offset);
  view.upload(values);
  return view;
}

}  // namespace

std::vector<Spec> small_model() {
  using enum DType;
  return {{bfloat16, bfloat16, 4200},
          {float16, float16, 301, 1},
          {float32, float32, 77},
          {float64, float64, 9, 1}};
}

Trial::Trial(const Target& on, const std::vector<Spec>& specs, int rounds, Options options)
    : target(on), gradients(rounds) {
  Random random(1);
  for (const Spec& s : specs) {
    storage.push_back(room_for(target, s.weight, s.count, s.weight_layout));
    weights.push_back(filled(storage.back(), s.weight_layout, random.uniform(s.count)));
    for (auto& round : gradients) {
      round.push_back(filled(room_for(target, s.gradient, s.count, s.gradient_layout),
                             s.gradient_layout, random.spread(s.count, -24, 3)));
    }
    while (groups.size() <= s.group) {
      groups.push_back({.hyperparameters = {.lr = 0.01 + 1e-4 * groups.size()}});
    }
    groups[s.group].format = s.format;
    groups[s.group].parameters.push_back({.weight = weights.back().view()});
  }
  if (target.tweak) target.tweak(options);
  optimizer.emplace(groups, std::move(options));

  // The optimizer numbers parameters group by group.
  const auto by_group = [&](std::vector<Buffer>& buffers) {
    std::vector<Buffer> sorted;
    for (std::size_t group = 0; group < groups.size(); ++group) {
      for (std::size_t i = 0; i < specs.size(); ++i) {
        if (specs[i].group == group) sorted.push_back(buffers[i]);
      }
    }
    buffers = std::move(sorted);
  };
  by_group(weights);
  for (auto& round : gradients) by_group(round);
}

void Trial::feed(int round) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    optimizer->set_gradient(i, gradients.at(round)[i].view());
  }
}

void Trial::step() {
  std::ignore = optimizer->begin_backward_on_device();
  optimizer->step();
}

void Trial::step(int round) {
  feed(round);
  step();
}

void Trial::copy_gradients(int to, int from, cudaStream_t stream) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const TensorView &sink = gradients.at(to)[i].view(), &source = gradients.at(from)[i].view();
    if (on_gpu()) {
      must(cudaMemcpyAsync(sink.data, source.data, sink.bytes(), cudaMemcpyDeviceToDevice, stream));
    } else {
      std::memcpy(sink.data, source.data, sink.bytes());
    }
  }
}

Values Trial::read(const Tensor& tensor) const { return Buffer(target, tensor).download(); }

Values Trial::outcome() {
  optimizer->wait();
  const Report report = optimizer->report().value();
  Values all{static_cast<double>(report.step),
             report.skipped ? 1.0 : 0.0,
             report.grad_norm,
             report.clip_coef,
             report.loss_scale,
             report.next_loss_scale};
  const auto add = [&](const Values& more) { all.insert(all.end(), more.begin(), more.end()); };
  for (const GroupReport& group : report.groups) add({group.grad_norm, group.clip_coef});
  for (const NonFinite& found : report.non_finite) add({1.0 * found.nans, 1.0 * found.infs});
  for (const Buffer& buffer : storage) add(buffer.download());
  for (std::size_t i = 0; i < optimizer->size(); ++i) {
    const ParameterState* state = optimizer->state(i);
    if (state != nullptr) add(values_of(target, *state));
  }
  return all;
}

std::vector<Setting> settings(std::initializer_list<bool> offloads) {
  std::vector<Setting> all;
  for (const bool offload : offloads) {
    for (int order = 0; order < std::ssize(kOrders); ++order) all.push_back({offload, order});
  }
  return all;
}

std::ostream& operator<<(std::ostream& out, const Setting& setting) {
  return out << (setting.offload ? "offload_" : "") << kOrders.at(setting.order);
}

testing::AssertionResult as_on_cpu(const Target& target,
                                   const std::function<Values(const Target&)>& scenario) {
  const Values expected = scenario(cpu_target());
  return same(scenario(target), expected);
}

void Either::SetUp() { choose_order(GetParam().order); }

void Either::TearDown() {
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  choose_order(0);
}

}  // namespace halfstep::test
