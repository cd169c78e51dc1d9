// setup_scale [RANKS...]: what set-up costs each rank, with 1,000 tensors on each. The ranks are
// threads, so the times are each rank's own computing, with no network in them.
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "support/setup_cost.h"

namespace {

using halfstep::test::Cluster;

void print_row(const Cluster& cluster) {
  const auto [mean, most, calls] = halfstep::test::simulate_setup(cluster);
  std::printf("| %5d | %2d x %2d x %4d | %11d | %8.0f | %7.0f | %7.2f | %6.2f |\n", cluster.ranks,
              cluster.tensor, cluster.pipeline, cluster.ranks / cluster.tensor / cluster.pipeline,
              static_cast<int>(calls), mean.bytes / 1e3, most.bytes / 1e3, mean.cpu_seconds * 1e3,
              most.cpu_seconds * 1e3);
  std::fflush(stdout);
}

int parse_ranks(const char* text) {
  char* end = nullptr;
  const long ranks = std::strtol(text, &end, 10);
  if (*end != '\0' || ranks < 64 || ranks > 65536 || (ranks & (ranks - 1)) != 0) {
    throw std::invalid_argument("Each argument is a number of ranks: a power of two, 64 to 65536.");
  }
  return static_cast<int>(ranks);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    std::vector<int> sizes;
    for (int i = 1; i < argc; ++i) sizes.push_back(parse_ranks(argv[i]));
    if (sizes.empty()) sizes = {64, 512, 4096};
    std::puts("Per rank: bytes sent plus received, and CPU time. Tensor x pipeline x data.\n");
    std::puts("| ranks |         layout | collectives | kB, mean | kB, max | ms mean | ms max |");
    std::puts("| ----: | -------------: | ----------: | -------: | ------: | ------: | -----: |");
    for (const int ranks : sizes) {
      print_row({.ranks = ranks, .tensor = 8, .pipeline = ranks < 512 ? 4 : ranks < 4096 ? 8 : 16});
      print_row({.ranks = ranks});
    }
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
