// A Communicator that passes the bytes, as tensors, to an object that calls torch.distributed.
#pragma once

#include <halfstep/communicator.h>
#include <nanobind/nanobind.h>

namespace halfstep::python {

/// The stream of each call is torch's current one already.
class TorchCommunicator final : public Communicator {
 public:
  TorchCommunicator(nanobind::object engine, int rank, int size, bool reaches_host,
                    bool reaches_cuda);

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] bool reaches(Device device) const override {
    return device.type == DeviceType::cpu || reaches_cuda_;
  }
  void all_gather(const Slots& slots) override;
  void all_to_all(const Pieces& pieces) override;

  std::unique_ptr<Pending> start_exchange(const Exchange& exchange,
                                          const std::shared_ptr<void>& memory) override;
  std::unique_ptr<Pending> start_all_gather(const Slots& slots,
                                            const std::shared_ptr<void>& memory) override;
  [[nodiscard]] bool has_reduce_scatter() const override { return true; }
  std::unique_ptr<Pending> start_reduce_scatter(const Sums& sums,
                                                const std::shared_ptr<void>& memory) override;

 private:
  /// Whether torch takes `device` memory directly. If not, the blocking calls stage it on the GPU.
  [[nodiscard]] bool is_direct(Device device) const {
    return device.type == DeviceType::cuda || reaches_host_;
  }

  nanobind::object engine_;
  int rank_;
  int size_;
  bool reaches_host_;
  bool reaches_cuda_;
};

}  // namespace halfstep::python
