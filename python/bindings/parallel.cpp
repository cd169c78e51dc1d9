#include <halfstep/replicas.h>

#include <algorithm>

#include "bindings.h"
#include "comm/collectives.h"
#include "comm/wire.h"
#include "dlpack.h"

namespace halfstep::python {
namespace {

using Span = std::pair<std::int64_t, std::int64_t>;

void construct_placement(Placement* self, std::string name,
                         std::optional<std::vector<std::int64_t>> shape,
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
    if (spans.empty()) ranges.emplace_back();  // In Python, an empty list selects nothing.
  }
  if (flat) placement.flat = Range{flat->first, flat->second};
  new (self) Placement(std::move(placement));
}

void construct_zero(Zero* self, i64 stage, std::optional<i64> group_size, bool overlap_gather,
                    bool reduce_scatter, std::optional<i64> bucket_bytes,
                    std::vector<std::size_t> order, const std::optional<nb::bytes>& node) {
  // Clamps, so that a value too large for an int still fails validation.
  const auto narrow = [](i64 x) {
    return static_cast<int>(std::clamp<i64>(x, -(1 << 30), 1 << 30));
  };
  Zero zero{narrow(stage), {}, overlap_gather, reduce_scatter, bucket_bytes, std::move(order)};
  if (group_size) zero.group_size = narrow(*group_size);
  if (node) zero.node = as_text(*node);
  validate(zero);
  new (self) Zero(std::move(zero));
}

std::optional<std::tuple<std::string, int, std::string>> difference_in(
    Communicator& group, const std::vector<std::string>& items) {
  Writer list;
  for (const std::string& item : items) list.text(item);
  const auto found = first_difference(group, list.bytes());
  if (!found) return std::nullopt;
  return std::tuple(found->first, found->rank, found->other);
}

using HeldSpec = std::pair<Placement, std::vector<std::pair<std::string, nb::object>>>;

nb::list check(Communicator& group, const std::vector<HeldSpec>& specs, const nb::int_& stream) {
  TensorReader reader;
  std::vector<Held> held;
  raise_on_all_ranks(group, [&] {
    for (const auto& [placement, tensors] : specs) {
      held.push_back({placement, {}});
      for (const auto& [label, tensor] : tensors) {
        held.back().tensors.push_back(
            {label, reader.view_of(tensor, "Parameter '", placement.name, "'")});
      }
    }
  });
  const auto found = check_replicas(group, held, as_stream(stream));
  return as_tuples(found, &Mismatch::name, &Mismatch::label, &Mismatch::ranks);
}

std::vector<nb::bytes> as_bytes(const std::vector<std::string>& texts) {
  std::vector<nb::bytes> all;
  all.reserve(texts.size());
  for (const auto& text : texts) all.emplace_back(text.data(), text.size());
  return all;
}

}  // namespace

void bind_parallel(nb::module_& module) {
  nb::class_<Zero>(module, "Zero").def("__init__", &construct_zero);
  nb::class_<Placement>(module, "Placement")
      .def("__init__", &construct_placement, "name"_a, "shape"_a, "indices"_a, "flat"_a,
           "instance"_a, "instance_guessed"_a, "duplicate"_a)
      .def("renamed", [](const Placement& self, std::string name, bool whole) {
        Placement copy = whole ? Placement{.instance = self.instance} : self;
        copy.name = std::move(name);
        return copy;
      });

  module.def("agree", [](Communicator& group, const std::optional<std::string>& message) {
    agree(group, message ? std::optional(Failure(ArgumentError(*message))) : std::nullopt);
  });
  module.def("gather", [](Communicator& group, const nb::bytes& own) {
    return as_bytes(gather_texts(group, as_text(own)));
  });
  module.def("exchange", [](Communicator& group, const std::vector<nb::bytes>& out) {
    std::vector<std::string> texts;
    texts.reserve(out.size());
    for (const auto& bytes : out) texts.push_back(as_text(bytes));
    return as_bytes(exchange_texts(group, texts));
  });
  module.def("first_difference", &difference_in);
  module.def("check_replicas", &check);
  module.def("fingerprint", [](nb::handle tensor, const nb::int_& stream) {
    TensorReader reader;
    return static_cast<i64>(fingerprint(reader.view(tensor), {}, as_stream(stream)));
  });
}

}  // namespace halfstep::python
