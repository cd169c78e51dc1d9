#include "comm/collectives.h"
#include "comm/conformance.h"
#include "support/sites.h"

#ifdef HALFSTEP_TESTS_HAVE_CUDA
#include "support/cuda.h"
#include "support/stream_ranks.h"
#endif

namespace halfstep::test {

std::vector<Transport> transports() {
  std::vector<Transport> found{
      {"alone", [](const RankBody& body) { body(std::make_shared<Alone>(), cpu_target()); }}};
  const auto add = [&found](const Site& site, int count) {
    const auto run = [site, count](const RankBody& body) {
      run_ranks(site.ranks(count), [&](const Rank& rank) { body(rank, site.target); });
    };
    found.push_back({"threads_" + std::to_string(count) + "_on_" + site.target.name, run});
  };
  const std::vector<Site> all = sites();
  add(all.front(), 1);
  add(all.front(), 3);
#ifdef HALFSTEP_TESTS_HAVE_CUDA
  if (cuda_devices() == 0) return found;
  add(all.back(), 2);
  found.push_back({"streams_2_on_cuda", [](const RankBody& body) {
                     run_ranks(2, [&](const Rank& rank) {
                       body(std::make_shared<StreamRank>(rank), cuda_target(false));
                     });
                   }});
#endif
  return found;
}

INSTANTIATE_TEST_SUITE_P(On, Threads, testing::ValuesIn(sites()),
                         testing::PrintToStringParamName());

}  // namespace halfstep::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
