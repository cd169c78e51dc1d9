// Communicators, placements and the replica check.
#include <halfstep/replicas.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "bindings.h"
#include "comm/alone.h"
#include "comm/collectives.h"
#include "core/text.h"
#include "dlpack.h"

namespace halfstep::python {
namespace {

using namespace nb::literals;
using Span = std::pair<std::int64_t, std::int64_t>;

/// Hands the bytes, as tensors, to an object that calls torch.distributed.
class TorchCommunicator final : public Communicator {
 public:
  TorchCommunicator(nb::object engine, int rank, int size, bool reaches_cuda)
      : engine_(std::move(engine)), rank_(rank), size_(size), reaches_cuda_(reaches_cuda) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] bool reaches(Device device) const override {
    return device.type == DeviceType::cpu || reaches_cuda_;
  }

  // The stream is torch's current one already.
  void all_gather(const Slots& slots) override {
    if (size_ == 1 || slots.bytes_per_rank == 0) return;
    const nb::gil_scoped_acquire gil;
    engine_.attr("all_gather")(bytes_at(slots.data, slots.bytes_per_rank * size_, slots.device));
  }

  void all_to_all(const Pieces& pieces) override {
    const nb::gil_scoped_acquire gil;
    const std::vector send(pieces.send_bytes.begin(), pieces.send_bytes.end());
    const std::vector receive(pieces.receive_bytes.begin(), pieces.receive_bytes.end());
    engine_.attr("all_to_all")(
        bytes_at(pieces.send, std::reduce(send.begin(), send.end()), pieces.device), send,
        bytes_at(pieces.receive, std::reduce(receive.begin(), receive.end()), pieces.device),
        receive);
  }

 private:
  static nb::object bytes_at(const void* data, std::size_t count, Device device) {
    return to_torch(
        {{const_cast<void*>(data), DType::uint8, {static_cast<std::int64_t>(count)}, {1}, device}});
  }

  nb::object engine_;
  int rank_;
  int size_;
  bool reaches_cuda_;
};

void construct(Placement* self, std::string name, std::optional<std::vector<std::int64_t>> shape,
               const std::vector<std::vector<Span>>& indices, std::optional<Span> flat,
               std::int64_t instance, bool instance_guessed, bool duplicate) {
  Placement placement{.name = std::move(name),
                      .global_shape = std::move(shape),
                      .instance = instance,
                      .instance_guessed = instance_guessed,
                      .duplicate = duplicate};
  for (const auto& spans : indices) {
    auto& ranges = placement.indices.emplace_back();
    for (const auto& [begin, end] : spans) ranges.push_back({begin, end});
    if (spans.empty()) ranges.emplace_back();  // In Python, no ranges are no indices.
  }
  if (flat) placement.flat = Range{flat->first, flat->second};
  new (self) Placement(std::move(placement));
}

using HeldSpec = std::pair<Placement, std::vector<std::pair<std::string, nb::object>>>;

auto check(Communicator& group, const std::vector<HeldSpec>& specs, const nb::int_& stream) {
  TensorReader reader;
  std::vector<Held> held;
  together(group, [&] {
    for (const auto& [placement, tensors] : specs) {
      held.push_back({placement, {}});
      try {
        for (const auto& [label, tensor] : tensors) {
          held.back().tensors.push_back({label, reader.view(tensor)});
        }
      } catch (const ArgumentError& cause) {
        throw ArgumentError(cat("Parameter '", placement.name, "' ", cause.what(), "."));
      }
    }
  });
  std::vector<std::tuple<std::string, std::string, std::vector<int>>> found;
  for (const auto& [name, label, ranks] :
       check_replicas(group, held, PyLong_AsVoidPtr(stream.ptr()))) {
    found.emplace_back(name, label, ranks);
  }
  return found;
}

std::string as_text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::list as_bytes(const std::vector<std::string>& texts) {
  nb::list list;
  for (const auto& text : texts) list.append(nb::bytes(text.data(), text.size()));
  return list;
}

}  // namespace

void bind_parallel(nb::module_& module) {
  nb::class_<Communicator>(module, "Communicator")
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size);
  nb::class_<Alone, Communicator>(module, "Alone").def(nb::init<>());
  nb::class_<TorchCommunicator, Communicator>(module, "TorchCommunicator")
      .def(nb::init<nb::object, int, int, bool>());
  nb::class_<Placement>(module, "Placement")
      .def("__init__", &construct, "name"_a, "shape"_a.none(), "indices"_a, "flat"_a.none(),
           "instance"_a, "instance_guessed"_a, "duplicate"_a);

  module.def(
      "agree",
      [](Communicator& group, const std::optional<std::string>& message) {
        agree(group, message ? std::optional(Failure(ArgumentError(*message))) : std::nullopt);
      },
      "group"_a, "message"_a.none());
  module.def("gather", [](Communicator& group, const nb::bytes& own) {
    return as_bytes(gather_texts(group, as_text(own)));
  });
  module.def("exchange", [](Communicator& group, const std::vector<nb::bytes>& out) {
    std::vector<std::string> texts;
    texts.reserve(out.size());
    for (const auto& bytes : out) texts.push_back(as_text(bytes));
    return as_bytes(exchange_texts(group, texts));
  });
  module.def("check_replicas", &check);
}

}  // namespace halfstep::python
