// A thread block's decision has the bits of the CPU's, for any number of ranks and groups.
#include <cmath>

#include "backend/backend.h"
#include "math/rule_table.h"
#include "trial.h"

namespace halfstep::test {
namespace {

struct World {
  i32 ranks;
  i32 groups;
  double norm_type = 2;
  /// Changes one rank's header, or its totals of each group.
  std::function<void(i32 rank, math::RankHeader&, math::Totals*)> edit{};
};

/// Slots as a gather would leave them. Every third rank's factor is smaller than the others'.
Bytes gathered(const World& world, const math::StepSettings& settings) {
  Bytes slots(math::bytes_per_rank(settings) * world.ranks);
  Random random(5);
  for (i32 rank = 0; rank < world.ranks; ++rank) {
    math::RankHeader& header = *math::header_of(slots.data(), settings, rank);
    header = {
        .has_gradients = true, .unscale = 1, .max_norm = 1, .factor = rank % 3 == 0 ? 0.7 : 1};
    math::Totals* totals = math::totals_of(slots.data(), settings, rank);
    for (i32 g = 0; g < world.groups; ++g) {
      const double size = std::abs(random.spread(1, -9, 3)[0]);
      math::add(totals[g].sum, size * 3);
      totals[g].largest = totals[g].largest_seen = math::magnitude_bits(size);
    }
    if (world.edit) world.edit(rank, header, totals);
  }
  return slots;
}

StepRecord decided(const Target& target, const World& world) {
  const auto backend = make_backend(target.device, {});
  const std::vector settings(world.groups, math::rule_named("adamw").values({}));
  Work work;
  work.settings = {.max_norm = 1,
                   .norm_type = world.norm_type,
                   .grad_multiplier = 1,
                   .max_skipped_steps = 9,
                   .groups = world.groups,
                   .ranks = world.ranks,
                   .rank = world.ranks - 1,
                   .clip_per_group = false};
  work.group_settings = settings;
  work.revision = 1;
  const Bytes slots = gathered(world, work.settings);
  // The second step finds the first one's sums in the back end's tables.
  for (int step = 0; step < 2; ++step) {
    target.memory.upload(backend->measure(work).data, slots.data(), slots.size());
    backend->decide(work);
    backend->update(work);
  }
  return backend->record(0);
}

/// The GPU's decision, once it has been compared with the CPU's.
math::Decision agreed(const World& world) {
  math::Decision d{};
  EXPECT_TRUE(as_on_cpu(cuda_target(false),
                        [&](const Target& target) {
                          const StepRecord record = decided(target, world);
                          d = record.decision;
                          Values all{1.0 * static_cast<u32>(d.verdict), d.norm, d.unscale,
                                     d.spike_limit};
                          if (d.verdict == math::Verdict::refused) return all;
                          for (const math::GroupDecision& g : record.groups) {
                            all.insert(all.end(), {g.norm, g.clip_coef, g.multiplier, g.limit});
                          }
                          return all;
                        }))
      << world.ranks << " ranks, " << world.groups << " groups, norm " << world.norm_type;
  return d;
}

TEST(Decide, AnyNumberOfRanksAndGroupsAgreesInEveryNorm) {
  for (const double p : {1.0, 2.0, 3.0, kInf}) {
    for (const auto& [ranks, groups] : {std::pair(1, 300), {2, 1}, {5, 70}, {33, 3}, {600, 2}}) {
      EXPECT_EQ(agreed({ranks, groups, p}).verdict, math::Verdict::update);
    }
  }
}

TEST(Decide, AnyOneRankIsHeard) {
  for (const i32 odd : {1, 31, 32, 255, 256, 298}) {
    SCOPED_TRACE(odd);
    const auto with = [&](const std::function<void(math::RankHeader&)>& edit) {
      // A later rank says the same, and the lowest is named.
      return agreed({300, 1, 2, [&](i32 rank, math::RankHeader& header, math::Totals*) {
                       if (rank == odd || (rank == 299 && odd % 2 == 0)) edit(header);
                     }});
    };
    const auto refused = with([](auto& header) { header.refusal = math::Refusal::bad_lr; });
    EXPECT_EQ(refused.refusal, math::Refusal::bad_lr);
    EXPECT_EQ(refused.refused_by, odd);
    const auto differing = with([](auto& header) { header.unscale = 2; });
    EXPECT_EQ(differing.refusal, math::Refusal::scales_differ);
    EXPECT_EQ(differing.refused_by, odd);
    EXPECT_EQ(with([](auto& h) { h.overflowed = true; }).verdict, math::Verdict::non_finite);
    EXPECT_EQ(with([](auto& h) { h.spike_limit = 0.5; }).verdict, math::Verdict::spike);
    EXPECT_EQ(with([](auto& h) { h.clipped_by = 0.25; }).unscale, 4);
  }
}

TEST(Decide, AnyOneGroupCanSkipTheStep) {
  for (const i32 group : {0, 40, 130, 255, 299}) {
    const World world{2, 300, 2, [&](i32 rank, math::RankHeader&, math::Totals* totals) {
                        if (rank == 1) totals[group].largest_seen = math::magnitude_bits(1e30);
                      }};
    EXPECT_EQ(agreed(world).verdict, math::Verdict::non_finite) << group;
  }
}

}  // namespace
}  // namespace halfstep::test
