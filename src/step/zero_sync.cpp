// The GradientSync for ZeRO: reduces gradients to their owners, and all-gathers the weights.
#include <algorithm>
#include <set>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "core/cursor.h"
#include "core/float_mode.h"
#include "core/text.h"
#include "step/gradient_sync.h"
#include "step/options.h"
#include "step/state.h"
#include "zero/bucket_scheduler.h"
#include "zero/gatherer.h"

namespace halfstep {
namespace {

using zero::Member;
using zero::ShardGroup;
using zero::ShardPlan;

/// Buffers are allocated between messages, so a rank that finds no memory has left some out.
class MessageOrder {
 public:
  /// Runs `send`, unless this rank's next messages would pair with the wrong ones.
  template <class Send>
  auto keep(const Send& send) {
    require<CommunicationError>(
        !is_lost_, "This rank ran out of memory for ZeRO's buffers, so the ranks are out of step. ",
        "Start again from a checkpoint, with a lower bucket_bytes or more free memory.");
    try {
      return send();
    } catch (const std::bad_alloc&) {
      is_lost_ = true;
      throw;
    }
  }

 private:
  bool is_lost_ = false;
};

class ZeroSharding final : public Sharding {
 public:
  ZeroSharding(const ShardPlan& plan, Device device, DeviceOps& ops, SideStream& side,
               MessageOrder& order)
      : plan_(plan), ops_(ops), order_(order), gatherer_(plan, device, side) {}

  [[nodiscard]] std::size_t buffer_bytes() const { return gatherer_.buffer_bytes(); }
  void release_buffers() { gatherer_.release_buffers(); }
  [[nodiscard]] bool is_sharded() const override { return true; }

  void assign(Parameters& parameters) const override {
    for (std::size_t i = 0; i < plan_.members.size(); ++i) {
      if (const auto own = shard(i)) parameters.set_role(i, plan_.members[i].counted, own);
    }
  }

  [[nodiscard]] std::optional<Range> shard(std::size_t parameter) const override {
    const Member& member = plan_.members[parameter];
    return member.shard_group < 0 ? std::nullopt : std::optional(member.own);
  }

  [[nodiscard]] std::vector<Shard> owners(std::size_t parameter) const override {
    std::vector<Shard> found;
    const ShardGroup& group = group_of(parameter);
    for (int set = 0; set < group.sets(); ++set) {
      for (const auto& [position, range] : plan_.members[parameter].shares) {
        found.push_back({group.ranks_in_group[set * group.set_size + position], range});
      }
    }
    return found;
  }

  [[nodiscard]] std::optional<u64> signature(Entries entries) const override {
    return plan_.signature(entries);
  }

  void start_gather(Entries entries, Indices parameters, const BeforeSending& before_sending,
                    int threads) override {
    std::vector<std::size_t> sharded(parameters.begin(), parameters.end());
    std::erase_if(sharded, [&](std::size_t i) { return !entries[i].shard; });
    order_.keep([&] { gatherer_.start(entries, sharded, before_sending, threads); });
  }

  void wait(std::optional<std::size_t> parameter) override { gatherer_.wait(parameter); }

  void finish() override {
    gatherer_.wait(std::nullopt);
    ops_.join();
    ops_.finish();
  }

  bool on_all_ranks(std::size_t parameter, bool holds) override {
    const ShardGroup& group = group_of(parameter);
    const auto said =
        gather_values<u64>(*group.ranks, 2 * group.place_of(parameter) + (holds ? 1 : 0));
    const auto [low, high] = std::ranges::minmax(said);
    require(low / 2 == high / 2,
            "Under ZeRO all ranks must ask for the same parameter at once, but ",
            "they asked for numbers ", low / 2, " and ", high / 2, " of a data group.");
    return low % 2 == 1;
  }

  Tensor whole_of(const Entry& entry, std::size_t parameter, const Tensor& own, i64 per) override {
    const i64 count = divide_up(entry.weight.elements(), per);
    const std::size_t bytes = count * size_of(own.dtype);
    const auto memory = own.device.type == DeviceType::cpu
                            ? cpu::allocate_host(bytes, Paging::on_write, 0)
                            : ops_.allocate(bytes);
    Member member = plan_.members[parameter];
    const auto shrink = [per](Range& range) {
      range = {divide_up(range.begin, per), divide_up(range.end, per)};
    };
    shrink(member.own);
    for (OwnedShard& share : member.shares) shrink(share.elements);
    copy(own, at_offset<char>(memory.get(), member.own.begin * size_of(own.dtype)));
    zero::AsyncCollective collective(*group_of(parameter).ranks, own.device, ops_, memory);
    zero::exchange_shards(collective, group_of(parameter), member, memory.get(), own.dtype);
    collective.finish();
    ops_.finish();
    return per == 1 ? tensor_like(entry, own.dtype, own.device, memory, 0)
                    : flat_tensor(count, own.dtype, own.device, memory, 0);
  }

