// Sections timed by events. In the emulator, each piece of queued work takes a microsecond.
#include <emulator/control.h>
#include <gtest/gtest.h>
#include <halfstep/stragglers.h>

#include "backend/cuda/runtime.h"

namespace halfstep::test {
namespace {

TEST(StragglersOnAGpu, OnlyAReportWaitsAndEventsAreUsedAgain) {
  const cuda::Stream stream;
  cuda::Event work;
  Stragglers timer({}, {.every = 0, .device = {DeviceType::cuda, 0}});
  for (int round = 0; round < 2; ++round) {
    const auto before = emulator::counters();
    for (int step = 0; step < 5; ++step) {
      const auto token = timer.begin("forward", {}, stream.get());
      for (int i = 0; i < 9; ++i) work.record(stream.get());
      timer.end(token, stream.get());
      EXPECT_FALSE(timer.step(stream.get()));
    }
    EXPECT_EQ(emulator::counters().host_waits, before.host_waits);
    const auto report = timer.report(stream.get());
    ASSERT_TRUE(report);
    EXPECT_EQ(report->steps, 5);
    EXPECT_NEAR(report->sections.at(0).seconds.median, 10e-6, 1e-9);
    EXPECT_EQ(emulator::counters().allocations > before.allocations, round == 0);
  }
}

}  // namespace
}  // namespace halfstep::test
