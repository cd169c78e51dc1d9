// halfstep's exceptions. Messages name the parameter or setting, its value and the remedy.
#pragma once

#include <stdexcept>

namespace halfstep {

/// The base of all of halfstep's errors.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad setting, parameter or saved state. Nothing has changed.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// A step that cannot be taken correctly. No weight, moment or step count has changed.
class StepError : public Error {
 public:
  using Error::Error;
};

/// Gradients stay non-finite and a lower loss scale cannot help. The step was skipped.
class NonFiniteError : public Error {
 public:
  using Error::Error;
};

/// A checkpoint cannot be written, is damaged, or does not fit. What was there before is unchanged.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// Another rank died, never arrived, or could not be reached. The communicator is of no more use.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

}  // namespace halfstep
