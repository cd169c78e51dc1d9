#include "muon/newton_schulz.h"

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/threads.h"
#include "core/cursor.h"
#include "layout/part.h"

namespace halfstep::muon {
namespace {

/// The columns of a symmetric result that one product makes. Fewer would slow the library down,
/// unless the factors are long.
constexpr i64 kPanelColumns = 192;
constexpr i64 kPanelColumnsOfLong = 128;
constexpr i64 kMostPanels = 8;
/// Steps in Gram form square their rounding errors' growth, so they restart at this growth.
constexpr double kMostGramGrowth = 64;

TensorView transposed(TensorView view) {
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

TensorView cut(TensorView view, Range rows, Range columns) {
  const i64 first = rows.begin * view.strides[1] + columns.begin * view.strides[2];
  view.data = at_offset<char>(view.data, first * size_of(view.dtype));
  view.shape = {view.shape[0], rows.size(), columns.size()};
  return view;
}

/// Copies what is below the diagonal panels of a square matrix on the host to above them.
void mirror(const TensorView& square, i64 panel, int threads) {
  constexpr i64 kTile = 32;
  const i64 n = square.shape[1];
  math::with_element(square.dtype, [&]<class T>(T) {
    T* data = static_cast<T*>(square.data);
    cpu::parallel_for(divide_up(n, kTile), cpu::worker_count(threads, n * n), [&](i64 tile, int) {
      const i64 first = tile * kTile;
      for (i64 left = (first / panel + 1) * panel; left < n; left += kTile) {
        T held[kTile][kTile];
        const i64 width = smaller(kTile, n - left);
        for (i64 j = 0; j < width; ++j) std::copy_n(data + (left + j) * n + first, kTile, held[j]);
        for (i64 i = 0; i < kTile; ++i) {
          for (i64 j = 0; j < width; ++j) data[(first + i) * n + left + j] = held[j][i];
        }
      }
    });
  });
}

/// Calls `change` on each element of the diagonal of a square matrix on the host.
template <class Change>
void change_diagonal(const TensorView& square, const Change& change) {
  math::with_element(square.dtype, [&]<class T>(T) {
    using Real = std::conditional_t<sizeof(T) == 8, double, float>;
    const i64 n = square.shape[1];
    for (i64 i = 0; i < n; ++i) {
      T* element = static_cast<T*>(square.data) + i * (n + 1);
      math::Lanes<Real>::store(element,
                               static_cast<Real>(change(math::Lanes<Real>::load(element))));
    }
  });
}

void add_to_diagonal(const TensorView& square, double value) {
  change_diagonal(square, [value](double element) { return element + value; });
}

/// Takes about its mean off the diagonal, and returns that. Being a bfloat16, it rounds little.
double centre(const TensorView& square) {
  double sum = 0;
  change_diagonal(square, [&sum](double element) {
    sum += element;
    return element;
  });
  const double mean =
      from_bfloat16(to_bfloat16(static_cast<float>(sum / static_cast<double>(square.shape[1]))));
  add_to_diagonal(square, -mean);
  return mean;
}

double scale_of(MatrixScale scale, double rows, double columns) {
  if (scale == MatrixScale::match_rms_adamw) return 0.2 * std::sqrt(std::max(rows, columns));
  return std::sqrt(scale == MatrixScale::original ? std::max(1.0, rows / columns) : rows / columns);
}

}  // namespace

DType NewtonSchulz::work_dtype(DType stored) const {
  if (stored == DType::float64) return stored;
  const bool is_fast = device_.type != DeviceType::cpu || cpu::has_bfloat16_products();
  return is_fast && library_.takes_bfloat16 ? DType::bfloat16 : DType::float32;
}

// In bfloat16, even two steps in Gram form are up to twice as far from float64 as torch's, on a
// matrix whose rows differ in size.
bool NewtonSchulz::uses_gram_form(i64 rows, i64 columns, DType work) const {
  return device_.type == DeviceType::cpu && work != DType::bfloat16 &&
         larger(rows, columns) >= 2 * smaller(rows, columns);
}

std::size_t NewtonSchulz::bytes(i64 count, i64 rows, i64 columns, DType dtype) const {
  const DType work = work_dtype(dtype);
  const i64 n = smaller(rows, columns);
  Cursor cursor;
  for (int i = 0; i < 2; ++i) cursor.take(count * rows * columns * size_of(work));
  for (int i = 0; i < (uses_gram_form(rows, columns, work) ? 4 : 2); ++i)
    cursor.take(count * n * n * size_of(work));
  return cursor.end();
}

void NewtonSchulz::multiply(MatrixProduct product) const {
  product.stream = ops_.stream();
  library_.multiply(product);
}

void NewtonSchulz::multiply_symmetric(const MatrixProduct& product) const {
  const i64 n = product.out.shape[1];
  const i64 least = product.left.shape[2] >= 2 * n ? kPanelColumnsOfLong : kPanelColumns;
  const i64 panels = device_.type == DeviceType::cpu ? smaller(n / least, kMostPanels) : 1;
  if (panels < 2) return multiply(product);
  const i64 panel = divide_up(divide_up(n, panels), 32) * 32;
  const Range inner{0, product.left.shape[2]};
  for (i64 first = 0; first < n; first += panel) {
    const Range rows{first, n};
    const Range columns{first, smaller(first + panel, n)};
    MatrixProduct part = product;
    part.out = cut(product.out, rows, columns);
    part.left = cut(product.left, rows, inner);
    part.right = cut(product.right, inner, columns);
    if (product.addend) part.addend = cut(*product.addend, rows, columns);
    multiply(part);
  }
  mirror(product.out, panel, threads_);
}

void NewtonSchulz::step(const Quintic& quintic, const TensorView& x, const TensorView& out,
                        std::span<const TensorView> squares) const {
  const auto [a, b, c] = quintic;
  const TensorView& gram = squares[0];
  multiply_symmetric({gram, x, transposed(x)});
  if (device_.type != DeviceType::cpu) {
    multiply_symmetric({squares[1], gram, gram, gram, c, b});
    return multiply({out, squares[1], x, x, 1, a});
  }
  // The host is faster without an addend. In powers of the centred Gram matrix, the diagonal loses
  // less to cancellation than adding `a` to it rounds away.
  const double s = centre(gram);
  // beta stays 1 or 0, since oneDNN compiles a kernel for each new value.
  const double slope = b + 2 * c * s;
  const double unit = slope != 0 ? slope : 1;
  multiply_symmetric({squares[1], gram, gram, gram, c / unit, slope / unit});
  add_to_diagonal(squares[1], (a + s * (b + c * s)) / unit);
  multiply({.out = out, .left = squares[1], .right = x, .alpha = unit});
}

// With R = XX^T and Z = a + bR + cR^2, a step takes X to ZX and so R to ZRZ. Only the product of
// the Zs then meets X.
void NewtonSchulz::gram_steps(std::span<const Quintic> steps, const TensorView& x,
                              const TensorView& out, std::span<const TensorView> squares) const {
  const TensorView& r = squares[0];
  TensorView z = squares[1];
  TensorView all = squares[2];
  TensorView spare = squares[3];
  multiply_symmetric({r, x, transposed(x)});
  for (std::size_t t = 0; t < steps.size(); ++t) {
    const auto [a, b, c] = steps[t];
    multiply_symmetric({z, r, r, r, c, b});
    add_to_diagonal(z, a);
    if (t + 1 < steps.size()) {
      multiply_symmetric({spare, z, r});
      multiply_symmetric({r, z, spare});
    }
    if (t > 0) multiply_symmetric({spare, z, all});
    std::swap(all, t > 0 ? spare : z);
  }
  multiply({out, all, x});
}

void NewtonSchulz::run(const Batch& batch, void* memory) const {
  const i64 count = std::ssize(batch.matrices);
  const i64 rows = batch.matrices[0].shape[0];
  const i64 columns = batch.matrices[0].shape[1];
  const i64 n = smaller(rows, columns);
  const DType work = work_dtype(batch.matrices[0].dtype);
  const bool gram_form = uses_gram_form(rows, columns, work);
  Cursor cursor;
  const auto take = [&](i64 r, i64 c) {
    void* data = at_offset<char>(memory, cursor.take(count * r * c * size_of(work)));
    return TensorView{data, work, {count, r, c}, {r * c, c, 1}, device_};
  };
  // Products are fastest with long rows, so only the first and the last see the stored order.
  const auto in_stored_order = [&](TensorView wide) {
    if (rows > columns) wide.strides = {rows * columns, 1, columns};
    return wide;
  };
  const std::array wide{take(n, larger(rows, columns)), take(n, larger(rows, columns))};
  TensorView x = in_stored_order(wide[0]);
  std::vector<TensorView> squares(gram_form ? 4 : 2);
  for (TensorView& square : squares) square = take(n, n);

  const auto copy = [&](i64 i, bool inward, double factor) {
    ChunkList list{.threads = threads_};
    Start own{operand_of(batch.matrices[i], row_major(2), "A matrix", list.layouts), 0};
    Start staged{{x.data, kContiguous, work, true}, i * rows * columns};
    add_copy(list, inward ? staged : own, inward ? own : staged, rows * columns);
    ops_.copy(list, math::Copy::scaled, factor);
  };
  std::vector<Quintic> steps = batch.settings.steps;
  for (i64 i = 0; i < count; ++i) {
    const double norm = std::max(batch.norms[i], batch.eps);
    double factor = norm > 0 ? 1 / norm : 0;
    if (device_.type == DeviceType::cpu && norm > 0) {
      // A power of two rounds nothing, and the first step's coefficients do the rest. A GPU's batch
      // shares those, and a matrix must not depend on whether it is alone.
      int exponent = 0;
      const double rest = 1 / std::frexp(norm, &exponent);
      factor = std::ldexp(1.0, -exponent);
      const auto [a, b, c] = steps[0];
      steps[0] = {a * rest, b * rest * rest * rest, c * rest * rest * rest * rest * rest};
    }
    copy(i, true, factor);
  }
  const double scale =
      scale_of(batch.settings.scale, static_cast<double>(rows), static_cast<double>(columns));
  for (double& coefficient : steps.back()) coefficient *= scale;

  for (std::size_t t = 0; t < steps.size();) {
    std::size_t end = t + 1;
    const auto& given = batch.settings.steps;
    for (double growth = given[t][0]; gram_form && end < steps.size(); ++end) {
      if (std::abs(growth *= given[end][0]) > kMostGramGrowth) break;
    }
    TensorView next = wide[x.data == wide[0].data ? 1 : 0];
    if (end == steps.size()) next = in_stored_order(next);
    if (end == t + 1) {
      step(steps[t], x, next, squares);
    } else {
      gram_steps(std::span(steps).subspan(t, end - t), x, next, squares);
    }
    x = next;
    t = end;
  }
  for (i64 i = 0; i < count; ++i) copy(i, false, 1);
}

}  // namespace halfstep::muon
