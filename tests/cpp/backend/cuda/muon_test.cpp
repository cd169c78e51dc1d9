// Muon's passes, which the host queues between the caller's matrix products.
#include <cstring>

#include "support/stream_ranks.h"
#include "trial.h"

namespace halfstep::test {
namespace {

/// A host copy of a batch of float64 matrices, with the gaps between their elements.
class HostCopy {
 public:
  HostCopy(const TensorView& view, void* stream)
      : view_(view), stream_(static_cast<cudaStream_t>(stream)) {
    values_.resize(1 + offset(view.shape[0] - 1, view.shape[1] - 1, view.shape[2] - 1));
    copy(values_.data(), view_.data);
  }

  double& at(std::int64_t matrix, std::int64_t row, std::int64_t column) {
    return values_[offset(matrix, row, column)];
  }
  void write_back() const { copy(view_.data, values_.data()); }

 private:
  [[nodiscard]] std::int64_t offset(std::int64_t m, std::int64_t i, std::int64_t j) const {
    return m * view_.strides[0] + i * view_.strides[1] + j * view_.strides[2];
  }

  void copy(void* to, const void* from) const {
    const std::size_t bytes = values_.size() * sizeof(double);
    if (view_.device.type == DeviceType::cpu) {
      std::memcpy(to, from, bytes);
      return;
    }
    must(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
    must(cudaStreamSynchronize(stream_));
  }

  TensorView view_;
  cudaStream_t stream_;
  Values values_;
};

void multiply(const MatrixProduct& product) {
  HostCopy out(product.out, product.stream);
  HostCopy left(product.left, product.stream);
  HostCopy right(product.right, product.stream);
  HostCopy addend(product.addend.value_or(product.out), product.stream);
  for (std::int64_t m = 0; m < product.out.shape[0]; ++m) {
    for (std::int64_t i = 0; i < product.out.shape[1]; ++i) {
      for (std::int64_t j = 0; j < product.out.shape[2]; ++j) {
        double sum = 0;
        for (std::int64_t k = 0; k < product.left.shape[2]; ++k)
          sum += left.at(m, i, k) * right.at(m, k, j);
        const double added = product.addend ? product.beta * addend.at(m, i, j) : 0;
        out.at(m, i, j) = product.alpha * sum + added;
      }
    }
  }
  out.write_back();
}

/// Like torch's allocator, it never waits for the GPU, and a freed block is at once another's.
class CachingAllocator {
 public:
  std::shared_ptr<void> allocate(std::size_t bytes) {
    void* block = nullptr;
    must(cudaMalloc(&block, bytes));
    blocks_.emplace_back(block, cudaFree);
    return {block, [this, bytes](void* freed) {
              must(cudaMemsetAsync(freed, 0, bytes, next_user_.get()));
              must(cudaStreamSynchronize(next_user_.get()));
            }};
  }

 private:
  Stream next_user_ = make_stream();
  std::vector<std::shared_ptr<void>> blocks_;
};

/// Two steps. The second has more matrices, and so replaces the passes' tables.
Values train(const Target& target, const std::shared_ptr<Communicator>& ranks = nullptr) {
  CachingAllocator memory;
  const Stream stream = make_stream();
  std::vector<Param> params;
  Random random(1);
  for (int i = 0; i < 8; ++i) {
    const Sizes shape = i == 0 ? Sizes{2, 9000} : Sizes{2, 1500};
    const Param& param =
        params.emplace_back(std::to_string(i), Buffer(target, DType::float64, shape),
                            Buffer(target, DType::float64, shape));
    param.gradient.upload(random.uniform(shape[0] * shape[1]));
  }
  Options options{.rule = "muon", .matrix_library = {multiply}};
  options.allocator = [&](std::size_t bytes, Device) { return memory.allocate(bytes); };
  if (target.tweak) target.tweak(options);
  Optimizer optimizer({{.parameters = {params.begin(), params.end()}}}, options);
  optimizer.set_stream(stream.get());
  if (ranks) optimizer.distribute({.group = ranks, .zero = {.stage = 1}});
  for (int step = 0; step < 2; ++step) {
    for (std::size_t i = 0; i < (step == 0 ? 1 : params.size()); ++i)
      optimizer.set_gradient(i, params[i].gradient.view());
    optimizer.step();
  }
  optimizer.wait();
  must(cudaStreamSynchronize(stream.get()));
  if (ranks) ranks->all_gather({});  // What follows waits for the whole GPU.
  Values weights;
  for (const Param& param : params) weights = joined(weights, param.weight.download());
  return weights;
}

const Values& on_cpu() {
  static const Values weights = train(cpu_target());
  return weights;
}

TEST_P(Either, MuonFollowsTheCpuHoweverLateItsPassesRun) {
  EXPECT_TRUE(near(train(gpu), on_cpu(), 1e-6));
}

TEST_P(Gpu, MuonUnderZeroFollowsOneProcess) {
  const Values& expected = on_cpu();
  run_ranks(2, [&](const Rank& thread) {
    EXPECT_TRUE(near(train(gpu, std::make_shared<StreamRank>(thread, true)), expected, 1e-6));
  });
}

}  // namespace
}  // namespace halfstep::test
