#include "tensor_memory.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

#include "bindings.h"

namespace halfstep::python {

/// Finds and checks the layout on sample tensors. It checks each pointer before it follows it.
class TensorMemory::Probe {
 public:
  Probe(TensorMemory& memory, nb::handle internals) : memory_(memory), private_(internals) {}

  bool passes() {
    const nb::object parameter_type = torch_.attr("nn").attr("Parameter");
    memory_.tensor_type_ = reinterpret_cast<PyTypeObject*>(torch_.attr("Tensor").ptr());
    memory_.parameter_type_ = reinterpret_cast<PyTypeObject*>(parameter_type.ptr());
    memory_.has_torch_function_ = torch_.attr("overrides").attr("has_torch_function_unary");
    memory_.sample_ = empty("float32");
    const auto dtypes = {"float16", "bfloat16", "float32", "float64", "int16", "uint8"};
    return sizeof(Word) == 8 && find_impl() && find_shape() && find_guard() && find_gradient() &&
           finds_version() &&
           std::ranges::all_of(dtypes, [&](const char* dtype) { return learn(dtype); }) &&
           reads_rightly(parameter_type(strided("float32"))) && tells_kinds_apart();
  }

 private:
  /// The position of `value` among `words`, from `first` to `last`. 0 if it is absent.
  static Word find(const Word* words, Word first, Word last, Word value) {
    const Word* found = std::find(words + first, words + last + 1, value);
    return found > words + last ? 0 : static_cast<Word>(found - words);
  }

  static bool may_be_address(Word word) { return word >= 0x10000 && word % sizeof(Word) == 0; }

  nb::object empty(const char* dtype, const char* device = "cpu") const {
    return torch_.attr("empty")(512, nb::arg("dtype") = torch_.attr(dtype),
                                nb::arg("device") = device);
  }
  nb::object strided(const char* dtype) const {
    return empty(dtype).attr("as_strided")(nb::make_tuple(2, 3, 4, 6, 7),
                                           nb::make_tuple(8, 9, 10, 11, 12), 13);
  }
  Word address(nb::handle object) const {
    return nb::cast<Word>(private_.attr("address_of")(object));
  }
  Word storage_address(nb::handle tensor) const {
    return address(tensor.attr("untyped_storage")());
  }
  const Word* impl(nb::handle tensor) const { return follow(address(tensor)); }

  bool find_impl() {
    const nb::object tensor = empty("float32");
    if (Py_TYPE(tensor.ptr()) != memory_.tensor_type_) return false;
    memory_.impl_at_ = find(reinterpret_cast<const Word*>(tensor.ptr()), 2, 3, address(tensor));
    if (memory_.impl_at_ == 0) return false;
    memory_.plain_class_ = impl(tensor)[0];
    return impl(tensor)[kStorage] == storage_address(tensor);
  }

  bool find_shape() {
    const nb::object tensor = strided("float32");
    memory_.shape_at_ = find(impl(tensor), kVersion + 1, kVersion + 4, kInlineDims);
    return memory_.shape_at_ != 0;
  }

  bool find_guard() {
    const nb::object tensor = empty("float32");
    const Word* storage = follow(storage_address(tensor));
    const Word before = storage[kFlags];
    const nb::object clone = private_.attr("lazy_clone")(tensor);
    memory_.guarded_ = storage[kFlags] & ~before;
    return std::has_single_bit(memory_.guarded_);
  }

  bool find_gradient() {
    const nb::object tensor = empty("float32");
    const nb::object gradient = empty("float32");
    if (impl(tensor)[kAutograd] != 0) return false;
    tensor.attr("grad") = gradient;
    const Word autograd = impl(tensor)[kAutograd];
    if (!may_be_address(autograd)) return false;
    memory_.gradient_at_ = find(follow(autograd), 1, 8, address(gradient));
    return memory_.gradient_at_ != 0 &&
           follow<PyObject>(impl(gradient)[memory_.object_at()]) == gradient.ptr() &&
           keeps_gradient_alive(tensor);
  }

  /// Whether an object that `gradient` hands out owns the tensor too, beside the parameter.
  bool keeps_gradient_alive(nb::handle tensor) const {
    tensor.attr("grad") = empty("float32");  // No reference to this object is left in Python.
    const nb::object held = nb::borrow(memory_.gradient(tensor));
    return !held.is_valid() || nb::cast<int>(private_.attr("use_count_of")(held)) == 2;
  }

