// The Python helpers of the engine. The package passes them in, so that the extension never imports
// the package, and knows none of torch's private names.
#pragma once

#include "bindings.h"
#include "tensor_memory.h"

namespace halfstep::python {

inline nb::object intern(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

/// optim/engine.py says what each function does.
struct Host {
  explicit Host(nb::handle given)
      : weight_of(given.attr("weight_of")),
        gradient_of(given.attr("gradient_of")),
        is_indirect(given.attr("is_indirect")),
        version_of(given.attr("version_of")),
        is_zero_tensor(given.attr("is_zero_tensor")),
        number(given.attr("number")),
        memory(nb::cast<TensorMemory>(given.attr("memory"))) {}

  nb::object weight_of, gradient_of, is_indirect, version_of, is_zero_tensor, number;
  TensorMemory memory;
  nb::object torch = nb::module_::import_("torch");
  nb::object tensor_type = torch.attr("Tensor");
};

}  // namespace halfstep::python
