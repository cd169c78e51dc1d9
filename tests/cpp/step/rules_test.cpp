// Every formula against a float64 reference, and against the baseline kernels' bits.
#include <algorithm>
#include <cmath>
#include <map>

#include "support/target.h"

namespace halfstep::test {
namespace {

using enum DType;

/// One parameter, as torch's manual and the rules' papers update it.
struct Textbook {
  void update(const std::string& rule, const Values& gradient, const Hyperparameters& h) {
    std::size_t kept = rule == "adamw" ? 2 + h.amsgrad : rule == "lion" || h.momentum != 0;
    if (rule == "ademamix") kept = 3;
    const bool first = moments.empty();
    moments.resize(std::max(kept, moments.size()), Values(w.size()));
    ++t;
    for (std::size_t i = 0; i < w.size(); ++i) {
      double g = h.maximize ? -gradient[i] : gradient[i];
      if (rule == "sgd" || h.coupled_decay) {
        g += h.weight_decay * w[i];
      } else {
        w[i] *= 1 - h.lr * h.weight_decay;
      }
      if (rule == "adamw") {
        const double m = moments[0][i] = std::lerp(g, moments[0][i], h.beta1);
        double v = moments[1][i] = std::lerp(g * g, moments[1][i], h.beta2);
        if (h.amsgrad) v = moments[2][i] = std::max(moments[2][i], v);
        g = m / (1 - std::pow(h.beta1, t)) / (std::sqrt(v / (1 - std::pow(h.beta2, t))) + h.eps);
      } else if (rule == "ademamix") {
        // `named` has beta3 and the warm-up, and alpha is 5 by default.
        const double part = std::min(1.0, t / h.named[1].value);
        const double life = std::lerp(1 / std::log(h.beta1), 1 / std::log(h.named[0].value), part);
        const double m = moments[0][i] = std::lerp(g, moments[0][i], h.beta1);
        const double v = moments[1][i] = std::lerp(g * g, moments[1][i], h.beta2);
        const double slow = moments[2][i] = std::lerp(g, moments[2][i], std::exp(1 / life));
        g = (m / (1 - std::pow(h.beta1, t)) + 5 * part * slow) /
            (std::sqrt(v / (1 - std::pow(h.beta2, t))) + h.eps);
      } else if (rule == "lion") {
        const double blend = std::lerp(g, moments[0][i], h.beta1);
        moments[0][i] = std::lerp(g, moments[0][i], h.beta2);
        g = (blend > 0) - (blend < 0);
      } else if (h.momentum != 0) {
        double& buffer = moments[0][i];
        buffer = first ? g : h.momentum * buffer + (1 - h.dampening) * g;
        g = h.nesterov ? g + h.momentum * buffer : buffer;
      }
      w[i] -= h.lr * g;
    }
  }