  bool finds_version() const {
    const nb::object tensor = empty("float32");
    // Of the words that are not yet known, only this pointer is shared with a detached tensor.
    const Word counter = impl(tensor)[kVersion];
    if (!may_be_address(counter) || counter != impl(tensor.attr("detach")())[kVersion])
      return false;
    for (int write = 0; write < 5; ++write) {
      tensor.attr("zero_")();
      const auto version = nb::cast<std::uint32_t>(private_.attr("version_of")(tensor));
      if (version == 0 || *memory_.version_of(impl(tensor)) != version) return false;
    }
    return true;
  }

  bool learn(const char* dtype) {
    const nb::object tensor = strided(dtype);
    std::uint8_t& bytes = memory_.element_bytes_[impl(tensor)[memory_.shape_at_ + kKind] & 0xFF];
    if (bytes != 0) return false;
    bytes = nb::cast<std::uint8_t>(tensor.attr("element_size")());
    return reads_rightly(tensor) && reads_rightly(empty(dtype));
  }

  bool reads_rightly(nb::handle tensor) const {
    if (memory_.impl_of(tensor.ptr()) != impl(tensor)) return false;
    const Word* shape = impl(tensor) + memory_.shape_at_;
    const auto has = [&](Word at, const char* method) {
      return shape[at] == nb::cast<Word>(tensor.attr(method)());
    };
    const auto lists = [&](Word at, const char* method) {
      const auto values = nb::cast<std::vector<Word>>(tensor.attr(method)());
      return std::equal(values.begin(), values.end(), shape + at);
    };
    return has(kDims, "dim") && has(kOffset, "storage_offset") && has(kElements, "numel") &&
           lists(kSizes, "size") && lists(kStrides, "stride") &&
           memory_.signature(tensor).data == follow(nb::cast<Word>(tensor.attr("data_ptr")()));
  }

  /// Whether the device and lazy negation show in a signature, and no padding does.
  bool tells_kinds_apart() const {
    const auto kind = [&](nb::handle tensor) {
      return impl(tensor)[memory_.shape_at_ + kKind] & kKindBits;
    };
    const auto layout = [&](const nb::object& tensor) { return memory_.signature(tensor).layout; };
    const nb::object complex = empty("complex64");
    const std::uint64_t plain = layout(complex.attr("imag"));
    return kind(empty("float32")) != kind(empty("float32", "meta")) &&
           plain != layout(complex.attr("conj")().attr("imag")) &&
           plain == layout(empty("complex64").attr("real"));
  }

  TensorMemory& memory_;
  nb::handle private_;
  nb::object torch_ = nb::module_::import_("torch");
};

TensorMemory::TensorMemory(nb::handle internals) {
  try {
    if (Probe(*this, internals).passes()) return;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
  } catch (const nb::cast_error&) {  // NOLINT(bugprone-empty-catch): the layout stays unknown.
  }
  tensor_type_ = parameter_type_ = nullptr;
}

void TensorMemory::increment_versions(const nb::list& tensors) const {
  constexpr std::size_t kLead = 8;
  std::vector<PyObject*> items(tensors.size());
  for (std::size_t i = 0; i < items.size(); ++i) items[i] = list_item(tensors, i);
  const std::span<PyObject* const> objects(items);
  std::vector<nb::handle> others;
  for (std::size_t i = 0; i < objects.size(); ++i) {
    fetch_object(ahead(objects, i + 3 * kLead));
    if (const Word* later = impl_of(ahead(objects, i + 2 * kLead))) {
      for (const Word word : {Word{0}, kVersion}) prefetch(later + word);
    }
    prefetch(version_of(impl_of(ahead(objects, i + kLead))));
    if (std::uint32_t* version = version_of(impl_of(objects[i]))) {
      ++std::atomic_ref(*version);
    } else {
      others.emplace_back(objects[i]);
    }
  }
  if (!others.empty())
    nb::module_::import_("torch.autograd.graph").attr("increment_version")(others);
}

bool TensorMemory::is_grad_plain() const {
  const auto has_torchs = [](PyTypeObject* type) {
    const nb::object grad = nb::handle(reinterpret_cast<PyObject*>(type)).attr("grad");
    return Py_TYPE(grad.ptr()) == &PyGetSetDescr_Type;
  };
  return is_known() && has_torchs(tensor_type_) && has_torchs(parameter_type_) &&
         has_torch_function_(sample_).is(Py_False);
}

}  // namespace halfstep::python
