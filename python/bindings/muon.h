#pragma once

#include <halfstep/muon.h>

#include "bindings.h"

namespace halfstep::python {

MatrixLibrary torch_matrix_library();
void bind_muon(nb::module_& module);

}  // namespace halfstep::python
