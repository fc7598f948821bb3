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
    {Tier::kBasic, Path::kBlock, Pass::kForward, false, false, {0, 0.293, 0, 0.00894, 0.0788, 0.35, 0.296, 0.206, 0, 0.225}},
    {Tier::kBasic, Path::kBlock, Pass::kBackward, false, false, {0, 0.199, 0.116, 0.0307, 0.0553, 0.286, 0.69, 0.927, 0, 0.191}},
    {Tier::kBasic, Path::kGrid, Pass::kForward, false, false, {0.15, 0, 0.312, 0.488, 0.363, 0.296, 0, 0.991, 0.0658, 0.377, 0.0712, 0.0452}},
    {Tier::kBasic, Path::kGrid, Pass::kBackward, false, false, {0.00966, 0.683, 1.31, 0.271, 0, 0, 0.0781, 0.286, 0, 0.306, 0, 0.0417}},
    {Tier::kBasic, Path::kStepwise, Pass::kForward, false, false, {6.77, 0.763, 13.4, 4.02, 2.57}},
    {Tier::kBasic, Path::kStepwise, Pass::kBackward, false, false, {16.7, 0, 15.3, 3.55, 3.38}},
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, false, {0, 0.258, 0, 0.0133, 0.104, 0.131, 0.375, 0.254, 0, 0.243}},
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, true, {0, 0.444, 1.69, 0.106, 0.0668, 0.363, 0.228}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, false, {0, 0.161, 0.534, 0.0424, 0.101, 0, 0.696, 0.762, 0, 0.158}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, true, {0, 0.366, 3.09, 0.21, 0.102, 0, 0.678, 0.0844, 0.0234}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, false, {0.287, 0, 0.842, 0.46, 0.195, 0.273, 0, 0.581, 0.111, 0.381, 0.0486}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, true, {0, 0.394, 0.792, 0.463, 0.196, 0.251, 0, 0.422, 0.23, 0.286, 0.0669}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, false, {0, 1.85, 1.48, 0, 0, 0, 0.0706, 0, 0, 0.179}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, true, {0, 1.76, 1.86, 0.241, 0.0113, 0.0339, 0, 0.638, 0.0303, 0.0303, 0, 0.0208}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, false, {0, 0.669, 1.51, 0.27, 0, 0, 0.106, 0.0654, 0, 0.306, 0.00891, 0.0242}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, true, {0.347, 0.533, 1.59, 0.322, 0.0612, 0.492, 0, 0.695, 0, 0.339, 0, 0.00855}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, false, {6.79, 0.773, 13.5, 3.97, 2.54}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, true, {13.2, 1.66, 13.6, 51.9}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, false, {17.7, 0, 14, 3.88, 3.26}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, true, {14.6, 1.35, 30.1, 46.6}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, false, {0, 0.25, 0, 0, 0.124, 0.081, 0.414, 0.295, 0.175, 0.253}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, true, {0, 0.493, 1.56, 0.2, 0, 0.0457, 0.442, 0.141}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, false, {0, 0.126, 0, 0, 0.149, 0.237, 0.501, 0.754, 0.126, 0.246}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, true, {0, 0.246, 2.66, 0.0676, 0.184, 0, 0.841, 0.238, 0.152}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, false, {0.0948, 0, 0.606, 0.0167, 0.27, 0.392, 0.0233, 0, 0.0961, 0.354, 0.0363, 0.112}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, true, {0.392, 0.446, 0, 0.126, 0.15, 0.142, 0.136, 0, 0.00658, 0.317, 0.383, 0.407}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, false, {0, 0.159, 0.666, 0, 0.323, 0.362, 0, 0.0913, 0.0539, 0.0957, 0.0609, 0.189}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, true, {0.246, 0.0742, 0.897, 0, 0.229, 0, 0, 0.128, 0, 0.13, 0.707, 0.33}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, false, {0.349, 0, 0.868, 0.463, 0.149, 0.263, 0, 0.527, 0.109, 0.364, 0.0546}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, true, {0, 0.405, 0.813, 0.441, 0.185, 0.256, 0, 0.422, 0.232, 0.279, 0.0648}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, false, {0, 1.8, 1.9, 0, 0, 0, 0.0788, 0, 0, 0.169}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, true, {0, 1.68, 1.86, 0.225, 0.0616, 0.0253, 0.0274, 0.623, 0.0262, 0.0537, 0, 0.0102}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, false, {0, 0.653, 1.61, 0.271, 0, 0, 0.107, 0.0916, 0, 0.306, 0, 0.0312}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, true, {0.392, 0.511, 1.68, 0.293, 0.0653, 0.476, 0, 0.642, 0, 0.31, 0, 0.0233}},
    {Tier::kHopper, Path::kBulk, Pass::kForward, false, false, {0.839, 0.869, 0.344, 0.00409, 0.216, 0, 0.257, 0.267, 0, 2.05}},
    {Tier::kHopper, Path::kBulk, Pass::kBackward, false, false, {1.54, 0.015, 0.621, 0, 0, 1.33, 0, 0.395, 0, 4.82}},
    {Tier::kHopper, Path::kTiled, Pass::kForward, false, false, {0, 1.32, 0.0529, 1.02, 1.27, 0, 0.234, 0.494, 0, 1.93, 1.42, 1.36, 0.457, 0.239, 2.57}},
    {Tier::kHopper, Path::kTiled, Pass::kBackward, false, false, {0, 0.665, 0.125, 1.99, 0.571, 0, 1.24, 0.532, 2, 0, 0, 1.58, 1.23, 0.484, 1.66}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, false, {5.61, 1.06, 13.6, 4.57, 1.83}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, true, {11, 0, 7.46, 15.6, 4.51}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, false, {7.92, 1.3, 19, 4.11, 0.866}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, true, {9.24, 0.816, 24.2, 12.5, 1.45}},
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
