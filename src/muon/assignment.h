// Assigns the matrices to the ranks. Each gets one owner among those that hold a piece of it,
// evenly by cost. The owners work in waves, of about the largest matrix's size each.
#pragma once

#include <halfstep/communicator.h>

#include "layout/part.h"
#include "muon/matrix_shape.h"

namespace halfstep::muon {

/// A local tensor that this step updates.
struct Holding {
  std::size_t parameter;
  std::string name;
  i64 instance;
  Part part;
  MatrixShape shape;
  std::size_t steps;
  DType dtype;  ///< In which its matrices travel.
};

struct Assignment {
  i64 matrix = 0;  ///< A number that all ranks know it by.
  int owner = 0;
  int wave = 0;
  /// Replicas get a result from each of them in one wave. They take those a few at a time, in
  /// turns.
  int turn = 0;
};

/// This rank's piece of a matrix.
struct LocalPiece : Assignment {
  std::size_t holding = 0;
  Range elements{};  ///< Its elements in the local tensor.
  i64 piece = 0;
  bool sends = false;  ///< Of a piece's replicas, one sends it to the owner.
};

struct MatrixPiece {
  Part part;
  int source = 0;
  std::vector<int> holders{};
};

/// A matrix that this rank owns.
struct Task : Assignment {
  std::size_t holding = 0;
  std::vector<MatrixPiece> pieces{};
};

/// What all ranks know of a wave.
struct Wave {
  bool gathers = false;  ///< Whether any piece goes to another rank.
  bool returns = false;  ///< Whether any result does.
  int turns = 1;
};

/// Local pieces and tasks are in the order of their matrices, and then of their pieces.
struct Assignments {
  std::vector<LocalPiece> local_pieces;
  std::vector<Task> tasks;
  std::vector<Wave> waves;
};

/// Collective. With `batches`, waves have room for several small matrices.
Assignments assign_owners(Communicator& group, std::span<const Holding> holdings, bool batches);

}  // namespace halfstep::muon
