#include "math/catalogue.h"

#include <algorithm>
#include <vector>

#include "core/text.h"
#include "math/formulas.h"

namespace halfstep::math {
namespace {

struct Listed {
  std::string_view rule;
  bool (*suits)(const Hyperparameters&);
  std::span<const char* const> moments;
  std::size_t first_square;
};

const std::vector<Listed>& catalogue() {
  static const auto kAll = [] {
    std::vector<Listed> all;
    Formulas::for_each([&]<class F>(F, int) {
      all.push_back(
          {F::kRule, &F::suits, std::span(F::kNames).first(F::kMoments), F::kFirstSquare});
    });
    return all;
  }();
  return kAll;
}

[[noreturn]] void refuse_rule(std::string_view rule) {
  std::string known;
  for (const Listed& listed : catalogue()) {
    if (!known.ends_with(listed.rule)) known += cat(known.empty() ? "" : ", ", listed.rule);
  }
  throw ArgumentError(cat("There is no rule '", rule.substr(0, 40), "'. There are: ", known, "."));
}

}  // namespace

int formula_for(std::string_view rule, const Hyperparameters& hyperparameters) {
  const auto found = std::ranges::find_if(catalogue(), [&](const Listed& listed) {
    return listed.rule == rule && listed.suits(hyperparameters);
  });
  if (found == catalogue().end()) refuse_rule(rule);
  return static_cast<int>(found - catalogue().begin());
}

std::span<const char* const> moments_of(int formula) { return catalogue().at(formula).moments; }

std::span<const char* const> moments_of(std::string_view rule) {
  auto longest = moments_of(formula_for(rule, {}));
  for (const Listed& listed : catalogue()) {
    if (listed.rule == rule && listed.moments.size() > longest.size()) longest = listed.moments;
  }
  return longest;
}

bool is_square(std::string_view rule, std::size_t moment) {
  return moment >= catalogue()[formula_for(rule, {})].first_square;
}

}  // namespace halfstep::math
