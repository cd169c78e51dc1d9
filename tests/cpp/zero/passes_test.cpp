// The passes that ZeRO saves on the host: gradients that are sent from where they lie, means that
// are measured as they are summed, and weights that leave while others are still to be updated.
#include <cmath>

#include "math/norm.h"
#include "step/state_view.h"
#include "support/sites.h"

namespace halfstep::test {
namespace {

using math::kBlock;
constexpr std::int64_t kElements = 9 * kBlock + 5;
/// Each gradient then travels alone, in several messages.
constexpr std::int64_t kBucket = 8 * kBlock;

/// Shows each exchange to `watch` before it starts.
class Watched final : public Communicator {
 public:
  explicit Watched(Rank inner) : inner_(std::move(inner)) {}
  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  void all_gather(const Slots& slots) override { inner_->all_gather(slots); }
  void all_to_all(const Pieces& pieces) override { inner_->all_to_all(pieces); }
  std::unique_ptr<Pending> start_exchange(const Exchange& exchange,
                                          const std::shared_ptr<void>& memory) override {
    if (watch) watch(exchange);
    return inner_->start_exchange(exchange, memory);
  }

  std::function<void(const Exchange&)> watch;

 private:
  Rank inner_;
};

Param large(const char* name, DType gradient = DType::bfloat16) {
  const Sizes shape{kElements};
  Param p{name, {cpu_target(), DType::float32, shape}, {cpu_target(), gradient, shape}};
  p.weight.fill(1);
  p.gradient.fill(1);
  return p;
}

Optimizer optimizer_of(const std::vector<Param>& params, double norm_type = 2) {
  Group group{.hyperparameters = {.lr = 0.01}};
  for (const Param& p : params) {
    group.parameters.push_back(
        {.name = p.name, .weight = p.weight.view(), .gradient_dtype = p.gradient.view().dtype});
  }
  return Optimizer({group}, {.norm_type = norm_type});
}

/// Lends the gradient, and returns what shows whether the optimizer still keeps its owner.
std::weak_ptr<void> lend(Optimizer& optimizer, std::size_t parameter, const Param& p) {
  const auto owner = std::make_shared<char>();
  optimizer.lend_gradient(parameter, {p.gradient.view(), owner});
  return owner;
}

Report step_of(Optimizer& optimizer) {
  optimizer.step();
  return optimizer.report().value();
}

TEST(ZeroPasses, ALentGradientIsSentFromWhereItLiesAndKeptUntilItIsSummed) {
  for (const int stage : {1, 2}) {
    run_ranks(thread_ranks(3, Seconds(20)), [stage](const Rank& rank) {
      const auto watched = std::make_shared<Watched>(rank);
      const Param p = large("p");
      Optimizer optimizer = optimizer_of({p});
      optimizer.distribute({.group = watched, .zero = {.stage = stage, .bucket_bytes = kBucket}});
      const auto* start = static_cast<const char*>(p.gradient.view().data);
      std::size_t in_place = 0;
      watched->watch = [&](const Exchange& exchange) {
        for (const auto& [data, bytes] : exchange.to) {
          if (!std::less<const void*>()(data, start) &&
              std::less<const void*>()(data, start + 2 * kElements)) {
            in_place += bytes;
          }
        }
      };
      p.gradient.fill(1 + rank->rank());
      if (rank->rank() == 1) {  // A rank that packs sends the same messages.
        optimizer.gradient_ready(0, p.gradient.view());
        optimizer.end_backward();
        EXPECT_EQ(in_place, 0U);
        EXPECT_EQ(step_of(optimizer).grad_norm, std::sqrt(4.0 * kElements));
        return;
      }
      const auto owner = lend(optimizer, 0, p);
      EXPECT_EQ(in_place, 2U * (kElements - optimizer.shard(0).value().size()));
      EXPECT_FALSE(owner.expired());
      optimizer.end_backward();
      EXPECT_EQ(owner.expired(), stage == 2);
      EXPECT_EQ(step_of(optimizer).grad_norm, std::sqrt(4.0 * kElements));
      EXPECT_TRUE(owner.expired());
    });
  }
}

TEST(ZeroPasses, TheNormOfTheSumsHasTheBitsOfASeparatePass) {
  enum class Edit { none, second_pass, rescale, factor, drop };
  // Full mantissas, so that the norm's last bits depend on where its blocks start.
  const auto fill = [](const std::vector<Param>& params, int seed, double times) {
    for (const Param& p : params) {
      Values values = Random(seed++).uniform(kElements);
      for (double& value : values) value = times * static_cast<float>(value);
      p.gradient.upload(values);
    }
  };
  const auto make = [] {
    return std::vector{large("a", DType::float32), large("b", DType::float32)};
  };
  for (const double norm_type : {1.0, 2.0, 3.0, kInf}) {
    for (const Edit edit :
         {Edit::none, Edit::second_pass, Edit::rescale, Edit::factor, Edit::drop}) {
      const auto whole = make();
      Optimizer alone = optimizer_of(whole, norm_type);
      fill(whole, 1, edit == Edit::second_pass || edit == Edit::rescale ? 2 : 1);
      for (const std::size_t i : {0, 1}) alone.set_gradient(i, whole[i].gradient.view());
      if (edit == Edit::factor) alone.set_gradient_factors({0.5, 4});
      const double expected = step_of(alone).grad_norm;

      // The smaller buckets cut blocks, and so leave the norm to the separate pass.
      for (const std::int64_t bucket : {3 * kBucket, kBucket / 3}) {
        run_ranks(thread_ranks(2, Seconds(20)), [&](const Rank& rank) {
          const auto params = make();
          Optimizer optimizer = optimizer_of(params, norm_type);
          optimizer.distribute({.group = rank, .zero = {.stage = 2, .bucket_bytes = bucket}});
          const auto backward = [&](int seed) {
            fill(params, seed, 1);
            for (const std::size_t i : {1, 0}) lend(optimizer, i, params[i]);
            optimizer.end_backward();
          };
          if (edit == Edit::second_pass || edit == Edit::drop) backward(edit == Edit::drop ? 7 : 1);
          if (edit == Edit::drop) optimizer.discard_gradients();
          backward(1);
          for (const std::size_t i : {0, 1}) {
            if (edit == Edit::rescale) optimizer.edit_sent_gradient(i, 2);
          }
          if (edit == Edit::factor) optimizer.set_gradient_factors({0.5, 4});
          EXPECT_EQ(step_of(optimizer).grad_norm, expected) << static_cast<int>(edit);
          EXPECT_TRUE(same(params[0].weight.download(), whole[0].weight.download()));
        });
      }
    }
  }
}

TEST(ZeroPasses, TheStepDoesNotMeasureAMeanAgain) {
  run_ranks(thread_ranks(2, Seconds(20)), [](const Rank& rank) {
    const Param p = large("p");
    Optimizer optimizer = optimizer_of({p});
    optimizer.distribute({.group = rank, .zero = {.stage = 2, .bucket_bytes = kBucket}});
    lend(optimizer, 0, p);
    optimizer.end_backward();
    std::ignore = optimizer.mean_norms(2);
    // Only a second pass could see this.
    auto* mean = static_cast<float*>(StateView(optimizer).entry(0).mean.data);
    mean[optimizer.shard(0).value().begin] = 100;
    EXPECT_EQ(step_of(optimizer).grad_norm, std::sqrt(1.0 * kElements));
  });
}

TEST(ZeroPasses, ReceiversReportEachSendersFaultsButNotThoseThatWereReplaced) {
  for (const int stage : {1, 2}) {
    run_ranks(thread_ranks(4, Seconds(20)), [stage](const Rank& rank) {
      const Param p = large("p");
      Optimizer optimizer = optimizer_of({p});
      optimizer.distribute(
          {.group = rank, .zero = {.stage = stage, .group_size = 2, .bucket_bytes = kBucket}});
      const auto backward = [&](int faulty_rank) {
        Values values(kElements, 1);
        if (rank->rank() == faulty_rank) {
          values.front() = values.back() = kNan;  // One in each shard.
          values[3 * kBlock] = -kInf;
        }
        p.gradient.upload(values);
        lend(optimizer, 0, p);
        optimizer.end_backward();
      };
      backward(0);
      optimizer.discard_gradients();
      backward(3);
      if (stage == 2) backward(-1);  // This adds to means that are NaN already.
      const Report report = step_of(optimizer);
      EXPECT_TRUE(report.skipped && same(p.weight.download(), Values(kElements, 1)));
      ASSERT_EQ(report.non_finite.size(), 1U);
      const NonFinite& fault = report.non_finite[0];
      EXPECT_TRUE(fault.rank == 3 && fault.nans == 2 && fault.infs == 1);
    });
  }
}

TEST(ZeroPasses, WeightsLeaveBeforeLaterOnesAreUpdatedAndALostLinkLeavesNoneBehind) {
  run_ranks(thread_ranks(2, Seconds(20)), [](const Rank& rank) {
    const auto watched = std::make_shared<Watched>(rank);
    const std::vector params{large("first"), large("second")};
    Optimizer optimizer = optimizer_of(params);
    optimizer.distribute({.group = watched, .zero = {.stage = 1, .bucket_bytes = kBucket}});
    const auto is_updated = [&](std::size_t i) {
      return params[i].weight.download()[optimizer.shard(i).value().begin] != 1;
    };
    for (const std::size_t i : {1, 0}) lend(optimizer, i, params[i]);
    optimizer.end_backward();
    watched->watch = [&](const Exchange& /*exchange*/) {
      if (!is_updated(0)) return;
      EXPECT_FALSE(is_updated(1));
      throw CommunicationError("pretended");
    };
    EXPECT_EQ(error_from<CommunicationError>([&] { optimizer.step(); }), "pretended");
    EXPECT_TRUE(is_updated(0) && is_updated(1));
  });
}

}  // namespace
}  // namespace halfstep::test
