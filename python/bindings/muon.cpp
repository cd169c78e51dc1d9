// Muon's settings, and torch as its matrix library.
#include "muon.h"

#include <nanobind/stl/array.h>

#include "dlpack.h"
#include "muon/matrix_shape.h"

namespace halfstep::python {
namespace {

/// One matrix goes as such: on the host, torch's batched product is the slower one.
nb::object as_operand(TensorView view) {
  if (view.shape[0] == 1) {
    view.shape.erase(view.shape.begin());
    view.strides.erase(view.strides.begin());
  }
  return to_torch({view, nullptr});
}

// The step's stream is torch's current one already.
void multiply(const MatrixProduct& product) {
  const nb::gil_scoped_acquire gil;
  const nb::module_ torch = nb::module_::import_("torch");
  const bool single = product.out.shape[0] == 1;
  const nb::object left = as_operand(product.left);
  const nb::object right = as_operand(product.right);
  const nb::object out = as_operand(product.out);
  if (!product.addend && product.alpha == 1) {
    torch.attr(single ? "mm" : "bmm")(left, right, "out"_a = out);
    return;
  }
  torch.attr(single ? "addmm" : "baddbmm")(product.addend ? as_operand(*product.addend) : out, left,
                                           right, "beta"_a = product.beta,
                                           "alpha"_a = product.alpha, "out"_a = out);
}

}  // namespace

MatrixLibrary torch_matrix_library() { return {multiply, true}; }

void bind_muon(nb::module_& module) {
  nb::enum_<MatrixScale>(module, "MatrixScale")
      .value("original", MatrixScale::original)
      .value("match_rms_adamw", MatrixScale::match_rms_adamw)
      .value("spectral_unclamped", MatrixScale::spectral_unclamped);
  nb::class_<Matrices>(module, "Matrices")
      .def(
          "__init__",
          [](Matrices* self, std::vector<Quintic> steps, MatrixScale scale,
             std::optional<bool> stacked, std::vector<i64> blocks) {
            Matrices matrices{std::move(steps), scale, stacked, std::move(blocks)};
            muon::validate(matrices);
            new (self) Matrices(std::move(matrices));
          },
          "steps"_a, "scale"_a, "stacked"_a.none(), "blocks"_a);
  module.def("polar_express", &polar_express);
  module.def("check_matrix",
             [](const std::string& name, const std::vector<i64>& shape, const Matrices& matrices) {
               muon::matrix_shape(name, shape, shape.size(), matrices);
             });
}

}  // namespace halfstep::python