  void join_norms(std::size_t data_group, std::span<double> norms, double p) override {
    const ShardGroup& group = plan_.shard_groups[data_group];
    std::vector<double> all(norms.size() * group.ranks->size());
    std::ranges::copy(norms, all.begin() + std::ssize(norms) * group.ranks->rank());
    group.ranks->all_gather({all.data(), norms.size_bytes()});
    const DefaultFloatMode mode;
    for (std::size_t i = 0; i < norms.size(); ++i) {
      norms[i] = 0;
      for (int position = 0; position < group.set_size; ++position) {
        norms[i] = math::joint_norm(norms[i], all[norms.size() * group.peer(position) + i], p);
      }
    }
  }

 private:
  [[nodiscard]] const ShardGroup& group_of(std::size_t parameter) const {
    return plan_.shard_groups[plan_.members[parameter].shard_group];
  }

  void copy(const TensorView& from, char* to) {
    if (from.device.type == DeviceType::cpu) {
      std::copy_n(static_cast<const char*>(from.data), from.bytes(), to);
    } else if (from.dtype == DType::uint8) {  // No kernel copies uint8.
      std::vector<char> bytes(from.bytes());
      ops_.download(bytes.data(), from.data, bytes.size());
      ops_.upload(to, bytes.data(), bytes.size());
    } else {
      const DType same_size = from.dtype == DType::int16 ? DType::bfloat16 : from.dtype;
      ChunkList list;
      add_chunks(list.chunks, {{from.data, kContiguous, same_size, true}, 0, from.elements(), 0});
      ops_.pack(list, to, nullptr);
    }
  }

  const ShardPlan& plan_;
  DeviceOps& ops_;
  MessageOrder& order_;
  zero::Gatherer gatherer_;
};

class ZeroSync final : public GradientSync {
 public:
  ZeroSync(ShardPlan plan, Entries entries, std::unique_ptr<DeviceOps> ops,
           std::unique_ptr<SideStream> side, double norm_type)
      : GradientSync(std::vector<DataGroup>(plan.shard_groups.begin(), plan.shard_groups.end())),
        plan_(std::move(plan)),
        ops_(std::move(ops)),
        side_(std::move(side)),
        scheduler_(plan_, entries, *ops_, *side_, norm_type),
        sharding_(plan_, entries[0].weight.device, *ops_, *side_, order_) {}
  ZeroSync(const ZeroSync&) = delete;
  ZeroSync& operator=(const ZeroSync&) = delete;

  ~ZeroSync() override {
    try {
      set_stream(nullptr);           // The caller's stream may be gone.
      sharding_.wait(std::nullopt);  // The weights outlive the optimizer.
      scheduler_.finish(1);
      ops_->finish();
      side_->ops().finish();
    } catch (...) {  // NOLINT(bugprone-empty-catch): nothing more can arrive.
    }
  }

  [[nodiscard]] Sharding& sharding() override { return sharding_; }
  void set_stream(void* stream) override {
    ops_->set_stream(stream);
    side_->set_callers_stream(stream);
  }

  void add_memory(MemoryUse& use) const override {
    use.mean_gradients += scheduler_.reducer().mean_bytes();
    use.buffers += scheduler_.reducer().buffer_bytes() + sharding_.buffer_bytes();
  }

  void release_buffers() override {
    sharding_.wait(std::nullopt);
    side_->ops().finish();
    sharding_.release_buffers();
    scheduler_.reducer().release_unless_filled();
  }

  void gradient_changed(std::size_t parameter) override { scheduler_.changed(parameter); }

  void gradient_ready(Parameters& all, std::size_t parameter, const std::shared_ptr<void>& owner,
                      int threads) override {
    const Entry& entry = all.at(parameter);
    // Reject a gradient that cannot be packed before a bucket is half sent.
    strided_layout(entry.gradient.value(), entry.order, entry.name);
    order_.keep([&] { scheduler_.ready(all.entries(), parameter, owner, threads); });
    clear_sent(all);
  }

  std::vector<std::size_t> end_backward(Parameters& all, Indices missing, int threads) override {
    auto absent =
        order_.keep([&] { return scheduler_.end_round(all.entries(), missing, threads); });
    clear_sent(all);
    return absent;
  }

