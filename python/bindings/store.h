// A Store whose calls go to a Python object.
#pragma once

#include <halfstep/store.h>

#include "bindings.h"

namespace halfstep::python {

/// Null for None. Any thread may use and destroy the result, without the GIL.
std::shared_ptr<Store> as_store(nb::handle store);

}  // namespace halfstep::python
