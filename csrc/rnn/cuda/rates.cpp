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
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, false, {0.1, 0.05, 0.2, 0.05, 0.1, 0.4, 0.3, 0.3}},
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, true, {0.1, 0.05, 0.2, 0.05, 0.1, 1, 0.3, 0.3}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, false, {0.1, 0.05, 0.2, 0.05, 0.1, 0.4, 0.3, 0.3}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, true, {0.1, 0.05, 0.2, 0.05, 0.1, 1, 0.3, 0.3}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, false, {0.1, 0.05, 0.2, 0.05, 0.1, 0.4, 0.3, 0.3}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, true, {0.1, 0.05, 0.2, 0.05, 0.1, 1, 0.3, 0.3}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, false, {0.1, 0.05, 0.2, 0.05, 0.1, 0.4, 0.3, 0.3}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, true, {0.1, 0.05, 0.2, 0.05, 0.1, 1, 0.3, 0.3}},
    {Tier::kBasic, Path::kGrid, Pass::kForward, false, false, {0.266, 0.179, 0.087, 0.498, 0.232, 0.294, 0, 0.966, 0.0558, 0.466}},
    {Tier::kBasic, Path::kGrid, Pass::kBackward, false, false, {0.714, 0.278, 0.681, 0.299, 0.228, 0.167, 0.0573, 0.154, 0, 0.531}},
    {Tier::kBasic, Path::kStepwise, Pass::kForward, false, false, {4.18, 0.658, 9.31, 5.45}},
    {Tier::kBasic, Path::kStepwise, Pass::kBackward, false, false, {5.25, 0.907, 6.89, 5.55}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, false, {0.113, 0.252, 0.181, 0.355, 0.47, 0.258, 0, 0.664, 0.0275, 0.38}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, false, {0, 1.75, 1.57, 0.00755, 0.121, 0, 0.0855, 0, 0, 0.151}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, false, {0.741, 0.274, 0.428, 0.3, 0.255, 0.0335, 0.0436, 0.275, 0, 0.304}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, false, {4.17, 0.659, 9.32, 5.46}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, false, {5.23, 0.919, 6.91, 5.52}},
    {Tier::kHopper, Path::kBulk, Pass::kForward, false, false, {0.542, 1.04, 1.18, 0.209}},
    {Tier::kHopper, Path::kBulk, Pass::kBackward, false, false, {2.13, 1.29, 1.29, 0.412}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, false, {0.0473, 0.471, 0.545, 0.175}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, false, {0, 0.439, 0.535, 0.23}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, false, {0.139, 0.248, 0.131, 0.359, 0.455, 0.27, 0, 0.692, 0.0153, 0.404}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, false, {0, 1.61, 2.29, 0, 0.143, 0, 0.0865, 0, 0, 0.0602}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, false, {0.795, 0.245, 0.321, 0.326, 0.26, 0.053, 0.019, 0.305, 0, 0.313}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, false, {4.25, 0.603, 9.18, 5.74}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, false, {5.59, 0.861, 5.87, 6.26}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, true, {0.113, 0.252, 0.181, 0.355, 0.47, 0.258, 0, 0.664, 0.0275, 0.38}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, true, {0, 1.75, 1.57, 0.00755, 0.121, 0, 0.0855, 0, 0, 0.151}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, true, {0.741, 0.274, 0.428, 0.3, 0.255, 0.0335, 0.0436, 0.275, 0, 0.304}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, true, {4.17, 0.659, 9.32, 5.46}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, true, {5.23, 0.919, 6.91, 5.52}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, true, {0.0473, 0.471, 0.545, 0.175}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, true, {0, 0.439, 0.535, 0.23}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, true, {0.139, 0.248, 0.131, 0.359, 0.455, 0.27, 0, 0.692, 0.0153, 0.404}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, true, {0, 1.61, 2.29, 0, 0.143, 0, 0.0865, 0, 0, 0.0602}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, true, {0.795, 0.245, 0.321, 0.326, 0.26, 0.053, 0.019, 0.305, 0, 0.313}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, true, {4.25, 0.603, 9.18, 5.74}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, true, {5.59, 0.861, 5.87, 6.26}},
    {Tier::kHopper, Path::kTiled, Pass::kForward, false, false, {3, 0.5, 0.4, 2, 1.5, 0.6, 0.1, 1.5, 0.5, 0.3}},
    {Tier::kHopper, Path::kTiled, Pass::kBackward, false, false, {3, 0.5, 0.4, 2, 1.5, 0.6, 0.1, 1.5, 0.5, 0.3}},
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
