// For builds without the CUDA back end.
#include "support/target.h"

namespace halfstep::test {

std::vector<Target> cuda_targets() { return {}; }

}  // namespace halfstep::test
