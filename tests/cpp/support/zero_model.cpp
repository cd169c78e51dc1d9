#include "support/zero_model.h"

#include <cmath>

namespace halfstep::test {
namespace {

std::vector<Param> make_params(const Target& target, int seed, const Format& format) {
  using enum DType;
  const DType half = format.master_weights ? float16 : bfloat16;
  const DType widest = format.moments == Moments::fp32 ? float64 : float32;
  const auto plain = [&](const char* name, DType weight, DType gradient, const Sizes& shape) {
    return Param{name, {target, weight, shape}, {target, gradient, shape}};
  };
  std::vector<Param> params{plain("embedding", bfloat16, bfloat16, {97, 127}),
                            plain("transposed", half, half, {60, 70}),
                            plain("gapped", bfloat16, bfloat16, {4100}),
                            plain("bias", float32, float32, {7}),
                            plain("empty", bfloat16, bfloat16, {0}),
                            plain("double", widest, widest, {33}),
                            plain("scalar", float32, float32, {}),
                            plain("wide_gradient", bfloat16, float32, {300})};
  params[1].weight = params[1].weight.strided({60, 70}, {1, 60});
  params[2].weight = Buffer(target, bfloat16, {8201}).strided({4100}, {2}, 1);
  Random random(seed);
  for (const Param& p : params) p.weight.upload(random.uniform(p.weight.view().elements()));
  return params;
}

Optimizer make_optimizer(const Target& target, const std::vector<Param>& params,
                         const std::string& rule, const Hyperparameters& settings,
                         const Format& format) {
  Group group{.hyperparameters = settings, .format = format};
  for (const Param& p : params) {
    group.parameters.push_back(
        {.name = p.name, .weight = p.weight.view(), .gradient_dtype = p.gradient.view().dtype});
  }
  Options options{.rule = rule, .max_grad_norm = ZeroModel::kMaxNorm, .loss_scale = 1.0};
  if (target.tweak && rule != "external") target.tweak(options);
  return Optimizer({group}, options);
}

}  // namespace

ZeroModel::ZeroModel(const Target& target, int weight_seed, const std::string& rule,
                     const Hyperparameters& settings, const Format& format)
    : params(make_params(target, weight_seed, format)),
      optimizer(make_optimizer(target, params, rule, settings, format)),
      target_(target) {}

Values ZeroModel::gradient(int seed, std::size_t parameter) const {
  Values values =
      Random(1000 + 10 * seed + parameter).uniform(params[parameter].weight.view().elements(), 32);
  for (double& value : values) value = std::floor(value) / 32;
  return values;
}

std::vector<std::size_t> ZeroModel::backwards() const {
  std::vector<std::size_t> order;
  for (std::size_t i = params.size(); i-- > 0;) order.push_back(i);
  return order;
}

void ZeroModel::backward(int seed, bool announce, const std::vector<std::size_t>& order) {
  for (const std::size_t i : order) {
    const Buffer& buffer = params[i].gradient;
    Values values = gradient(seed, i);
    if (optimizer.parameter(i).gradient) {
      const Values earlier = buffer.download();
      for (std::size_t e = 0; e < values.size(); ++e) values[e] += earlier[e];
    }
    buffer.upload(values);
    if (announce) {
      optimizer.gradient_ready(i, buffer.view());
    } else {
      optimizer.set_gradient(i, buffer.view());
    }
  }
  optimizer.end_backward();
}

Report ZeroModel::step() {
  optimizer.step();
  descend(target_, optimizer);
  optimizer.finish_step();
  for (std::size_t i = 0; i < params.size(); ++i) optimizer.clear_gradient(i);
  return optimizer.report().value();
}

Values ZeroModel::read(const Tensor& tensor) const { return Buffer(target_, tensor).download(); }

Values ZeroModel::outcome() {
  Values all;
  const auto add = [&all](const Values& more) { all.insert(all.end(), more.begin(), more.end()); };
  for (std::size_t i = 0; i < params.size(); ++i) {
    optimizer.wait(i);
    add(params[i].weight.download());
    if (const auto state = optimizer.whole_state(i)) add(values_of(target_, *state));
  }
  return all;
}

Values two_steps(const Target& target, const Parallel& parallel, bool announce) {
  ZeroModel model(target, parallel.group ? parallel.group->rank() : 0);
  if (parallel.group) model.optimizer.distribute(parallel);
  Values norms;
  for (int t = 0; t < 2; ++t) {
    model.backward(t, announce);
    norms.push_back(model.step().grad_norm);
  }
  const Values outcome = joined(norms, model.outcome());
  return joined(outcome, model.read(model.optimizer.master(1)));
}

const Values& two_steps_alone() {
  static const Values outcome = two_steps(cpu_target(), {}, false);
  return outcome;
}

}  // namespace halfstep::test
