// Moves the unsplit model between the ranks' parts and whole tensors in host memory.
#include <halfstep/checkpoint.h>

#include <cstring>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/staging.h"
#include "checkpoint/local_parts.h"
#include "comm/collectives.h"
#include "layout/directory.h"
#include "step/options.h"
#include "step/state_view.h"

namespace halfstep {
namespace checkpoint {
namespace {

/// One rank's local part, as all ranks know it.
struct Held {
  int rank;
  std::size_t local_part;
  bool has_state;
  Part part;
};

struct Unsplit {
  std::string name{};
  std::set<std::string> aliases{};
  ElementType type{};  ///< That of its masters.
  bool complex = false;
  std::vector<Held> held{};

  [[nodiscard]] const std::vector<i64>& shape() const { return held[0].part.shape; }
};

bool is_trained(const LocalPart& local) { return local.parameter && !local.frozen; }

/// Collective. The tensors of which any rank has a part, in one order on all ranks.
std::vector<Unsplit> list_tensors(Communicator& group, const std::vector<LocalPart>& local_parts) {
  Writer out;
  for (const LocalPart& local : local_parts) {
    out.text(local.name);
    out.number(local.instance);
    out.text((is_trained(local) ? element_type(real_dtype(local.type.carrier)) : local.type).name);
    out.flag(local.complex);
    out.number(std::ssize(local.aliases));
    for (const std::string& alias : local.aliases) out.text(alias);
    out.flag(local.has_state);
    out.text(encode(local.part));
  }
  std::map<std::string, std::map<i64, Unsplit>> by_name;
  for (int rank = 0; const std::string& text : gather_texts(group, out.bytes())) {
    std::size_t index = 0;
    for (Reader in(text); !in.done();) {
      auto& instances = by_name[std::string(in.text())];
      Unsplit& tensor = instances[in.number()];
      const ElementType type = element_type(in.text()).value();
      if (tensor.held.empty() || type.size() > tensor.type.size()) tensor.type = type;
      tensor.complex = in.flag();
      for (i64 count = in.number(); count > 0; --count) tensor.aliases.emplace(in.text());
      tensor.held.push_back({rank, index++, in.flag(), decode_part(in.text())});
    }
    ++rank;
  }
  std::vector<Unsplit> tensors;
  for (auto& [name, instances] : by_name) {
    for (std::size_t ordinal = 0; auto& [instance, tensor] : instances) {
      tensor.name = instance_name(name, ordinal++, instances.size());
      std::vector<Part> parts(tensor.held.size());
      std::ranges::transform(tensor.held, parts.begin(), &Held::part);
      const Part known = known_part(parts);
      for (Held& held : tensor.held) {
        if (!held.part.shape_known()) held.part = with_product_of(held.part, known);
        require(held.part.shape == known.shape, "'", name, "' is ", known.shape,
                " on one rank, but ", held.part.shape, " on rank ", held.rank, ".", kHowToName);
      }
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

/// The holders of each part that has elements. A copy without state yields to those with it.
std::vector<std::vector<const Held*>> replicas_of(const Unsplit& tensor) {
  std::map<std::string, std::vector<const Held*>> by_part;
  for (const Held& held : tensor.held) {
    if (held.part.elements() == 0) continue;
    auto& replicas = by_part[encode(held.part)];
    if (!replicas.empty() && held.has_state && !replicas[0]->has_state) replicas.clear();
    if (replicas.empty() || held.has_state == replicas[0]->has_state) replicas.push_back(&held);
  }
  std::vector<std::vector<const Held*>> all;
  std::vector<Part> parts;
  std::vector<int> ranks;
  for (auto& [bytes, replicas] : by_part) {
    parts.push_back(replicas[0]->part);
    ranks.push_back(replicas[0]->rank);
    all.push_back(std::move(replicas));
  }
  if (whole_part(tensor.shape()).elements() > 0)
    check_cover(tensor.name, tensor.shape(), parts, ranks);
  return all;
}

class Gatherer {
 public:
  Gatherer(const Contents& contents, const GatherOptions& options)
      : contents_(contents),
        options_(options),
        group_(ranks_of(contents)),
        stager_(contents.stream) {
    raise_on_all_ranks(*group_, [&] {
      const int rank = options.rank.value_or(0);
      require(rank >= 0 && rank < group_->size(), "There is no rank ", rank, " among ",
              group_->size(), ".");
      local_parts_ = local_parts_of(contents);
    });
    const std::array own{options.averages ? 1 : 0, options.rank.value_or(-1)};
    require(std::ranges::count(gather_values(*group_, own), own) == group_->size(),
            "The ranks differ in `ema` or `rank`.");
  }

  std::vector<WholeTensor> run() {
    std::vector<WholeTensor> found;
    for (const Unsplit& tensor : list_tensors(*group_, local_parts_)) {
      if (auto whole = gather(tensor)) {
        found.push_back({tensor.name,
                         *std::move(whole),
                         std::string(tensor.type.name),
                         {tensor.aliases.begin(), tensor.aliases.end()},
                         tensor.complex});
      }
    }
    return found;
  }

 private:
  [[nodiscard]] bool wants(int rank) const { return options_.rank.value_or(rank) == rank; }

  /// The masters or averages of one of this rank's parts.
  std::string read(const Held& held, const ElementType& type) {
    const LocalPart& local = local_parts_[held.local_part];
    const auto state = state_of(local, contents_);
    const bool is_average = options_.averages && state && state->average;
    const ElementView& window = is_average ? *state->average : local.value;
    const auto extra = state && !is_average ? state->extra : std::nullopt;
    std::string bytes(held.part.elements() * type.size(), '\0');
    for (i64 first = 0; first < held.part.elements(); first += kBatch) {
      const i64 count = std::min(kBatch, held.part.elements() - first);
      const void* values = stager_.read(window, first, count, 0);
      void* to = &bytes[first * type.size()];
      if (extra) {
        cpu::chosen_kernels().join({values, count, window.view.dtype},
                                   stager_.read(*extra, first, count, 1),
                                   extra->view.dtype == DType::float32, static_cast<float*>(to));
      } else {
        convert(values, window.view.dtype, count, to, type.carrier, {});
      }
    }
    return bytes;
  }

  /// A rank takes a part from its own replica, and else from the first.
  static const Held& source_for(int rank, const std::vector<const Held*>& replicas) {
    const auto own = std::ranges::find(replicas, rank, &Held::rank);
    return **(own == replicas.end() ? replicas.begin() : own);
  }

  std::optional<Tensor> gather(const Unsplit& tensor) {
    const int own_rank = group_->rank();
    const auto parts = replicas_of(tensor);
    std::vector<std::string> pieces(group_->size());
    bool travels = false;
    for (const auto& replicas : parts) {
      std::optional<std::string> own;
      for (int rank = 0; rank < group_->size(); ++rank) {
        const Held& source = source_for(rank, replicas);
        travels = travels || (wants(rank) && source.rank != rank);
        if (!wants(rank) || source.rank != own_rank) continue;
        if (!own) own = read(source, tensor.type);
        pieces[rank] += *own;
      }
    }
    if (travels) pieces = exchange_texts(*group_, pieces);
    if (!wants(own_rank)) return std::nullopt;

    const auto size = static_cast<i64>(tensor.type.size());
    const auto& shape = tensor.shape();
    const auto memory =
        cpu::allocate_host(whole_part(shape).elements() * size, Paging::on_write, 0);
    std::vector<i64> taken(pieces.size());
    for (const auto& replicas : parts) {
      const Held& source = source_for(own_rank, replicas);
      const char* from = pieces[source.rank].data() + taken[source.rank];
      for_each_run(source.part, [&](i64 local, i64 global, i64 count) {
        std::memcpy(static_cast<char*>(memory.get()) + global * size, from + local * size,
                    count * size);
      });
      taken[source.rank] += source.part.elements() * size;
    }
    return Tensor{
        {memory.get(), tensor.type.carrier, shape, dense_strides(shape, row_major(shape.size()))},
        memory};
  }

  const Contents& contents_;
  const GatherOptions& options_;
  std::shared_ptr<Communicator> group_;
  HostStager stager_;
  std::vector<LocalPart> local_parts_;
};

/// One of this rank's parts, and the tensor that it is cut from.
struct Cut {
  const LocalPart* local;
  Part part;
  const TensorView* whole;
};

/// Appends this rank's cuts, and returns what does not match.
std::string match_given(std::span<const WholeTensor> given, const std::vector<Unsplit>& tensors,
                        const std::vector<LocalPart>& local_parts, int rank,
                        std::vector<Cut>& cuts) {
  std::map<std::string_view, const WholeTensor*> by_name;
  for (const WholeTensor& whole : given) by_name.emplace(whole.name, &whole);
  auto unclaimed = by_name;
  std::map<std::string, std::set<std::string>> flaws;
  for (const Unsplit& tensor : tensors) {
    const WholeTensor* whole = nullptr;
    const auto claim = [&](const std::string& name) {
      if (const auto found = by_name.find(name); found != by_name.end()) whole = found->second;
      unclaimed.erase(name);
    };
    std::ranges::for_each(tensor.aliases, claim);
    claim(tensor.name);
    for (const Held& held : tensor.held) {
      if (held.rank != rank) continue;
      if (whole == nullptr) {
        flaws["Missing"].insert(cat("'", tensor.name, "'"));
        continue;
      }
      const LocalPart& local = local_parts[held.local_part];
      const TensorView& view = whole->tensor;
      const auto type =
          whole->stored_as.empty() ? element_type(view.dtype) : element_type(whole->stored_as);
      require(type && type->size() == size_of(view.dtype) && view.device == Device{} &&
                  !strided_layout(view, row_major(view.shape.size()), whole->name),
              "'", whole->name, "' must be row-major in host memory, and of a known type.");
      if (view.shape == tensor.shape() &&
          (*type == local.type || (type->converts && local.type.converts))) {
        cuts.push_back({&local, held.part, &view});
        continue;
      }
      flaws["Of another shape or type"].insert(cat("'", tensor.name, "' (", type->name, " ",
                                                   view.shape, " there, ", local.type.name, " ",
                                                   tensor.shape(), " here)"));
    }
  }
  for (const auto& [name, whole] : unclaimed) flaws["Not in the model"].insert(cat("'", name, "'"));
  std::string text;
  for (const auto& [title, items] : flaws) {
    text += cat(text.empty() ? "" : " ", title, ":");
    for (const std::string& item : items)
      text += cat(" ", item, &item == &*items.rbegin() ? "." : ",");
  }
  return text;
}

void write_cut(const Cut& cut, const Contents& contents, HostStager& stager) {
  const ElementView& window = cut.local->value;
  const auto state = state_of(*cut.local, contents);
  const auto extra = state ? state->extra : std::nullopt;
  const DType to = window.view.dtype;
  const DType from = cut.local->type.converts ? cut.whole->dtype : to;
  for (i64 first = 0; first < cut.part.elements(); first += kBatch) {
    const i64 count = std::min(kBatch, cut.part.elements() - first);
    void* values = stager.begin_write(window, first, count, 0);
    // With no master to keep, ties round as torch's do.
    Rest rest{nullptr, DType::float32};
    if (extra) rest = {stager.begin_write(*extra, first, count, 1), extra->view.dtype};
    for_each_run(flat_range_of(cut.part, {first, first + count}),
                 [&](i64 local, i64 global, i64 length) {
                   convert(cpu::advanced(cut.whole->data, global, size_of(from)), from, length,
                           cpu::advanced(values, local, size_of(to)), to, rest.from(local));
                 });
    stager.end_write(window, first, count, 0);
    if (extra) stager.end_write(*extra, first, count, 1);
  }
}

}  // namespace
}  // namespace checkpoint

std::vector<WholeTensor> gather_masters(const Contents& contents, const GatherOptions& options) {
  return checkpoint::Gatherer(contents, options).run();
}

std::string set_masters(const Contents& contents, std::span<const WholeTensor> given, bool strict) {
  using namespace checkpoint;
  const auto group = ranks_of(contents);
  std::vector<LocalPart> local_parts;
  raise_on_all_ranks(*group, [&] { local_parts = local_parts_of(contents); });
  const std::vector<Unsplit> tensors = list_tensors(*group, local_parts);
  std::vector<Cut> cuts;
  std::string unmatched;
  raise_on_all_ranks(*group, [&] {
    unmatched = match_given(given, tensors, local_parts, group->rank(), cuts);
    require(unmatched.empty() || !strict, "The state dict does not fit. ", unmatched,
            " To load what matches, turn `strict` off.");
  });
  // ZeRO's ranks must agree on which parameters have state and are gathered, whatever they were
  // given.
  std::set<std::size_t> all;
  std::set<std::size_t> lacking;
  for (const LocalPart& local : local_parts) {
    if (!local.parameter) continue;
    all.insert(*local.parameter);
    const Entry& entry = StateView(*contents.optimizer).entry(*local.parameter);
    if (is_trained(local) && !entry.state &&
        master_dtype(entry.weight.dtype, entry.format, *entry.rule))
      lacking.insert(*local.parameter);
  }
  raise_on_all_ranks(*group, [&] {
    if (!lacking.empty())
      StateView(*contents.optimizer).add_state(std::vector(lacking.begin(), lacking.end()), {});
  });
  raise_on_all_ranks(*group, [&] {
    HostStager stager(contents.stream);
    for (const Cut& cut : cuts) write_cut(cut, contents, stager);
  });
  if (contents.optimizer != nullptr) {
    StateView(*contents.optimizer)
        .gather_weights(std::vector(all.begin(), all.end()), threads_for(contents.threads));
  }
  return unmatched;
}

}  // namespace halfstep
