#include "dlpack.h"

#include <nanobind/ndarray.h>

#include <array>
#include <bit>
#include <tuple>

#include "core/text.h"

namespace halfstep::python {
namespace {

using DLTensor = nb::dlpack::dltensor;

// These two follow the binary layout of DLPack 1.x.
struct ManagedTensor {
  DLTensor tensor;
  void* context;
  void (*deleter)(ManagedTensor*);
};

struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  void* older;
  std::array<void*, 3> unused;
  void* read_directly;
};

using ReadDirectly = int (*)(void* object, DLTensor* out);

constexpr const char* kCapsuleName = "dltensor";

constexpr nb::dlpack::dtype code_of(nb::dlpack::dtype_code code, std::uint8_t bits) {
  return {static_cast<std::uint8_t>(code), bits, 1};
}

// The DLPack codes, in the order of DType.
using Code = nb::dlpack::dtype_code;
constexpr std::array kDTypes{code_of(Code::Float, 16), code_of(Code::Bfloat, 16),
                             code_of(Code::Float, 32), code_of(Code::Float, 64),
                             code_of(Code::Int, 16),   code_of(Code::UInt, 8)};

std::string attribute_text(nb::handle tensor, const char* name) {
  return nb::cast<std::string>(nb::str(nb::object(tensor.attr(name))));
}

/// Fills `view`, and returns whether the tensor is complex.
bool fill(TensorView& view, const DLTensor& from, nb::handle tensor) {
  const bool complex = from.dtype.code == static_cast<std::uint8_t>(Code::Complex);
  const auto code = complex ? code_of(Code::Float, from.dtype.bits / 2) : from.dtype;
  std::size_t dtype = 0;
  while (dtype < kDTypes.size() && kDTypes[dtype] != code) ++dtype;
  if (dtype == kDTypes.size()) {
    throw ArgumentError(
        cat("is ", attribute_text(tensor, "dtype"), ", not float16, bfloat16, float32 or float64"));
  }
  const int type = from.device.device_type;
  if (type == nb::device::cuda::value) {
    view.device = {DeviceType::cuda, from.device.device_id};
  } else if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) {
    view.device = {};
  } else {
    throw ArgumentError(cat("is on ", attribute_text(tensor, "device"), ", an unsupported device"));
  }
  view.dtype = static_cast<DType>(dtype);
  view.data = from.data == nullptr ? nullptr : static_cast<char*>(from.data) + from.byte_offset;
  view.shape.assign(from.shape, from.shape + from.ndim);
  view.strides.assign(from.strides, from.strides + (from.strides == nullptr ? 0 : from.ndim));
  if (!complex) return false;
  view.shape.push_back(2);
  for (auto& stride : view.strides) stride *= 2;
  if (from.strides != nullptr || from.ndim == 0) view.strides.push_back(1);
  return true;
}

TensorSignature signature_at(const DLTensor& from) {
  std::uint64_t hash =
      mixed(std::bit_cast<std::uint32_t>(from.dtype), std::uint64_t(from.ndim) << 32);
  hash = mixed(hash, std::bit_cast<std::uint64_t>(from.device));
  for (int d = 0; d < from.ndim; ++d) {
    hash = mixed(mixed(hash, from.shape[d]), from.strides == nullptr ? -1 : from.strides[d]);
  }
  return {from.data == nullptr ? nullptr : static_cast<char*>(from.data) + from.byte_offset,
          hash | 1};
}

std::string why_unreadable(nb::handle tensor, const nb::python_error& error) {
  const auto layout = attribute_text(tensor, "layout");
  if (layout != "torch.strided") {
    return cat("has the layout ", layout, ". halfstep needs dense tensors: for an embedding, pass",
               " sparse=False");
  }
  if (nb::cast<bool>(tensor.attr("is_meta"))) {
    return "is on the meta device, and has no values. Materialise the model first";
  }
  return cat("cannot be read: ", nb::cast<std::string>(nb::str(error.value())));
}

}  // namespace

TensorReader::TensorReader()
    : to_dlpack_(nb::module_::import_("torch.utils.dlpack").attr("to_dlpack")) {
  const nb::object capsule = nb::getattr(nb::module_::import_("torch").attr("Tensor"),
                                         "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  if (api->major == 1) read_directly_ = api->read_directly;
}

template <class Use>
auto TensorReader::read(nb::handle tensor, const Use& use) {
  if (read_directly_ != nullptr) {
    DLTensor from;
    if (reinterpret_cast<ReadDirectly>(read_directly_)(tensor.ptr(), &from) != 0) {
      nb::raise_python_error();
    }
    return use(from);
  }
  const nb::object capsule = to_dlpack_(tensor);
  const void* managed = PyCapsule_GetPointer(capsule.ptr(), kCapsuleName);
  if (managed == nullptr) nb::raise_python_error();
  return use(static_cast<const ManagedTensor*>(managed)->tensor);
}

const TensorView& TensorReader::view(nb::handle tensor) {
  try {
    complex_ = read(tensor, [&](const DLTensor& from) { return fill(view_, from, tensor); });
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw ArgumentError(why_unreadable(tensor, error));
  }
  return view_;
}

TensorSignature TensorReader::signature(nb::handle tensor) {
  try {
    return read(tensor, signature_at);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {};
  }
}

TorchTensor to_torch(const Tensor& tensor) {
  struct Export {
    ManagedTensor managed;
    Tensor tensor;
  };
  auto owned = std::make_unique<Export>(Export{{}, tensor});
  DLTensor& out = owned->managed.tensor;
  out.data = tensor.data;
  out.device = {
      tensor.device.type == DeviceType::cuda ? nb::device::cuda::value : nb::device::cpu::value,
      tensor.device.index};
  out.ndim = static_cast<std::int32_t>(tensor.shape.size());
  out.dtype = kDTypes.at(static_cast<std::size_t>(tensor.dtype));
  out.shape = owned->tensor.shape.data();
  out.strides = owned->tensor.strides.data();
  owned->managed.context = owned.get();
  owned->managed.deleter = [](ManagedTensor* self) { delete static_cast<Export*>(self->context); };

  // A consumer renames the capsule, and then it is the consumer that calls the deleter.
  const auto capsule = nb::steal(PyCapsule_New(&owned->managed, kCapsuleName, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kCapsuleName) == 0) return;
    auto* managed = static_cast<ManagedTensor*>(PyCapsule_GetPointer(self, kCapsuleName));
    managed->deleter(managed);
  }));
  if (!capsule.is_valid()) nb::raise_python_error();
  std::ignore = owned.release();
  return nb::borrow<TorchTensor>(nb::module_::import_("torch").attr("from_dlpack")(capsule));
}

std::shared_ptr<void> allocate_from_torch(std::size_t bytes, Device device) {
  const nb::gil_scoped_acquire gil;
  const auto torch = nb::module_::import_("torch");
  nb::object tensor;
  try {
    tensor = torch.attr("empty")(bytes, nb::arg("dtype") = torch.attr("uint8"),
                                 nb::arg("device") = torch.attr("device")("cuda", device.index));
  } catch (nb::python_error& error) {
    if (!error.matches(torch.attr("OutOfMemoryError"))) throw;
    throw OutOfGpuMemory(std::move(error));
  }
  void* data = PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr());
  return {data, [held = tensor.release()](void*) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire again;
            held.dec_ref();
          }};
}

}  // namespace halfstep::python
