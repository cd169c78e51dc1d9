#include <gtest/gtest.h>
#include <halfstep/backends.h>

#include <cstdio>
#include <string>

#include "support/target.h"

namespace halfstep::test {

INSTANTIATE_TEST_SUITE_P(On, Api, testing::ValuesIn(targets()), testing::PrintToStringParamName());

}  // namespace halfstep::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  std::string sets;
  for (const auto& name : halfstep::backends().cpu_available) sets += " " + name;
  std::printf("Instruction sets under test:%s\n", sets.c_str());
  if (sets.find("avx512") == std::string::npos) {
    std::puts("This processor lacks AVX-512. That body runs 16 lanes wide on other instructions.");
  }
  return RUN_ALL_TESTS();
}
