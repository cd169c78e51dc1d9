#include "support/sites.h"

#ifdef HALFSTEP_TESTS_HAVE_CUDA
#include "support/cuda.h"
#endif

namespace halfstep::test {

std::vector<Site> sites() {
  std::vector<Site> found{{cpu_target()}};
  found[0].target.name = "cpu";
#ifdef HALFSTEP_TESTS_HAVE_CUDA
  if (cuda_devices() == 0) return found;
  const auto queue_copy = [](void* to, const void* from, std::size_t bytes, bool wait) {
    must(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault));
    if (wait) must(cudaStreamSynchronize(nullptr));
  };
  const auto order_streams = [](void* later, void* earlier) {
    const Event event = make_event();
    must(cudaEventRecord(event.get(), static_cast<cudaStream_t>(earlier)));
    must(cudaStreamWaitEvent(static_cast<cudaStream_t>(later), event.get(), 0));
  };
  found.push_back({cuda_target(false)});
  found.push_back({cuda_target(true)});
  found.push_back({cuda_target(false), queue_copy, order_streams});
#endif
  return found;
}

}  // namespace halfstep::test
