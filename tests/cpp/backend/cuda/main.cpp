#include <gtest/gtest.h>

#include <cstdio>

#include "trial.h"

namespace halfstep::test {

INSTANTIATE_TEST_SUITE_P(In, Gpu, testing::ValuesIn(settings({false})),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(In, Offloaded, testing::ValuesIn(settings({true})),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(In, Either, testing::ValuesIn(settings({false, true})),
                         testing::PrintToStringParamName());

}  // namespace halfstep::test

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&argc, argv);
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  if (halfstep::test::cuda_devices() == 0) {
    std::puts("There is no CUDA device, so these tests are skipped.");
    return kSkipped;
  }
  return RUN_ALL_TESTS();
}
