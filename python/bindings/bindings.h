// The parts of the extension module.
#pragma once

#include <nanobind/nanobind.h>

namespace halfstep::python {

void bind_loss_scale(nanobind::module_& module);
void bind_parallel(nanobind::module_& module);
void bind_stragglers(nanobind::module_& module);
void bind_engine(nanobind::module_& module);
void bind_ops(nanobind::module_& module);
void bind_checkpoint(nanobind::module_& module);

}  // namespace halfstep::python
