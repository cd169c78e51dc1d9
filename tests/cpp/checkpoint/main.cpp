#include "common.h"

namespace halfstep::test {

INSTANTIATE_TEST_SUITE_P(On, Checkpoints, testing::ValuesIn(sites()),
                         testing::PrintToStringParamName());

}  // namespace halfstep::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
