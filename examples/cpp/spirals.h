// A float16 network with one hidden layer, which learns to tell three spiral arms apart.
#pragma once

#include <halfstep/halfstep.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace spirals {

inline constexpr int kInputs = 2;
inline constexpr int kHidden = 64;
inline constexpr int kArms = 3;

struct Point {
  std::array<float, kInputs> position;
  int arm;
};

/// In [-1, 1). The standard distributions differ from one library to the next.
inline float uniform(std::mt19937& random) {
  return static_cast<float>(random() >> 8) * 0x1P-23F - 1;
}

inline std::vector<Point> sample(std::mt19937& random, int count) {
  std::vector<Point> points;
  for (int i = 0; i < count; ++i) {
    const int arm = i % kArms;
    const float radius = 0.55F + 0.45F * uniform(random);
    const float turns = radius + static_cast<float>(arm) / kArms + 0.08F * uniform(random);
    const float angle = 2 * std::numbers::pi_v<float> * turns;
    points.push_back({{radius * std::cos(angle), radius * std::sin(angle)}, arm});
  }
  return points;
}

/// A float16 tensor and its gradient. The model owns both, and halfstep gets views of them.
class Weights {
 public:
  Weights(std::string name, std::vector<std::int64_t> shape, float spread, std::mt19937& random)
      : name_(std::move(name)), shape_(std::move(shape)) {
    const std::int64_t count = halfstep::TensorView{.shape = shape_}.elements();
    for (std::int64_t i = 0; i < count; ++i) {
      values_.push_back(halfstep::to_float16(spread * uniform(random)));
    }
    gradient_.resize(values_.size());
    sums_.resize(values_.size());
  }

  float operator[](int i) const { return halfstep::from_float16(values_[i]); }
  void accumulate(int i, float term) { sums_[i] += term; }

  /// Rounds the batch's sums into the gradient. With too high a loss scale, this overflows.
  void finish_batch() {
    std::transform(sums_.begin(), sums_.end(), gradient_.begin(), halfstep::to_float16);
    std::fill(sums_.begin(), sums_.end(), 0.0F);
  }

  halfstep::Parameter parameter() {
    constexpr auto kType = halfstep::DType::float16;
    return {.name = name_,
            .weight = {values_.data(), kType, shape_},
            .gradient = halfstep::TensorView{gradient_.data(), kType, shape_}};
  }

 private:
  std::string name_;
  std::vector<std::int64_t> shape_;
  std::vector<std::uint16_t> values_, gradient_;
  std::vector<float> sums_;
};

class Model {
 public:
  explicit Model(std::mt19937& random)
      : w1_("hidden.weight", {kHidden, kInputs}, 1.0F, random),
        b1_("hidden.bias", {kHidden}, 0.5F, random),
        w2_("output.weight", {kArms, kHidden}, 0.1F, random),
        b2_("output.bias", {kArms}, 0.0F, random) {}

  std::vector<halfstep::Parameter> matrices() { return {w1_.parameter(), w2_.parameter()}; }
  std::vector<halfstep::Parameter> biases() { return {b1_.parameter(), b2_.parameter()}; }

  /// Returns the mean cross-entropy, and leaves `loss_scale` times its gradient in the weights.
  /// `finished` hears of each parameter whose gradient is complete, from the output backwards.
  double backward(const std::vector<Point>& batch, double loss_scale,
                  const std::function<void(const halfstep::Parameter&)>& finished = {}) {
    const auto count = static_cast<double>(batch.size());
    const auto scale = static_cast<float>(loss_scale / count);
    double loss = 0;
    for (const Point& point : batch) {
      const auto [hidden, probability] = forward(point);
      loss -= std::log(probability[point.arm]);
      std::array<float, kHidden> d_hidden{};
      for (int a = 0; a < kArms; ++a) {
        const float d_logit = scale * (probability[a] - (a == point.arm ? 1.0F : 0.0F));
        b2_.accumulate(a, d_logit);
        for (int h = 0; h < kHidden; ++h) {
          w2_.accumulate(a * kHidden + h, d_logit * hidden[h]);
          if (hidden[h] > 0) d_hidden[h] += d_logit * w2_[a * kHidden + h];
        }
      }
      for (int h = 0; h < kHidden; ++h) {
        b1_.accumulate(h, d_hidden[h]);
        for (int i = 0; i < kInputs; ++i) {
          w1_.accumulate(h * kInputs + i, d_hidden[h] * point.position[i]);
        }
      }
    }
    for (Weights* weights : {&b2_, &w2_, &b1_, &w1_}) {
      weights->finish_batch();
      if (finished) finished(weights->parameter());
    }
    return loss / count;
  }

  [[nodiscard]] double accuracy(const std::vector<Point>& points) const {
    const auto right = std::count_if(points.begin(), points.end(), [this](const Point& point) {
      return forward(point).probability[point.arm] > 0.5F;
    });
    return static_cast<double>(right) / static_cast<double>(points.size());
  }

 private:
  struct Activations {
    std::array<float, kHidden> hidden;
    std::array<float, kArms> probability;
  };

  [[nodiscard]] Activations forward(const Point& point) const {
    Activations out{};
    for (int h = 0; h < kHidden; ++h) {
      float sum = b1_[h];
      for (int i = 0; i < kInputs; ++i) sum += w1_[h * kInputs + i] * point.position[i];
      out.hidden[h] = std::max(sum, 0.0F);
    }
    std::array<float, kArms> logits{};
    for (int a = 0; a < kArms; ++a) {
      logits[a] = b2_[a];
      for (int h = 0; h < kHidden; ++h) logits[a] += w2_[a * kHidden + h] * out.hidden[h];
    }
    const float top = *std::max_element(logits.begin(), logits.end());
    float total = 0;
    for (int a = 0; a < kArms; ++a) total += out.probability[a] = std::exp(logits[a] - top);
    for (float& probability : out.probability) probability /= total;
    return out;
  }

  Weights w1_, b1_, w2_, b2_;
};

}  // namespace spirals
