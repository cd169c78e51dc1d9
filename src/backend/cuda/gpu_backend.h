// The step on a GPU. Each phase is only queued, on the caller's stream.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/queue.h"
#include "backend/cuda/tables.h"

namespace halfstep::cuda {

class GpuBackend final : public Backend {
 public:
  /// Call within a DeviceScope.
  GpuBackend(Device device, const Allocator& allocator);
  ~GpuBackend() override;
  GpuBackend(const GpuBackend&) = delete;
  GpuBackend& operator=(const GpuBackend&) = delete;

  std::shared_ptr<void> allocate(std::size_t bytes, Paging paging, int threads) override;
  [[nodiscard]] Device state_device() const override { return queue_.device(); }
  [[nodiscard]] std::size_t buffer_bytes() const override;

  math::Control control() override { return read(&resident()->control); }
  void set_control(const math::Control& control) override { write(&resident()->control, control); }
  math::NormHistory history() override { return read(&resident()->history); }
  void set_history(const math::NormHistory& history) override {
    write(&resident()->history, history);
  }
  Tensor loss_scale() override;

  Slots measure(const Work& work) override;
  void decide(const Work& work) override;
  void update(const Work& work) override;
  void run_pass(const Pass& pass) override;
  void end_passes() override;
  [[nodiscard]] int lag() const override { return kLag; }
  const StepRecord& record(int age) override;
  const void* tensor_stats() override { return args_.tensor_stats; }

  std::shared_ptr<void> copy_master(const Segment& segment,
                                    std::span<const StridedLayout> layouts) override;
  void start_average(const Segment& segment, std::span<const StridedLayout> layouts) override;
  void reset_master(const Segment& segment, std::span<const StridedLayout> layouts) override;

  void set_stream(void* stream) override { queue_.set_stream(stream); }
  bool capturing() override;
  const StepRecord* replayed_record() override;
  void set_group_settings(std::size_t group, const math::Settings& values) override;
  void release_work() override;

 private:
  /// With two steps queued the GPU never idles, and errors still come soon.
  static constexpr int kLag = 2;

  /// The host's data for a queued step, kept until its record has been read.
  struct InFlightStep {
    Packing packing;
    math::StatsDepth stats = math::StatsDepth::none;
    std::shared_ptr<void> pinned;  // The input, then the result.
    std::size_t capacity = 0;
    Event started{Event::kTiming}, measured{Event::kTiming}, combined{Event::kTiming},
        decided{Event::kTiming}, finished{Event::kTiming};

    [[nodiscard]] void* result() const {
      return static_cast<char*>(pinned.get()) + packing.input_bytes;
    }
  };

  template <class T>
  T read(const T* on_device) {
    const auto scope = queue_.enter();
    T value;
    queue_.download(&value, on_device, sizeof value);
    return value;
  }
  template <class T>
  void write(T* on_device, const T& value) {
    const auto scope = queue_.enter();
    queue_.upload(on_device, &value, sizeof value);
  }

  [[nodiscard]] Resident* resident() const { return static_cast<Resident*>(resident_.get()); }
  [[nodiscard]] std::size_t in_flight_index(int age) const;
  InFlightStep& next_in_flight() { return in_flight_steps_[in_flight_index(-1)]; }
  void note(Event InFlightStep::* event);
  void queue_input(const Work& work);
  void capture_input(const Work& work);
  [[nodiscard]] bool takes_weight_stats() const;
  void make_room_for_copies(const Work& work);
  void queue_update(const StepArgs& args, bool with_stats);
  void queue_result(InFlightStep& in_flight);
  /// Waits for the stream.
  StepArgs upload(const Pass& pass, std::span<const Chunk> chunks);

  Queue queue_;
  std::shared_ptr<void> resident_;
  u64 epoch_ = 0;
  std::shared_ptr<Tables> tables_;
  StepArgs args_{};
  std::array<InFlightStep, kLag + 1> in_flight_steps_;
  std::size_t launched_ = 0;
  StepRecord record_;
  // Copies of the masters from before the update, for the weight stats.
  std::shared_ptr<void> copies_;
  i64 copies_bytes_ = 0;
  i64 slot_bytes_ = 0;
  std::shared_ptr<void> pass_tables_;
  std::size_t pass_table_bytes_ = 0;

  bool capturing_step_ = false;
  bool tables_captured_ = false;
  std::vector<std::shared_ptr<void>> graph_memory_;  // A graph may be replayed at any time.
};

/// Takes a few small steps on this GPU and on the CPU, and throws Error unless every bit agrees.
void self_test(Device device);

}  // namespace halfstep::cuda
