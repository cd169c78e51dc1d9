#include <halfstep/halfstep.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/characters.h"
#include "core/paths.h"

namespace nb = nanobind;

namespace {

/// The module with the package's exception types. Never released, since they are raised until exit.
nb::handle& errors() {
  static nb::handle module;
  return module;
}

void raise_as(const char* name, const std::exception& error) {
  const nb::object type = errors().attr(name);
  // The message may quote any name, and one from another rank may be cut mid-character.
  PyErr_SetString(type.ptr(), halfstep::printable_lines(error.what()).c_str());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const halfstep::ArgumentError& error) {
    raise_as("ArgumentError", error);
  } catch (const halfstep::StepError& error) {
    raise_as("StepError", error);
  } catch (const halfstep::NonFiniteError& error) {
    raise_as("NonFiniteError", error);
  } catch (const halfstep::CheckpointError& error) {
    raise_as("CheckpointError", error);
  } catch (const halfstep::CommunicationError& error) {
    raise_as("CommunicationError", error);
  } catch (const halfstep::Error& error) {
    raise_as("Error", error);
  }
}

nb::dict backends() {
  const halfstep::Backends found = halfstep::backends();
  nb::dict dict;
  dict["cpu"] = found.cpu;
  dict["cpu_available"] = found.cpu_available;
  dict["cuda"] = found.cuda;
  dict["cuda_built"] = found.cuda_built;
  dict["mpi"] = found.mpi;
  dict["nccl"] = found.nccl;
  return dict;
}

}  // namespace

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  // Optimizers that live until the interpreter exits are no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.def("use_errors", [](nb::handle given) { errors() = given.inc_ref(); });
  module.def("version", &halfstep::version);
  module.def("backends", &backends);
  module.def("local_path", [](const nb::bytes& path) {
    const std::string local = halfstep::local_path(halfstep::python::as_text(path));
    return nb::bytes(local.data(), local.size());
  });
  module.def("printable", [](const nb::bytes& text) {
    return halfstep::printable(halfstep::python::as_text(text));
  });
  halfstep::python::bind_loss_scale(module);
  halfstep::python::bind_parallel(module);
  halfstep::python::bind_stragglers(module);
  halfstep::python::bind_rules(module);
  halfstep::python::bind_engine(module);
  halfstep::python::bind_ops(module);
  halfstep::python::bind_checkpoint(module);
}
