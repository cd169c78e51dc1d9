// NCCL's collectives, sends and receives, each described as an Operation.
#include <algorithm>
#include <cstring>
#include <span>

#include "../call.h"
#include "../regions.h"
#include "math/lanes.h"
#include "operation.h"

using namespace emulator;
using namespace emulator::nccl;

namespace {

using halfstep::math::BFloat;
using halfstep::math::Half;
using Float = halfstep::math::Lanes<float>;

template <class Visit>
auto with_type(ncclDataType_t type, const Visit& visit) {
  switch (type) {
    case ncclInt8:
      return visit(std::int8_t{});
    case ncclUint8:
      return visit(std::uint8_t{});
    case ncclInt32:
      return visit(std::int32_t{});
    case ncclUint32:
      return visit(std::uint32_t{});
    case ncclInt64:
      return visit(std::int64_t{});
    case ncclUint64:
      return visit(std::uint64_t{});
    case ncclFloat16:
      return visit(Half{});
    case ncclFloat32:
      return visit(float{});
    case ncclFloat64:
      return visit(double{});
    case ncclBfloat16:
      return visit(BFloat{});
  }
  fault("NCCL's stub lacks this type");
}

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  return with_type(type, [&](auto element) { return count * sizeof element; });
}

template <class T>
auto value_at(const char* bytes) {
  T element;
  std::memcpy(&element, bytes, sizeof element);
  if constexpr (std::is_class_v<T>) {
    return Float::load(&element);
  } else {
    return element;
  }
}

/// Replaces each element of `into` by `change` of it and the element of `other`, rounded.
template <class Change>
void combine(ncclDataType_t type, std::string& into, const std::string& other,
             const Change& change) {
  with_type(type, [&]<class T>(T element) {
    for (std::size_t at = 0; at < into.size(); at += sizeof element) {
      const auto result = change(value_at<T>(&into[at]), value_at<T>(&other[at]));
      if constexpr (std::is_class_v<T>) {
        Float::store(&element, static_cast<float>(result));
      } else {
        element = static_cast<T>(result);
      }
      std::memcpy(&into[at], &element, sizeof element);
    }
  });
}

/// As in NCCL, each partial result is rounded to the type, and a mean of floats scales first.
void set_reduction(Operation& operation, ncclDataType_t type, ncclRedOp_t op) {
  const auto ranks = static_cast<int>(operation.comm->members.size());
  const bool scales = op >= ncclNumOps || (op == ncclAvg && type >= ncclFloat16);
  operation.call += " by operator " + std::to_string(std::min(op, ncclNumOps));
  if (scales) {
    const double factor = op == ncclAvg ? 1.0 / ranks : operation.comm->factors.at(op - ncclNumOps);
    operation.prepare = [=](std::string& bytes) {
      combine(type, bytes, bytes, [=]<class T>(T x, T) { return x * static_cast<T>(factor); });
    };
  }
  operation.reduce = [=](const std::vector<std::string>& parts) {
    std::string result = parts.front();
    for (const std::string& part : std::span(parts).subspan(1)) {
      combine(type, result, part, [=]<class T>(T a, T b) {
        return op == ncclMax   ? std::max(a, b)
               : op == ncclMin ? std::min(a, b)
                               : T(op == ncclProd ? a * b : a + b);
      });
    }
    if (op == ncclAvg && !scales)
      combine(type, result, result, [=](auto x, auto) { return x / ranks; });
    return result;
  };
}

constexpr const char* kPointToPoint = "sends and receives";

thread_local int group_depth = 0;
// A pointer, since kernels overwrite thread-local storage and so must find nothing to destroy.
thread_local std::vector<Operation>* grouped = nullptr;

/// Adds a call to the open group, in which a communicator's sends and receives are one operation.
ncclResult_t submit(Operation operation) {
  ncclGroupStart();
  const auto joins = std::ranges::find_if(*grouped, [&](const Operation& open) {
    return open.comm == operation.comm && open.call == kPointToPoint &&
           operation.call == kPointToPoint;
  });
  if (joins == grouped->end()) {
    grouped->push_back(std::move(operation));
  } else {
    if (joins->stream != operation.stream) fault("NCCL's stub takes one stream in a group");
    for (const auto& [peer, link] : operation.links) {
      std::ranges::copy(link.sent, std::back_inserter(joins->links[peer].sent));
      std::ranges::copy(link.received, std::back_inserter(joins->links[peer].received));
    }
  }
  return ncclGroupEnd();
}

