// Judging and summing up, with given times.
#include <gtest/gtest.h>

#include "monitor/stragglers/judge.h"
#include "monitor/stragglers/timeline.h"

namespace halfstep::test {
namespace {

using stragglers::RankTimes;
using Timed = std::vector<std::pair<std::string, double>>;

/// A rank that runs these sections back to back, the same in every step.
RankTimes steady(const Timed& sections, double work = 0) {
  RankTimes times{{.steps = 20}, {}};
  for (const auto& [name, seconds] : sections) {
    times.totals.busy += seconds;
    const double each = work > 0 ? seconds / work : 0;
    times.sections.push_back({name,
                              {.seconds = seconds,
                               .own = {seconds, seconds, seconds},
                               .end = times.totals.busy,
                               .work = work,
                               .throughput = work / seconds,
                               .own_per_work = {each, each, each}}});
    work = 0;
  }
  return times;
}

StragglerReport judged(const std::vector<RankTimes>& ranks) {
  return stragglers::Judge({.patience = 1}).judge(ranks);
}

Timed blamed(const std::vector<RankTimes>& ranks) {
  Timed found;
  for (const SlowRank& slow : judged(ranks).slow) found.emplace_back(slow.section, slow.rank);
  return found;
}

RankTimes lagging() { return steady({{"forward", 5}, {"backward", 2}}); }
RankTimes held_up() { return steady({{"forward", 1}, {"backward", 6}}); }

TEST(Stragglers, RanksThatWaitInAnUnmarkedCollectiveAreNotBlamed) {
  const StragglerReport report = judged({held_up(), held_up(), lagging(), held_up()});
  ASSERT_EQ(report.slow.size(), 1);
  EXPECT_EQ(to_string(report.slow[0]),
            "Rank 2 is slow: in 'forward' it takes 5.0 times as long as the others (1 report).");
  EXPECT_EQ(report.compute, (std::vector<double>{3, 3, 7, 3}));
  EXPECT_EQ(report.waiting, (std::vector<double>{4, 4, 0, 4}));
  EXPECT_EQ(report.sections[0].seconds.max_rank, 2);
  EXPECT_EQ(report.sections[1].seconds.min_rank, 2);
  EXPECT_EQ(report.sections[1].seconds.median, 6);

  EXPECT_EQ(blamed({held_up(), lagging()}), (Timed{{"forward", 1}}));
  EXPECT_EQ(blamed({lagging(), lagging(), held_up(), lagging()}), Timed{});
}

TEST(Stragglers, SlownessAfterTheLastCollectiveShowsInWhoComesLate) {
  RankTimes waiter = steady({{"backward", 6}, {"step", 1}});
  waiter.totals.early = 4;
  EXPECT_EQ(blamed({waiter, steady({{"backward", 2}, {"step", 5}})}), (Timed{{"step", 1}}));
}

TEST(Stragglers, SlownessInTheSectionOfTheCollectiveNeedsKnownWaits) {
  const RankTimes slow = steady({{"backward", 6}});
  EXPECT_EQ(blamed({slow, slow}), Timed{});
  RankTimes waiter = slow;
  waiter.sections[0].figures.own = {2, 2, 2};
  waiter.totals.busy = 2;
  waiter.totals.waiting = 4;
  EXPECT_EQ(blamed({slow, waiter}), (Timed{{"backward", 0}}));
}

TEST(Stragglers, MoreWorkOtherStagesNoiseAndTriflesAreNotSlowness) {
  const RankTimes usual = steady({{"forward", 1}, {"backward", 2}}, 10);
  const Timed thrice{{"forward", 3}, {"backward", 6}};
  EXPECT_EQ(blamed({usual, steady(thrice, 30)}), Timed{});
  EXPECT_EQ(blamed({usual, steady(thrice, 10)}), (Timed{{"backward", 1}}));
  EXPECT_EQ(judged({usual, steady(thrice, 6)}).sections[0].throughput->min, 2);
  EXPECT_EQ(blamed({usual, usual, steady({{"last stage", 9}})}), Timed{});

  RankTimes noisy = lagging();
  noisy.sections[0].figures.own.low = 1;
  EXPECT_EQ(blamed({held_up(), noisy}), Timed{});
  EXPECT_EQ(blamed({steady({{"a", 1e-5}}), steady({{"a", 9e-4}})}), Timed{});
  EXPECT_EQ(blamed({steady({{"a", 1}, {"b", 99}}), steady({{"a", 3}, {"b", 97}})}), Timed{});
}

TEST(Stragglers, AnEpisodeBeginsAndEndsAfterSeveralReports) {
  stragglers::Judge judge({.patience = 2});
  std::string seen;
  for (const char given : std::string("s.sss.ss..ss")) {
    const std::vector ranks{held_up(), given == 's' ? lagging() : held_up()};
    const auto slow = judge.judge(ranks).slow;
    seen += slow.empty() ? "." : (slow[0].is_new ? "N" : "s");
  }
  EXPECT_EQ(seen, "...Ns..s...N");
}

/// Each mark comes a second after the one before.
struct TickingClock final : DeviceClock {
  bool mark(std::size_t slot, void* /*stream*/) override {
    moments.resize(std::max(moments.size(), slot + 1));
    moments[slot] = ++now;
    return true;
  }
  double seconds_between(std::size_t earlier, std::size_t later) override {
    return moments[later] - moments[earlier];
  }
  std::vector<double> moments;
  double now = 0;
};

TEST(Stragglers, EachMomentCountsOnceAndMemoryIsBounded) {
  auto owned = std::make_unique<TickingClock>();
  const TickingClock& clock = *owned;
  stragglers::Timeline line(std::move(owned));
  line.restart(nullptr);
  for (int step = 0; step < 300; ++step) {
    const auto outer = line.begin("outer", {.work = 14}, nullptr);
    for (int i = 0; i < 2; ++i) line.end(line.begin("inner", {}, nullptr), nullptr);
    line.begin("", {.waits = true}, nullptr);
    line.begin("in a wait", {}, nullptr);
    line.end(outer, nullptr);
    line.end_step(nullptr);
  }
  const auto [totals, sections] = line.summarize(nullptr);
  EXPECT_EQ(totals.steps, 128);
  EXPECT_LE(clock.moments.size(), 130 * 10);
  EXPECT_EQ(totals.busy, 7);
  EXPECT_EQ(totals.waiting, 2);
  EXPECT_EQ(totals.outside.own.median, 2);
  ASSERT_EQ(sections.size(), 3);
  EXPECT_EQ(sections[0].figures.own.median, 3);
  EXPECT_EQ(sections[0].figures.throughput, 2);
  EXPECT_EQ(sections[1].figures.seconds, 2);
  EXPECT_TRUE(sections[2].figures.waits);

  line.restart(nullptr);
  for (int i = 0; i < 20000; ++i) line.end(line.begin("endless", {}, nullptr), nullptr);
  EXPECT_LE(clock.moments.size(), stragglers::Timeline::kMostMarks + 1);
  EXPECT_EQ(line.summarize(nullptr).totals.steps, 0);
}

}  // namespace
}  // namespace halfstep::test
