#include <halfstep/replicas.h>

#include <algorithm>
#include <map>
#include <set>

#include "backend/cpu/threads.h"
#include "backend/device_ops.h"
#include "comm/collectives.h"
#include "core/strides.h"
#include "layout/layout.h"

namespace halfstep {
namespace {

using Prints = std::map<std::string_view, u64>;

class Fingerprinter {
 public:
  explicit Fingerprinter(void* stream) : stream_(stream) {}

  u64 operator()(TensorView tensor, const Part& part, const std::string& name) {
    if (tensor.dtype == DType::int16) tensor.dtype = DType::bfloat16;  // Only the bits matter.
    const auto flaw = flaw_of(tensor);
    require(flaw.empty(), "'", name, "' ", flaw, ".");
    ChunkList list{.threads = cpu::step_threads(0)};
    const Operand operand = operand_of(tensor, row_major(tensor.shape.size()), name, list.layouts);
    if (tensor.elements() == part.elements()) {
      for_each_run(part, [&](i64 local, i64 global, i64 count) {
        add_chunks(list.chunks, {operand, local, count, global});
      });
    } else {
      require(tensor.shape.empty(), "A tensor of '", name, "' has the shape ", tensor.shape,
              ", but its placement has ", part.elements(), " elements.");
      add_chunks(list.chunks, {operand, 0, 1, 0});
    }
    auto& ops = ops_[{tensor.device.type, tensor.device.index}];
    if (!ops) ops = make_device_ops(tensor.device, {});
    ops->set_stream(stream_);
    return ops->fingerprint(list);
  }

 private:
  void* stream_;
  std::map<std::pair<DeviceType, int>, std::unique_ptr<DeviceOps>> ops_;
};

/// The ranks outside the majority. A tensor that a replica lacks counts as a value of its own.
std::vector<int> dissenters(const Directory& directory, const Replicas& replicas,
                            const std::vector<Prints>& prints, std::string_view label) {
  std::map<std::optional<u64>, Replicas> camps;
  for (const std::size_t holder : replicas) {
    const auto found = prints[holder].find(label);
    camps[found == prints[holder].end() ? std::nullopt : std::optional(found->second)].push_back(
        holder);
  }
  std::size_t most = 0;
  for (const auto& [print, camp] : camps) most = std::max(most, camp.size());
  const auto is_largest = [most](const auto& camp) { return camp.second.size() == most; };
  const bool has_majority = std::ranges::count_if(camps, is_largest) == 1;
  std::set<int> ranks;
  for (const auto& camp : camps) {
    if (has_majority && is_largest(camp)) continue;
    for (const std::size_t holder : camp.second) ranks.insert(directory.holders[holder].rank);
  }
  return {ranks.begin(), ranks.end()};
}

std::string find_mismatches(const Directory& directory, const std::vector<std::string>& records) {
  std::vector<Prints> prints(records.size());
  for (std::size_t holder = 0; holder < records.size(); ++holder) {
    for (Reader reader(records[holder]); !reader.done();) {
      const std::string_view label = reader.text();
      prints[holder][label] = static_cast<u64>(reader.number());
    }
  }
  Writer found;
  for (const Listing& listing : directory.listings) {
    for (const Replicas& replicas : listing.parts) {
      std::set<std::string_view> labels;
      for (const std::size_t holder : replicas) {
        for (const auto& [label, print] : prints[holder]) labels.insert(label);
      }
      for (const std::string_view label : labels) {
        for (const int rank : dissenters(directory, replicas, prints, label)) {
          found.text(listing.name);
          found.text(label);
          found.number(rank);
        }
      }
    }
  }
  return found.bytes();
}

}  // namespace

std::uint64_t fingerprint(const TensorView& tensor, const Placement& placement, void* stream) {
  return Fingerprinter(stream)(tensor, part_of(placement, tensor), placement.name);
}

std::vector<Mismatch> check_replicas(Communicator& group, std::span<const Held> held,
                                     void* stream) {
  std::vector<Holding> holdings;
  std::vector<std::string> records;
  raise_on_all_ranks(group, [&] {
    Fingerprinter fingerprint_of(stream);
    for (const auto& [placement, tensors] : held) {
      require(!placement.name.empty() && !tensors.empty(), "Each parameter of a replica check ",
              "needs a name and a tensor; '", placement.name, "' has ", tensors.size(), ".");
      const TensorView& first = tensors[0].tensor;
      holdings.push_back({placement, &first, cat("the dtype ", first.dtype)});
      const Part part = part_of(placement, first);
      Writer record;
      for (const auto& [label, tensor] : tensors) {
        record.text(label);
        record.number(static_cast<i64>(fingerprint_of(tensor, part, placement.name)));
      }
      records.push_back(record.bytes());
    }
  });
  const Layout layout(group, holdings);

  std::map<std::pair<std::string, std::string>, std::set<int>> sorted;
  const auto own = find_mismatches(layout.directory(), layout.texts_to_directory(group, records));
  for (const std::string& message : gather_texts(group, own)) {
    for (Reader reader(message); !reader.done();) {
      const std::string name(reader.text());
      const std::string label(reader.text());
      sorted[{name, label}].insert(static_cast<int>(reader.number()));
    }
  }
  std::vector<Mismatch> mismatches;
  mismatches.reserve(sorted.size());
  for (const auto& [key, ranks] : sorted) {
    mismatches.push_back({key.first, key.second, {ranks.begin(), ranks.end()}});
  }
  return mismatches;
}

}  // namespace halfstep