/// The `index`th run of `bytes`.
std::vector<Span> slot(const void* data, std::size_t bytes, int index = 0) {
  return {{static_cast<char*>(const_cast<void*>(data)) + index * bytes, bytes}};
}

std::vector<Span> only_if(bool wanted, const std::vector<Span>& spans) {
  return wanted ? spans : std::vector<Span>{};
}

/// An operation with all ranks, whose links `link_with(peer)` gives.
template <class LinkWith>
Operation collective(const std::string& name, ncclDataType_t type, ncclComm_t comm,
                     cudaStream_t stream, const LinkWith& link_with) {
  Operation operation{comm->shared, stream, name + " of type " + std::to_string(type)};
  for (int peer = 0; peer < std::ssize(comm->shared->members); ++peer)
    operation.links[peer] = link_with(peer);
  return operation;
}

ncclResult_t point_to_point(int peer, Link link, std::size_t count, ncclComm_t comm,
                            cudaStream_t stream) {
  if (peer < 0 || peer >= std::ssize(comm->shared->members)) return ncclInvalidArgument;
  return count == 0 ? ncclSuccess
                    : submit({comm->shared, stream, kPointToPoint, {{peer, std::move(link)}}});
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  if (group_depth++ == 0) grouped = new std::vector<Operation>;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0) return ncclSuccess;
  const std::unique_ptr<std::vector<Operation>> operations(std::exchange(grouped, nullptr));
  const Entry entry;
  for (Operation& operation : *operations) {
    if (issue(std::move(operation)) != cudaSuccess) return ncclUnhandledCudaError;
  }
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return point_to_point(peer, {.sent = slot(from, bytes_of(count, type))}, count, comm, stream);
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return point_to_point(peer, {.received = slot(to, bytes_of(count, type))}, count, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  return submit(collective("all-gather", type, comm, stream, [&](int peer) {
    return Link{slot(from, bytes), slot(to, bytes, peer)};
  }));
}

ncclResult_t ncclAlltoAll(const void* from, void* to, std::size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  return submit(collective("all-to-all", type, comm, stream, [&](int peer) {
    return Link{slot(from, bytes, peer), slot(to, bytes, peer)};
  }));
}

ncclResult_t ncclGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  return submit(collective("gather to " + std::to_string(root), type, comm, stream, [&](int peer) {
    return Link{only_if(peer == root, slot(from, bytes)),
                only_if(comm->shared->rank == root, slot(to, bytes, peer))};
  }));
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  return submit(
      collective("broadcast from " + std::to_string(root), type, comm, stream, [&](int peer) {
        return Link{only_if(comm->shared->rank == root, slot(from, bytes)),
                    only_if(peer == root, slot(to, bytes))};
      }));
}

ncclResult_t ncclBcast(void* data, std::size_t count, ncclDataType_t type, int root,
                       ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  Operation operation = collective("all-reduce", type, comm, stream,
                                   [&](int) { return Link{slot(from, bytes), slot(to, bytes)}; });
  set_reduction(operation, type, op);
  return submit(std::move(operation));
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  Operation operation =
      collective("reduce to " + std::to_string(root), type, comm, stream, [&](int peer) {
        return Link{only_if(peer == root, slot(from, bytes)),
                    only_if(comm->shared->rank == root, slot(to, bytes))};
      });
  set_reduction(operation, type, op);
  return submit(std::move(operation));
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  Operation operation = collective("reduce-scatter", type, comm, stream, [&](int peer) {
    return Link{slot(from, bytes, peer), slot(to, bytes)};
  });
  set_reduction(operation, type, op);
  return submit(std::move(operation));
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      int residence, ncclComm_t comm) {
  constexpr int kOnTheHost = 1;
  if (residence != kOnTheHost) fault("NCCL's stub takes a factor only from the host");
  auto& factors = comm->shared->factors;
  *op = static_cast<ncclRedOp_t>(ncclNumOps + factors.size());
  with_type(type, [&]<class T>(T) {
    factors.push_back(static_cast<double>(value_at<T>(static_cast<char*>(scalar))));
  });
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

}  // extern "C"
