// What sharding will ask of a back end: parts of parameters, replicas, and several ranks' slots.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>

#include "backend/cpu/cpu_backend.h"
#include "support/rig.h"

namespace halfstep::test {
namespace {

using math::kBlock;
using math::Verdict;

HostParameter random_parameter(DType dtype, std::size_t count) {
  Random random(count);
  const Values weights = random.uniform(count);
  return {dtype, weights, dtype, random.spread(count, -14, 3)};
}

HostParameter with_gradient(const Values& gradient) {
  return {DType::float32, Values(gradient.size(), 1), DType::float32, gradient};
}

Rig clipping(double norm_type = 2) {
  Rig rig(cpu::chosen_kernels());
  rig.settings.max_norm = 1;
  rig.settings.norm_type = norm_type;
  return rig;
}

TEST(Segments, CutsAtBlockBordersChangeNoBit) {
  for (const DType dtype : kFloatingTypes) {
    for (const double p : {1.0, 2.0, 3.0, kInf}) {
      SCOPED_TRACE(to_string(dtype) + ", norm " + std::to_string(p));
      HostParameter whole = random_parameter(dtype, 4 * kBlock + 77), cut = whole;
      Rig one = clipping(p), three = clipping(p);
      one.add(whole);
      three.add(cut, {.begin = 4 * kBlock});
      three.add(cut, {.end = kBlock});
      three.add(cut, {.begin = kBlock, .end = 4 * kBlock});
      EXPECT_EQ(three.step().decision.norm, one.step().decision.norm);
      EXPECT_TRUE(cut == whole);
    }
  }
}

TEST(Segments, ElementsOutsideTheRangeAreNeitherReadNorWritten) {
  Values gradient(3 * kBlock, kNan);
  std::fill_n(gradient.begin() + kBlock, 100, 2.0);
  HostParameter p = with_gradient(gradient);
  Rig rig = clipping();
  rig.add(p, {.begin = kBlock, .end = kBlock + 100});
  EXPECT_EQ(rig.step().decision.norm, 20);
  const Values weights = decode(p.dtype, p.weight);
  for (i64 i = 0; i < p.count; ++i) ASSERT_EQ(weights[i] == 1, std::isnan(gradient[i])) << i;
}

TEST(Segments, AnUncountedOneIsUpdatedButLeftOutOfTheNorm) {
  for (const double p : {1.0, 2.0, 3.0, kInf}) {
    HostParameter owned = with_gradient({3, -4}), replica = with_gradient({100});
    Rig rig = clipping(p);
    rig.add(owned);
    rig.add(replica, {.counted = false});
    const double norm = norm_of({3, -4}, p);
    EXPECT_NEAR(rig.step().decision.norm, norm, 1e-11);
    EXPECT_TRUE(near(decode(DType::float32, replica.exp_avg), {0.1 * 100 / norm}, 0, 1e-6)) << p;
  }
}

TEST(Ranks, ShardsOfAParameterGiveTheBitsOfTheWhole) {
  for (const double p : {1.0, 2.0, kInf}) {
    HostParameter whole = random_parameter(DType::bfloat16, 3 * kBlock + 9), shared = whole;
    Rig alone = clipping(p), first = clipping(p), second = clipping(p), idle = clipping(p);
    alone.add(whole);
    first.add(shared, {.end = 2 * kBlock});
    second.add(shared, {.begin = 2 * kBlock});
    const double norm = alone.step().decision.norm;
    for (const StepRecord& record : step_together({&first, &idle, &second})) {
      EXPECT_EQ(record.decision.verdict, Verdict::update);
      EXPECT_EQ(record.decision.norm, norm);
    }
    EXPECT_TRUE(shared == whole) << p;
  }
}

TEST(Ranks, OtherNormsMergeAcrossRanksAndGroupsOfVeryDifferentSize) {
  HostParameter a = with_gradient({3, 4}), b = with_gradient({0x1P-90});
  HostParameter c = with_gradient({5}), d = with_gradient({0});
  Rig first = clipping(3), second = clipping(3);
  first.add(a);
  first.add(b, {.group = 1});
  second.add(c);
  second.add(d, {.group = 1});
  const auto records = step_together({&first, &second});
  EXPECT_EQ(records[0].decision.norm, records[1].decision.norm);
  EXPECT_TRUE(near({records[0].decision.norm, records[0].groups[0].norm, records[0].groups[1].norm},
                   {6, 6, 0x1P-90}, 0, 1e-11));
}

TEST(Ranks, AllSkipForANanInAReplicaThatIsNotCounted) {
  HostParameter owned = with_gradient({1, 2}), replica = with_gradient({1, kNan});
  const HostParameter owned_before = owned, replica_before = replica;
  Rig owner = clipping(), other = clipping();
  owner.add(owned);
  other.add(replica, {.counted = false});
  const auto records = step_together({&owner, &other});
  for (std::size_t rank = 0; rank < 2; ++rank) {
    EXPECT_EQ(records[rank].decision.verdict, Verdict::non_finite);
    EXPECT_EQ(records[rank].faults.at(0).nans, rank);
  }
  EXPECT_TRUE(owned == owned_before && replica == replica_before);
}

TEST(Ranks, NoGradientOnAnyRankIsNeitherAnUpdateNorASkip) {
  Rig first = clipping(), second = clipping();
  for (const StepRecord& record : step_together({&first, &second})) {
    EXPECT_EQ(record.decision.verdict, Verdict::no_gradients);
    EXPECT_EQ(record.decision.norm, 0);
  }
}

constexpr i64 kPast32Bits = (i64{1} << 31) + kBlock;

/// bfloat16 zeros, which take memory only where they are written.
std::shared_ptr<u16[]> untouched(i64 count) {
  const std::size_t bytes = count * sizeof(u16);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  madvise(start, bytes, MADV_HUGEPAGE);
  return {static_cast<u16*>(start), [bytes](u16* p) { munmap(p, bytes); }};
}

Operand operand(const std::shared_ptr<u16[]>& memory) {
  return {.data = memory.get(), .dtype = DType::bfloat16, .present = true};
}

TEST(LargeIndices, TheMeasurePassReachesTheLastElement) {
  constexpr i64 kCount = kPast32Bits + 5;
  const auto gradient = untouched(kCount);
  gradient[0] = to_bfloat16(3);
  gradient[i64{1} << 31] = to_bfloat16(4);
  gradient[kCount - 1] = to_bfloat16(12);
  Rig rig = clipping();
  rig.add({.count = kCount}, operand(gradient));
  const auto* totals = math::totals_of(rig.measure().data, rig.settings, 0);
  EXPECT_EQ(math::value_of(totals->sum), 13 * 13);
  EXPECT_EQ(bit_cast<double>(totals->largest), 12);
}

TEST(LargeIndices, ASegmentThatBeginsFarIntoItsParameterIsUpdated) {
  HostParameter expected = random_parameter(DType::bfloat16, kBlock + 37), far = expected;
  const auto weight = untouched(kPast32Bits + far.count);
  const auto gradient = untouched(kPast32Bits + far.count);
  std::memcpy(&weight[kPast32Bits], far.weight.data(), far.weight.size());
  std::memcpy(&gradient[kPast32Bits], far.gradient.data(), far.gradient.size());
  Rig reference = clipping(), rig = clipping();
  reference.add(expected);
  rig.add({.begin = kPast32Bits,
           .count = far.count,
           .weight = operand(weight),
           .extra = far.extra.data(),
           .moments = {far.exp_avg.data(), far.exp_avg_sq.data()}},
          operand(gradient));
  EXPECT_EQ(rig.step().decision.norm, reference.step().decision.norm);
  std::memcpy(far.weight.data(), &weight[kPast32Bits], far.weight.size());
  EXPECT_TRUE(far == expected);
}

}  // namespace
}  // namespace halfstep::test
