#include <halfstep/ops.h>

#include "backend/cpu/threads.h"
#include "bindings.h"
#include "dlpack.h"

namespace halfstep::python {
namespace {

struct TorchOps {
  explicit TorchOps(std::optional<int> cuda)
      : ops(cuda ? Device{DeviceType::cuda, *cuda} : Device{}, allocate_from_torch) {}

  std::vector<TensorView> views(const nb::list& tensors) {
    std::vector<TensorView> found;
    found.reserve(tensors.size());
    for (const auto tensor : tensors)
      found.push_back(reader.view_of(tensor, "Tensor ", found.size()));
    return found;
  }

  Ops ops;
  TensorReader reader;
};

/// A method whose first argument is a list of tensors. Other threads run meanwhile.
template <class Result, class... Args>
auto on_list(Result (Ops::*method)(TensorList, Args...)) {
  return [method](TorchOps& self, const nb::list& tensors, Args... args) {
    const auto views = self.views(tensors);
    const nb::gil_scoped_release release;
    return (self.ops.*method)(views, args...);
  };
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::class_<RunningNorm>(module, "RunningNorm")
      .def(nb::init<double>())
      .def("value", &RunningNorm::value);
  nb::class_<TorchOps>(module, "Ops")
      .def(nb::init<std::optional<int>>())
      .def("use",
           [](TorchOps& self, const nb::int_& stream, int pool) {
             self.ops.set_stream(as_stream(stream));
             self.ops.set_threads(cpu::step_threads(pool));
           })
      .def("norms", on_list(&Ops::norms))
      .def("has_non_finite", on_list(&Ops::has_non_finite))
      .def("scale", on_list(&Ops::scale))
      // Keeps the GIL, since threads may share the norm.
      .def("add_to", [](TorchOps& self, RunningNorm& norm,
                        const nb::list& tensors) { self.ops.add_to(norm, self.views(tensors)); })
      .def("fill_normal",
           [](TorchOps& self, const nb::list& tensors, const Placement& placement, double sigma,
              std::int64_t seed) {
             const auto views = self.views(tensors);
             const nb::gil_scoped_release release;
             self.ops.fill_normal(views.at(0), placement, sigma, static_cast<std::uint64_t>(seed));
           })
      .def("copy",
           [](TorchOps& self, const nb::list& targets, const nb::list& sources, double factor) {
             const auto to = self.views(targets);
             const auto from = self.views(sources);
             const nb::gil_scoped_release release;
             self.ops.copy(to, from, factor);
           });
}

}  // namespace halfstep::python
