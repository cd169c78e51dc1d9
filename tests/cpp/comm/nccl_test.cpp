// One rank for each GPU of this machine, up to four, each on a thread.
#include <halfstep/nccl.h>

#include <cstdio>
#include <stdexcept>

#include "comm/conformance.h"
#include "support/cuda.h"
#include "support/thread_ranks.h"

namespace halfstep::test {
namespace {

void run_on_gpus(bool device_memory, const RankBody& body) {
  const int count = std::min(cuda_devices(), 4);
  std::vector<ncclComm_t> comms(count);
  const ncclResult_t result = ncclCommInitAll(comms.data(), count, nullptr);
  if (result != ncclSuccess) throw std::logic_error(ncclGetErrorString(result));
  run_ranks(count, [&](const Rank& thread) {
    const int device = thread->rank();
    must(cudaSetDevice(device));
    const std::shared_ptr<ncclComm> comm(comms[device], ncclCommAbort);
    body(nccl_communicator(comm.get(), device, Seconds(60)),
         device_memory ? cuda_target(false, device) : cpu_target());
    must(cudaDeviceSynchronize());
    thread->all_gather({});  // No rank leaves while another still needs it.
  });
}

TEST(Nccl, BadArgumentsAreRefusedAndDoNoHarm) {
  EXPECT_TRUE(backends().nccl);
  EXPECT_THROW(nccl_communicator(nullptr, 0), ArgumentError);
  run_on_gpus(true, [](const std::shared_ptr<Communicator>& ranks, const Target& target) {
    const Device other{DeviceType::cuda, target.device.index + 1};
    EXPECT_THROW(ranks->all_gather({nullptr, 1, other}), ArgumentError);
    EXPECT_THROW(ranks->all_to_all({}), ArgumentError);
    EXPECT_NO_THROW(ranks->all_gather({}));
  });
}

TEST(Nccl, AnExchangeOfGpuMemoryCanBeCapturedSinceItNeverWaits) {
  run_on_gpus(true, [](const std::shared_ptr<Communicator>& ranks, const Target& target) {
    const Buffer out(target, DType::float32, {ranks->size()});
    const Buffer in(target, DType::float32, {ranks->size()});
    const std::vector<std::size_t> bytes(ranks->size(), sizeof(float));
    const Stream stream = make_stream();
    const auto exchange = [&] {
      ranks->all_to_all(
          {out.view().data, bytes, in.view().data, bytes, target.device, stream.get()});
    };
    exchange();
    must(cudaDeviceSynchronize());
    // Not `capture`, whose mode would forbid the other threads their calls.
    must(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
    exchange();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    must(cudaStreamEndCapture(stream.get(), &graph));
    must(cudaGraphInstantiate(&runnable, graph, 0));
    out.fill(5);
    must(cudaGraphLaunch(runnable, stream.get()));
    EXPECT_TRUE(same(in.download(), Values(ranks->size(), 5)));
    must(cudaGraphExecDestroy(runnable));
    must(cudaGraphDestroy(graph));
  });
}

}  // namespace

std::vector<Transport> transports() {
  return {{"nccl_from_the_host", [](const RankBody& body) { run_on_gpus(false, body); }},
          {"nccl", [](const RankBody& body) { run_on_gpus(true, body); }}};
}

}  // namespace halfstep::test

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&argc, argv);
  if (halfstep::test::cuda_devices() == 0) {
    std::puts("There is no CUDA device, so the tests of NCCL are skipped.");
    return kSkipped;
  }
  return RUN_ALL_TESTS();
}
