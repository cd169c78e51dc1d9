// A Communicator that passes the bytes, as tensors, to an object that calls torch.distributed.
#include <halfstep/communicator.h>

#include "bindings.h"
#include "comm/collectives.h"
#include "comm/engine.h"
#include "dlpack.h"

namespace halfstep::python {
namespace {

nb::object array_at(const void* data, std::size_t count, Device device,
                    const std::shared_ptr<void>& memory = {}, DType dtype = DType::uint8) {
  return to_torch(
      {{const_cast<void*>(data), dtype, {static_cast<std::int64_t>(count)}, {1}, device}, memory});
}

/// A pending call that waits through a Python object's methods.
class Started final : public Pending {
 public:
  explicit Started(nb::object wait) : wait_(wait.release()) {}
  ~Started() override {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    wait_.dec_ref();
  }
  Started(const Started&) = delete;
  Started& operator=(const Started&) = delete;

  void wait(void* /*stream*/) override {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    wait_.attr("wait")();
  }

  bool wait_for(std::chrono::milliseconds limit) override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<bool>(wait_.attr("wait_for")(std::chrono::duration<double>(limit).count()));
  }

 private:
  nb::handle wait_;
};

/// The stream of each call is torch's current one already.
class TorchCommunicator final : public Communicator {
 public:
  TorchCommunicator(nb::object engine, int rank, int size, bool reaches_host, bool reaches_cuda)
      : engine_(std::move(engine)),
        rank_(rank),
        size_(size),
        reaches_host_(reaches_host),
        reaches_cuda_(reaches_cuda) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] bool reaches(Device device) const override {
    return device.type == DeviceType::cpu || reaches_cuda_;
  }
  [[nodiscard]] bool has_reduce_scatter() const override { return true; }

  void all_gather(const Slots& slots) override {
    if (size_ == 1 || slots.bytes_per_rank == 0) return;
    const nb::gil_scoped_acquire gil;
    engine_.attr("all_gather")(array_at(slots.data, slots.bytes_per_rank * size_, slots.device));
  }

  void all_to_all(const Pieces& pieces) override {
    const nb::gil_scoped_acquire gil;
    const std::vector send(pieces.send_bytes.begin(), pieces.send_bytes.end());
    const std::vector receive(pieces.receive_bytes.begin(), pieces.receive_bytes.end());
    engine_.attr("all_to_all")(array_at(pieces.send, comm::total(send), pieces.device), send,
                               array_at(pieces.receive, comm::total(receive), pieces.device),
                               receive);
  }

  std::unique_ptr<Pending> start_exchange(const Exchange& exchange,
                                          const std::shared_ptr<void>& memory) override {
    if (!is_direct(exchange.device)) return Communicator::start_exchange(exchange, memory);
    comm::check_exchange(exchange, rank_, size_);
    const nb::gil_scoped_acquire gil;
    const nb::object& nothing = nothing_on(exchange.device);
    const auto as_list = [&](std::span<const Bytes> pieces) {
      nb::list list;
      nb::object tensor;
      Bytes last;
      for (const Bytes& piece : pieces) {
        if (piece.bytes > 0 && (piece.data != last.data || piece.bytes != last.bytes)) {
          tensor = array_at(piece.data, piece.bytes, exchange.device, memory);
          last = piece;
        }
        list.append(piece.bytes == 0 ? nothing : tensor);
      }
      return list;
    };
    return std::make_unique<Started>(
        engine_.attr("start_exchange")(as_list(exchange.to), as_list(exchange.from)));
  }

  std::unique_ptr<Pending> start_all_gather(const Slots& slots,
                                            const std::shared_ptr<void>& memory) override {
    if (!is_direct(slots.device) || slots.bytes_per_rank == 0) {
      return Communicator::start_all_gather(slots, memory);
    }
    const nb::gil_scoped_acquire gil;
    return std::make_unique<Started>(engine_.attr("start_all_gather")(
        array_at(slots.data, slots.bytes_per_rank * size_, slots.device, memory)));
  }

  std::unique_ptr<Pending> start_reduce_scatter(const Sums& sums,
                                                const std::shared_ptr<void>& memory) override {
    const nb::gil_scoped_acquire gil;
    return std::make_unique<Started>(engine_.attr("start_reduce_scatter")(
        array_at(sums.send, sums.count * size_, sums.device, memory, sums.dtype),
        array_at(sums.receive, sums.count, sums.device, memory, sums.dtype)));
  }

 private:
  /// Whether torch takes `device` memory directly. If not, the blocking calls stage it on the GPU.
  [[nodiscard]] bool is_direct(Device device) const {
    return device.type == DeviceType::cuda || reaches_host_;
  }

  /// An empty tensor, which is kept since each exchange needs one.
  const nb::object& nothing_on(Device device) {
    if (!nothing_.is_valid() || device != nothing_device_) {
      nothing_ = array_at(nullptr, 0, {}).attr("to")(to_string(device).c_str());
      nothing_device_ = device;
    }
    return nothing_;
  }

  nb::object engine_;
  nb::object nothing_;
  Device nothing_device_{};
  int rank_;
  int size_;
  bool reaches_host_;
  bool reaches_cuda_;
};

}  // namespace

void bind_communicator(nb::module_& module) {
  nb::class_<Communicator>(module, "Communicator")
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size);
  nb::class_<Alone, Communicator>(module, "Alone").def(nb::init<>());
  nb::class_<TorchCommunicator, Communicator>(module, "TorchCommunicator")
      .def(nb::init<nb::object, int, int, bool, bool>());
}

}  // namespace halfstep::python
