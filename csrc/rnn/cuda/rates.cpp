// `python -m benchmarks.rnn_rates` fits a tier's lines of this table on the card that it runs on.
#include "rnn/cuda/rates.h"

#include <stdexcept>

namespace highway_ext::rnn::cuda {
namespace {

struct Line {
  Tier tier;
  Path path;
  Pass pass;
  bool is_counted;
  bool is_split;
  Terms rates;
};

// clang-format off
constexpr Line kTable[]{
    {Tier::kBasic, Path::kBlock, Pass::kForward, false, false, {0.1, 0.05, 0.2, 0.05, 0.1, 0.4, 0.3, 0.3}},
    {Tier::kBasic, Path::kBlock, Pass::kBackward, false, false, {0.1, 0.05, 0.2, 0.05, 0.1, 0.4, 0.3, 0.3}},
    {Tier::kBasic, Path::kGrid, Pass::kForward, false, false, {0.266, 0.179, 0.087, 0.498, 0.232, 0.294, 0, 0.966, 0.0558, 0.466}},
    {Tier::kBasic, Path::kGrid, Pass::kBackward, false, false, {0.714, 0.278, 0.681, 0.299, 0.228, 0.167, 0.0573, 0.154, 0, 0.531}},
    {Tier::kBasic, Path::kStepwise, Pass::kForward, false, false, {4.18, 0.658, 9.31, 5.45}},
    {Tier::kBasic, Path::kStepwise, Pass::kBackward, false, false, {5.25, 0.907, 6.89, 5.55}},
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, false, {0.1, 0.05, 0.2, 0.05, 0.1, 0.4, 0.3, 0.3}},
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, true, {0.1, 0.05, 0.2, 0.05, 0.1, 1, 0.3, 0.3}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, false, {0.1, 0.05, 0.2, 0.05, 0.1, 0.4, 0.3, 0.3}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, true, {0.1, 0.05, 0.2, 0.05, 0.1, 1, 0.3, 0.3}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, false, {0.113, 0.252, 0.181, 0.355, 0.47, 0.258, 0, 0.664, 0.0275, 0.38}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, true, {0.113, 0.252, 0.181, 0.355, 0.47, 0.258, 0, 0.664, 0.0275, 0.38}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, false, {0, 1.75, 1.57, 0.00755, 0.121, 0, 0.0855, 0, 0, 0.151}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, true, {0, 1.75, 1.57, 0.00755, 0.121, 0, 0.0855, 0, 0, 0.151}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, false, {0.741, 0.274, 0.428, 0.3, 0.255, 0.0335, 0.0436, 0.275, 0, 0.304}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, true, {0.741, 0.274, 0.428, 0.3, 0.255, 0.0335, 0.0436, 0.275, 0, 0.304}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, false, {4.17, 0.659, 9.32, 5.46}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, true, {4.17, 0.659, 9.32, 5.46}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, false, {5.23, 0.919, 6.91, 5.52}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, true, {5.23, 0.919, 6.91, 5.52}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, false, {0, 0.278, 0.339, 0, 0.125, 0, 0.328, 0.489, 0.192, 0.155}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, true, {0, 0.402, 1.91, 0, 0, 0, 0.496, 1.11, 0, 0.0668}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, false, {0, 0.165, 0.0765, 0, 0.15, 0.229, 0.482, 0.668, 0.114, 0.25}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, true, {0, 0.4, 3.33, 0.29, 0.0568, 0, 0.598, 0.169, 0.0488}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, false, {0, 0.0291, 0.648, 0.0759, 0.233, 0.477, 0.0263, 0, 0.123, 0.15}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, true, {0.331, 0.15, 0.695, 0, 0.198, 0.479, 0.0248, 0.332, 0.105}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, false, {0, 0.143, 0.476, 0, 0.427, 0.437, 0, 0.335, 0.0413}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, true, {0.403, 0, 0.724, 0, 0.294, 0.343, 0, 0.708}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, false, {0, 0.441, 1.03, 0.427, 0.11, 0.231, 0, 0.537, 0.123, 0.351}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, true, {0, 0.494, 1.11, 0.426, 0.11, 0.239, 0, 0.287, 0.257, 0.316}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, false, {0, 1.84, 1.83, 0, 0, 0, 0.0876, 0, 0, 0.161}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, true, {0, 1.73, 1.7, 0.333, 0, 0.0452, 0, 1.24, 0, 0.06}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, false, {0.0423, 0.687, 1.39, 0.289, 0, 0.0634, 0.0975, 0.101, 0, 0.384}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, true, {0.365, 0.592, 1.65, 0.399, 0, 0.631, 0, 0.823, 0, 0.374}},
    {Tier::kHopper, Path::kBulk, Pass::kForward, false, false, {1.02, 0.86, 0.23, 0.0158, 0, 0.0954, 0.428, 0.236, 0.537}},
    {Tier::kHopper, Path::kBulk, Pass::kBackward, false, false, {1.73, 0, 0.473, 0.0906, 0.328, 0.996, 0, 0.573, 0.971}},
    {Tier::kHopper, Path::kTiled, Pass::kForward, false, false, {0, 1.37, 0.79, 0, 1.54, 0, 0.384, 1.45, 0, 2.33, 0, 0.469, 1.62, 0.283}},
    {Tier::kHopper, Path::kTiled, Pass::kBackward, false, false, {0, 1.49, 0.425, 1.33, 0.998, 0, 1.13, 0.931, 1.86, 0, 0, 0.67, 0.429, 0.326}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, false, {4.25, 0.603, 9.18, 5.74}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, true, {4.25, 0.603, 9.18, 5.74}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, false, {5.59, 0.861, 5.87, 6.26}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, true, {5.59, 0.861, 5.87, 6.26}},
};
// clang-format on

}  // namespace

const Terms& rates_of(Tier tier, const Plan& plan, Pass pass) {
  for (const Line& line : kTable) {
    if (line.tier == tier && line.path == plan.path && line.pass == pass &&
        line.is_counted == plan.is_counted() && line.is_split == plan.is_split)
      return line.rates;
  }
  throw std::logic_error("highway_ext: the table of rates has no line for this tier and path");
}

}  // namespace highway_ext::rnn::cuda