  Values w;
  std::vector<Values> moments{};
  int t = 0;
};

/// For each step, the settings of each group.
using Schedule = std::vector<std::vector<Hyperparameters>>;

/// Each group has the same kinds of parameters: with `all_kinds`, all pairs of dtypes, gaps, and a
/// tensor of more than a block. Checks the outcome against the textbook, and returns all of it.
/// The groups take `rules` in turn. The first is the optimizer's.
Values follow(const Target& target, const std::vector<std::string>& rules, const Schedule& schedule,
              bool all_kinds) {
  const auto rule_of = [&](std::size_t group) { return rules[group % rules.size()]; };
  constexpr double kScale = 4;
  Random random(3);
  std::vector<Group> groups;
  std::vector<Param> params;
  std::vector<Textbook> books;
  const auto add = [&](DType weight, DType gradient, std::int64_t count, std::int64_t stride = 1) {
    const auto make = [&](DType dtype) {
      return Buffer(target, dtype, {count * stride + 1}).strided({count}, {stride}, count % 2);
    };
    const Param& p = params.emplace_back(Param{"", make(weight), make(gradient)});
    p.weight.upload(random.uniform(count));
    books.push_back({p.weight.download()});
    groups.back().parameters.push_back(p);
  };
  for (const Hyperparameters& settings : schedule[0]) {
    groups.push_back(
        {.hyperparameters = settings, .rule = groups.empty() ? "" : rule_of(groups.size())});
    add(bfloat16, bfloat16, 170);
    if (!all_kinds) continue;
    for (const DType weight : kFloatingTypes) {
      for (const DType gradient : kFloatingTypes) add(weight, gradient, 37);
    }
    add(float16, float16, 19, 3);
    if (groups.size() == schedule[0].size()) add(bfloat16, float16, 4096 + 3);
  }
  Options options{.rule = rules[0], .loss_scale = kScale};
  if (target.tweak) target.tweak(options);
  const ForcedIsa forced(target.isa);
  Optimizer optimizer(groups, options);

  double size = kScale;
  for (const auto& settings : schedule) {
    for (std::size_t g = 0, i = 0; g < groups.size(); ++g) {
      optimizer.set_hyperparameters(g, settings[g]);
      for (std::size_t n = groups[g].parameters.size(); n > 0; --n, ++i) {
        Values gradient = random.uniform(books[i].w.size(), size);
        gradient[0] = 0;  // For which Lion stands still.
        params[i].gradient.upload(gradient);
        books[i].update(rule_of(g), scaled(params[i].gradient.download(), 1 / kScale), settings[g]);
      }
    }
    std::ignore = optimizer.begin_backward();
    optimizer.step();
    size /= 2;  // So that AMSGrad's maximum is not just the last value.
  }

  Values all;
  for (std::size_t i = 0; i < params.size(); ++i) {
    SCOPED_TRACE(i);
    const DType dtype = params[i].weight.view().dtype;
    const double slack = dtype == float64 ? 1e-13 : 1e-6;  // 1 - beta2^t loses three digits.
    const ParameterState& state = *optimizer.state(i);
    const Values master = Buffer(target, optimizer.master(i)).download();
    EXPECT_TRUE(near(master, books[i].w, slack));
    EXPECT_TRUE(near(params[i].weight.download(), master, 0x1P-25, 0x1P-8));
    EXPECT_EQ(state.moments.size(), books[i].moments.size());
    for (std::size_t k = 0; k < books[i].moments.size(); ++k) {
      EXPECT_TRUE(near(Buffer(target, state.moments.at(k)).download(), books[i].moments[k], slack));
    }
    all = joined(joined(std::move(all), params[i].weight.download()), values_of(target, state));
  }
  return all;
}

TEST_P(Api, EveryFormulaMatchesTheTextbookAndHasTheSameBitsEverywhere) {
  const std::map<std::string, std::vector<Hyperparameters>> rules{
      {"adamw",
       {{.lr = 0.1, .weight_decay = 0, .coupled_decay = true},
        {.lr = 0.1, .eps = 1e-2, .weight_decay = 0.3, .maximize = true, .coupled_decay = true},
        {.lr = 0.1, .beta2 = 0.5, .weight_decay = 0.3, .amsgrad = true}}},
      {"sgd",
       {{.lr = 0.1, .weight_decay = 0.3, .maximize = true},
        {.lr = 0.1, .weight_decay = 0, .momentum = 0.9, .dampening = 0.4},
        {.lr = 0.1, .weight_decay = 0.3, .momentum = 0.5, .nesterov = true}}},
      {"ademamix", {{.lr = 0.1, .beta2 = 0.5, .named = {{"beta3", 0.99}, {"t_alpha_beta3", 2.5}}}}},
      {"lion", {{.lr = 0.1, .beta1 = 0.8, .beta2 = 0.6, .weight_decay = 0.3, .maximize = true}}}};
  static std::map<std::string, Values> expected;
  for (const auto& [rule, groups] : rules) {
    SCOPED_TRACE(rule);
    const Schedule schedule(3, groups);
    if (!expected.contains(rule)) {
      expected[rule] = follow(cpu_target("baseline"), {rule}, schedule, true);
    }
    EXPECT_TRUE(same(follow(GetParam(), {rule}, schedule, true), expected[rule]));
  }
}

TEST_P(Api, EachGroupFollowsItsOwnRule) {
  const Schedule schedule(3, {{.lr = 0.1}, {.lr = 0.1, .momentum = 0.9}, {.lr = 0.01}});
  follow(GetParam(), {"adamw", "sgd", "lion"}, schedule, false);
}

TEST_P(Api, MomentsAreMadeWhenFirstNeededAndKeptWhileUnused) {
  const auto on_and_off = [](const char* rule, const Hyperparameters& off,
                             const Hyperparameters& on) {
    follow(GetParam(), {rule}, {{off, off}, {off, off}, {off, on}, {off, off}, {off, on}}, false);
  };
  on_and_off("sgd", {.lr = 0.1}, {.lr = 0.1, .momentum = 0.9, .dampening = 0.5});
  on_and_off("adamw", {.lr = 0.1, .beta2 = 0.5},
             {.lr = 0.1, .beta2 = 0.5, .eps = 1e-2, .amsgrad = true, .coupled_decay = true});
}

TEST_P(Api, EveryFormulaSkipsAndNamesItsBadGradient) {
  const Param good = param("good", bfloat16, {1, 2}, {1, 1});
  const Param bad = param("bad", float32, {1, 2}, {kNan, 1});
  for (const char* rule : {"adamw", "sgd", "lion"}) {
    Optimizer optimizer = build_groups(
        {{"", {}, {good}}, {"", {.amsgrad = true, .momentum = 0.9}, {bad}}}, {.rule = rule});
    optimizer.prepare();
    const Values before = snapshot(optimizer);
    const Report report = step(optimizer);
    EXPECT_TRUE(report.skipped && report.non_finite.size() == 1 && report.non_finite[0].nans == 1);
    EXPECT_TRUE(same(snapshot(optimizer), before)) << rule;
  }
}

TEST_P(Api, StateIsMadeOnceForAParameterThatIsListedTwice) {
  const Param p = param("p", bfloat16, {1}, {1});
  Optimizer optimizer = build({p}, {.amsgrad = true});
  step(optimizer);
  optimizer.make_state(std::vector<std::size_t>{0, 0});
  EXPECT_TRUE(same(values_of(GetParam(), *optimizer.state(0)), Values(5)));
}

TEST(Rules, AnUnknownOneIsRefusedWithTheList) {
  EXPECT_TRUE(contains(error_from<ArgumentError>([] { moment_names("adagrad", {}); }),
                       {"'adagrad'", "adamw, sgd, lion, ", "external."}));
}

}  // namespace
}  // namespace halfstep::test
