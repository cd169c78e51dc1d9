// The parts of the extension module, and the conversions that they share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>

#include "math/rule_table.h"

namespace halfstep::python {

namespace nb = nanobind;
using namespace nb::literals;

/// Python passes a CUDA stream as its address.
inline void* as_stream(const nb::int_& stream) { return PyLong_AsVoidPtr(stream.ptr()); }
inline std::string as_text(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// Borrows an item without touching it, which counting a reference would. `index` must be in range.
inline PyObject* list_item(nb::handle list, std::size_t index) {
#ifdef Py_LIMITED_API
  return PyList_GetItem(list.ptr(), static_cast<Py_ssize_t>(index));
#else
  return PyList_GET_ITEM(list.ptr(), index);
#endif
}

/// A list with a tuple of these fields for each item.
template <class Item, class... Fields>
nb::list as_tuples(const std::vector<Item>& items, Fields... fields) {
  nb::list tuples;
  for (const Item& item : items) tuples.append(nb::make_tuple(item.*fields...));
  return tuples;
}

void bind_loss_scale(nb::module_& module);
void bind_communicator(nb::module_& module);
void bind_parallel(nb::module_& module);
void bind_stragglers(nb::module_& module);
void bind_rules(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_checkpoint(nb::module_& module);

/// Throws ArgumentError. `number(prefix, name, value)` converts non-floats, and `lr` stands in for
/// the group's. From a wrapped optimizer's group, only plain numbers are read.
Hyperparameters read_settings(const math::RuleInfo& rule, nb::handle group,
                              std::optional<std::size_t> index, nb::handle number,
                              std::optional<double> lr = std::nullopt);
/// The hyperparameters as the entries of a torch parameter group.
nb::dict as_group(const math::RuleInfo& rule, const Hyperparameters& hyperparameters);

}  // namespace halfstep::python
