// Muon with a caller's matrix library, alone and on ranks.
#include <gtest/gtest.h>
#include <halfstep/halfstep.h>

#include "support/thread_ranks.h"
#include "support/values.h"

namespace halfstep::test {
namespace {

void multiply(const MatrixProduct& product) {
  const auto at = [](const TensorView& view, std::int64_t row, std::int64_t column) -> double& {
    return static_cast<double*>(view.data)[row * view.strides[1] + column * view.strides[2]];
  };
  for (std::int64_t i = 0; i < product.out.shape[1]; ++i) {
    for (std::int64_t j = 0; j < product.out.shape[2]; ++j) {
      double sum = 0;
      for (std::int64_t k = 0; k < product.left.shape[2]; ++k)
        sum += at(product.left, i, k) * at(product.right, k, j);
      const double addend = product.addend ? product.beta * at(*product.addend, i, j) : 0;
      at(product.out, i, j) = product.alpha * sum + addend;
    }
  }
}

Optimizer muon_of(std::vector<Parameter> parameters) {
  return Optimizer(
      {{.hyperparameters = {.lr = 1, .weight_decay = 0}, .parameters = std::move(parameters)}},
      {.rule = "muon", .matrix_library = {multiply}});
}

TEST(Muon, PutsEachSingularValueThroughItsPolynomial) {
  Values weight(10);
  Values gradient{3, 0, 0, 0, 0, 0, 0, -4, 0, 0};
  muon_of({{"w",
            {weight.data(), DType::float64, {2, 5}},
            TensorView{gradient.data(), DType::float64, {2, 5}}}})
      .step();
  Values exact = scaled(gradient, -1.0 / 5);
  const auto [a, b, c] = kMuonQuintic;
  for (double& s : exact) {
    for (int t = 0; t < 5; ++t) s *= a + s * s * (b + c * s * s);
  }
  EXPECT_TRUE(near(weight, exact, 1e-12));
}

TEST(Muon, NeedsAMatrixLibrary) {
  EXPECT_THROW(Optimizer({Group{}}, {.rule = "muon"}), ArgumentError);
}

TEST(Muon, RowsOnSeveralRanksGetTheWholeMatricesUpdate) {
  constexpr std::int64_t kMatrices = 5;
  constexpr std::int64_t kRows = 7;
  constexpr std::int64_t kColumns = 9;
  Values gradients = Random(1).uniform(kMatrices * kRows * kColumns);
  const auto step = [&](Values& weights, Range rows, const std::shared_ptr<Communicator>& group) {
    std::vector<Parameter> parameters;
    std::vector<Placement> placements;
    for (std::int64_t m = 0; m < kMatrices; ++m) {
      const auto view = [&](Values& all) {
        return TensorView{all.data() + (m * kRows + rows.begin) * kColumns,
                          DType::float64,
                          {rows.size(), kColumns}};
      };
      parameters.push_back({std::to_string(m), view(weights), view(gradients)});
      placements.push_back({.name = std::to_string(m),
                            .global_shape = {{kRows, kColumns}},
                            .indices = {{rows}, {{0, kColumns}}}});
    }
    Optimizer optimizer = muon_of(parameters);
    if (group) optimizer.distribute({.group = group}, placements);
    optimizer.step({.threads = 1});
  };
  Values whole(gradients.size());
  Values split(gradients.size());
  step(whole, {0, kRows}, nullptr);
  run_ranks(3, [&](const Rank& rank) {
    const std::array<std::int64_t, 4> cuts{0, 4, kRows, kRows};
    step(split, {cuts[rank->rank()], cuts[rank->rank() + 1]}, rank);
  });
  EXPECT_TRUE(same(split, whole));
  EXPECT_NE(whole[0], 0);
}

}  // namespace
}  // namespace halfstep::test
