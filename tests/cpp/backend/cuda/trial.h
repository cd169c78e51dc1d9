// A seeded model that can be stepped on any target with no call that waits for the device.
#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <vector>

#include "support/cuda.h"
#include "support/target.h"

namespace halfstep::test {

struct Layout {
  std::int64_t offset = 0;
  std::int64_t stride = 1;
};

struct Spec {
  DType weight;
  DType gradient;
  std::int64_t count;
  std::size_t group = 0;
  Layout weight_layout{};
  Layout gradient_layout{};
  Format format{};  ///< Of its whole group.
};

/// One small tensor of each dtype, in two groups.
std::vector<Spec> small_model();

class Trial {
 public:
  /// Makes `rounds` sets of gradients, each at addresses of its own.
  Trial(const Target& target, const std::vector<Spec>& specs, int rounds,
        Options options = {.max_grad_norm = 1, .loss_scale = 4.0});

  [[nodiscard]] bool on_gpu() const { return target.device.type == DeviceType::cuda; }
  void feed(int round);
  void step();
  void step(int round);
  /// Queues a copy of one round's gradients over another's.
  void copy_gradients(int to, int from, cudaStream_t stream);

  [[nodiscard]] Values read(const Tensor& tensor) const;
  /// The last report's numbers, the weights with the gaps between their elements, and all state.
  [[nodiscard]] Values outcome();

  Target target;
  std::vector<Buffer> storage, weights;
  std::vector<std::vector<Buffer>> gradients;
  std::vector<Group> groups;
  std::optional<Optimizer> optimizer;
};

/// The back end under test and, on the emulator, the order in which its streams run.
struct Setting {
  bool offload;
  int order;
};

std::vector<Setting> settings(std::initializer_list<bool> offloads);
std::ostream& operator<<(std::ostream& out, const Setting& setting);

/// Runs `scenario` on the CPU and on `target`, and compares the bits of what it returns.
testing::AssertionResult as_on_cpu(const Target& target,
                                   const std::function<Values(const Target&)>& scenario);

class Either : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override;
  void TearDown() override;

  const Target gpu = cuda_target(GetParam().offload);
  const Stream stream = make_stream();
};

class Gpu : public Either {};
class Offloaded : public Either {};

}  // namespace halfstep::test
