// Which ranks hold, and which rank owns, each part of each tensor.
//
// One rank, picked by hash, keeps the directory for each name, and all holders write to that rank.
// So a rank handles about one entry for each of its own tensors, however many ranks there are.
#pragma once

#include <halfstep/communicator.h>

#include <span>
#include <vector>

#include "layout/directory.h"

namespace halfstep {

struct Holding {
  Placement placement;  ///< Must have a name.
  const TensorView* local;
  std::string traits;  ///< Text that all holders of the tensor must agree on.
};

class Layout {
 public:
  /// Collective. Throws ArgumentError on all ranks if the holdings do not make one model.
  Layout(Communicator& group, std::span<const Holding> holdings);

  /// Whether this rank counts its tensor in the norm.
  [[nodiscard]] bool owns(std::size_t tensor) const { return owned_[tensor] != 0; }
  [[nodiscard]] const Directory& directory() const { return directory_; }

  /// Collective. Sends a plain value for each local tensor, and returns one for each holder.
  template <class T>
  std::vector<T> to_directory(Communicator& group, const std::vector<T>& values) const {
    std::vector<T> sorted;
    sorted.reserve(order_.size());
    for (const std::size_t tensor : order_) sorted.push_back(values[tensor]);
    std::vector<T> arrived(directory_.holders.size());
    swap(group, sorted.data(), tensors_by_rank_, arrived.data(), directory_.holders_by_rank,
         sizeof(T));
    return arrived;
  }

  std::vector<std::string> texts_to_directory(Communicator& group,
                                              const std::vector<std::string>& texts) const;

  /// Collective. The reverse of `to_directory`: returns a value for each local tensor.
  template <class T>
  std::vector<T> from_directory(Communicator& group, const std::vector<T>& values) const {
    std::vector<T> sorted(order_.size());
    swap(group, values.data(), directory_.holders_by_rank, sorted.data(), tensors_by_rank_,
         sizeof(T));
    std::vector<T> arrived(order_.size());
    for (std::size_t i = 0; i < order_.size(); ++i) arrived[order_[i]] = sorted[i];
    return arrived;
  }

 private:
  static void swap(Communicator& group, const void* send, std::vector<std::size_t> send_counts,
                   void* receive, std::vector<std::size_t> receive_counts, std::size_t size);

  std::vector<std::size_t> order_;  // The local tensors, by the rank in charge of them.
  std::vector<std::size_t> tensors_by_rank_;
  Directory directory_;
  std::vector<char> owned_;
};

}  // namespace halfstep
