// The parts of the extension module, and the conversions that they share.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace halfstep::python {

/// Python passes a CUDA stream as its address.
inline void* as_stream(const nanobind::int_& stream) { return PyLong_AsVoidPtr(stream.ptr()); }
inline std::string as_text(const nanobind::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void bind_loss_scale(nanobind::module_& module);
void bind_parallel(nanobind::module_& module);
void bind_stragglers(nanobind::module_& module);
void bind_rules(nanobind::module_& module);
void bind_engine(nanobind::module_& module);
void bind_ops(nanobind::module_& module);
void bind_checkpoint(nanobind::module_& module);

}  // namespace halfstep::python