  void edit_sent(Parameters& all, std::size_t parameter, std::optional<double> factor) override {
    scheduler_.edit_sent(all.entries(), parameter, factor, threads_for(0));
    clear_sent(all);
  }

  std::vector<std::size_t> take_sent(const Parameters& all) override {
    scheduler_.release_unowned();
    std::vector<std::size_t> taken(sent_.begin(), sent_.end());
    sent_.clear();
    // The caller must not free a gradient that was set again after it was sent.
    std::erase_if(taken, [&](std::size_t i) { return all.at(i).gradient.has_value(); });
    return taken;
  }

  [[nodiscard]] SentGradient sent(std::size_t parameter) const override {
    return scheduler_.sent(parameter);
  }
  [[nodiscard]] bool holds_gradients() const override { return scheduler_.holds_gradients(); }
  void check(Entries entries) const override { scheduler_.check(entries); }

  std::vector<Headers> meet(const SyncScope& scope,
                            std::span<const std::optional<Status>> own) override {
    // A rank that has failed may have other parameters by now, and takes part with no gradients.
    const bool failed = std::ranges::any_of(own, [](const auto& s) { return s && s->failed != 0; });
    const std::vector<Entry> none(failed ? plan_.members.size() : 0);
    return order_.keep([&] {
      return scheduler_.meet(failed ? none : scope.parameters.entries(), own, scope.threads);
    });
  }

  [[nodiscard]] bool is_present(const Headers& headers, std::size_t place) const override {
    return zero::BucketScheduler::is_present(headers, place);
  }

  void average(const SyncScope& scope, std::size_t data_group, const Headers& headers,
               Indices places, Indices resent) override {
    const auto present = order_.keep([&] {
      return scheduler_.complete(scope.parameters.entries(), static_cast<int>(data_group), headers,
                                 places, resent, scope.threads);
    });
    if (plan_.means_on_host) side_->ops().finish();  // The host reads them next.
    for (const std::size_t place : places) {
      const std::size_t parameter = plan_.shard_groups[data_group].parameters[place];
      const bool exists = std::ranges::binary_search(present, parameter);
      scope.parameters.set_mean(parameter,
                                exists ? scheduler_.reducer().finished_mean(parameter) : Operand{});
    }
  }

  void close(std::size_t data_group, const Headers* headers, int threads) override {
    const auto group = static_cast<int>(data_group);
    headers == nullptr ? scheduler_.abandon(group, threads)
                       : scheduler_.end_meeting(group, *headers);
  }

  void end_exchange(Parameters& all, bool /*for_step*/) override { clear_sent(all); }
  std::vector<math::Faults> sent_faults() override { return scheduler_.reducer().faults(); }
  void trace_faults(std::span<math::Faults> sent) override {
    scheduler_.reducer().add_faults_from_receivers(sent);
  }

  std::span<const math::Totals* const> measured(Entries entries) override {
    if (entries[0].weight.device.type != DeviceType::cpu) return {};
    const zero::Reducer& reducer = scheduler_.reducer();
    measured_.assign(entries.size(), nullptr);
    for (std::size_t i = 0; i < entries.size(); ++i) {
      // A mean with a factor of its own has been replaced by a scaled copy.
      if (entries[i].shard && entries[i].mean == reducer.mean(i)) measured_[i] = reducer.totals(i);
    }
    return measured_;
  }

  void end_step(int threads) override { scheduler_.reset(threads); }

 private:
  void clear_sent(Parameters& all) {
    for (const std::size_t parameter : scheduler_.take_sent()) {
      all.clear_gradient(parameter);
      sent_.insert(parameter);
    }
  }

  ShardPlan plan_;
  std::unique_ptr<DeviceOps> ops_;  // On the caller's stream.
  std::unique_ptr<SideStream> side_;
  MessageOrder order_;
  zero::BucketScheduler scheduler_;
  ZeroSharding sharding_;
  std::set<std::size_t> sent_;  // The gradients cleared since the caller last asked.
  std::vector<const math::Totals*> measured_;
};

}  // namespace

std::unique_ptr<GradientSync> make_zero_sync(ShardPlan plan, Entries entries,
                                             const Options& options, void* stream) {
  plan.means_on_host = options.offload && options.offload->gradients &&
                       entries[0].weight.device.type != DeviceType::cpu;
  auto ops = make_device_ops(entries[0].weight.device, options.allocator);
  ops->set_stream(stream);
  auto side = make_side_stream(entries[0].weight.device, options.allocator);
  side->set_callers_stream(stream);
  return std::make_unique<ZeroSync>(std::move(plan), entries, std::move(ops), std::move(side),
                                    options.norm_type);
}

}  // namespace halfstep
