#include <halfstep/halfstep.h>

#include "bindings.h"
#include "core/paths.h"
#include "core/text.h"
#include "dlpack.h"
#include "muon.h"

namespace halfstep::python {
namespace {

/// The module with the package's exception types. Never released, since they are raised until exit.
nb::handle& errors() {
  static nb::handle module;
  return module;
}

void raise_as(const char* name, const std::exception& error) {
  const nb::object type = errors().attr(name);
  // The message may quote any name, and one from another rank may be cut mid-character.
  PyErr_SetString(type.ptr(), printable_lines(error.what()).c_str());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ArgumentError& error) {
    raise_as("ArgumentError", error);
  } catch (const StepError& error) {
    raise_as("StepError", error);
  } catch (const NonFiniteError& error) {
    raise_as("NonFiniteError", error);
  } catch (const CheckpointError& error) {
    raise_as("CheckpointError", error);
  } catch (const CommunicationError& error) {
    raise_as("CommunicationError", error);
  } catch (const Error& error) {
    raise_as("Error", error);
  } catch (OutOfGpuMemory& error) {
    error.raised.restore();
  }
}

nb::dict describe_backends() {
  const Backends found = backends();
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
}  // namespace halfstep::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace halfstep::python;
  // Optimizers that live until the interpreter exits are no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.def("use_errors", [](nb::handle given) { errors() = given.inc_ref(); });
  module.def("version", &halfstep::version);
  module.def("backends", &describe_backends);
  module.def("local_path", [](const nb::bytes& path) {
    const std::string local = halfstep::local_path(as_text(path));
    return nb::bytes(local.data(), local.size());
  });
  module.def("printable", [](const nb::bytes& text) { return halfstep::printable(as_text(text)); });
  bind_loss_scale(module);
  bind_communicator(module);
  bind_parallel(module);
  bind_stragglers(module);
  bind_rules(module);
  bind_muon(module);
  bind_engine(module);
  bind_ops(module);
  bind_checkpoint(module);
}
