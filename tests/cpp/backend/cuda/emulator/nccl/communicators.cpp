// Making, splitting and ending the stub's communicators.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <sstream>
#include <thread>
#include <tuple>

#include "../call.h"
#include "mailbox.h"
#include "operation.h"

using namespace emulator;
using namespace emulator::nccl;

namespace {

std::string member_on(int device) {
  return std::to_string(getpid()) + "." + std::to_string(device);
}

/// Every rank's note, once all have left one under `name`.
std::vector<std::string> swap_notes(const std::string& name, int rank, int ranks,
                                    const std::string& note) {
  post(name + ".rank" + std::to_string(rank), note);
  std::vector<std::string> notes;
  for (int other = 0; other < ranks; ++other) {
    const std::string path = name + ".rank" + std::to_string(other);
    while (!has_arrived(path)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    notes.push_back(read_message(path));
  }
  return notes;
}

ncclComm_t make(Comm comm) { return new ncclComm{std::make_shared<Comm>(std::move(comm))}; }

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::string name = own_folder() + "/comm" + std::to_string(std::random_device()());
  if (name.size() >= sizeof id->internal) fault("the path of NCCL's folder is too long");
  *id = {};
  name.copy(id->internal, name.size());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  if (rank < 0 || rank >= ranks) return ncclInvalidArgument;
  const int device = current_device();
  *comm =
      make({id.internal, swap_notes(id.internal, rank, ranks, member_on(device)), rank, device});
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank, void*) {
  return ncclCommInitRank(comm, ranks, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int, ncclUniqueId* ids,
                                      void*) {
  return ncclCommInitRank(comm, ranks, *ids, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int* devices) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  const auto device = [&](int rank) { return devices == nullptr ? rank : devices[rank]; };
  std::vector<std::string> members(ranks);
  for (int rank = 0; rank < ranks; ++rank) members[rank] = member_on(device(rank));
  for (int rank = 0; rank < ranks; ++rank)
    comms[rank] = make({id.internal, members, rank, device(rank)});
  return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* made, void*) {
  Comm& parent = *handle->shared;
  const std::string name = parent.name + "s" + std::to_string(parent.splits++);
  const int ranks = static_cast<int>(parent.members.size());
  const auto notes =
      swap_notes(name, parent.rank, ranks, std::to_string(color) + " " + std::to_string(key));
  *made = nullptr;
  if (color < 0) return ncclSuccess;
  std::vector<std::pair<int, int>> chosen;  // Keys and ranks.
  for (int rank = 0; rank < ranks; ++rank) {
    int their_color = 0, their_key = 0;
    std::istringstream(notes[rank]) >> their_color >> their_key;
    if (their_color == color) chosen.emplace_back(their_key, rank);
  }
  std::ranges::sort(chosen);
  Comm child{name + "c" + std::to_string(color), {}, 0, parent.device};
  for (const auto& [their_key, rank] : chosen) {
    if (rank == parent.rank) child.rank = static_cast<int>(child.members.size());
    child.members.push_back(parent.members[rank]);
  }
  *made = make(std::move(child));
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Entry entry;
  run_until(comm->shared->last);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Entry entry;
  if (comm != nullptr) comm->shared->aborted = true;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm != nullptr) ncclCommFinalize(comm);
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) {
  *ranks = static_cast<int>(comm->shared->members.size());
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  *device = comm->shared->device;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->shared->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  const Entry entry;
  *error = comm->shared->error;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t, void* memory, std::size_t, void** handle) {
  *handle = memory;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "an error of NCCL's stub";
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

}  // extern "C"
