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
    {Tier::kBasic, Path::kRow, Pass::kForward, false, false, {0.224, 0.000667, 0, 0.00878, 0.0783, 0, 0.0339}},
    {Tier::kBasic, Path::kRow, Pass::kBackward, false, false, {0.219, 0, 0, 0.0152, 0.105, 0, 0.0185}},
    {Tier::kBasic, Path::kBlock, Pass::kForward, false, false, {0, 0.323, 0.37, 0.0508, 0.0409, 0.261, 0.329, 0.0622, 0, 0.0679}},
    {Tier::kBasic, Path::kBlock, Pass::kBackward, false, false, {0, 0.32, 0, 0, 0.0094, 0.531, 0.587, 0.839, 0, 0.0913}},
    {Tier::kBasic, Path::kGrid, Pass::kForward, false, false, {0, 0, 0.704, 0.432, 0.244, 0.243, 0, 0.643, 0.152, 0.278, 0, 0.0794, 0.181, 0.357}},
    {Tier::kBasic, Path::kGrid, Pass::kBackward, false, false, {0, 0.557, 0.732, 0.297, 0.0474, 0.0601, 0.00765, 0.405, 0, 0.281, 0.0136, 0.021, 0.215}},
    {Tier::kBasic, Path::kStepwise, Pass::kForward, false, false, {6.48, 0.572, 11.8, 4.05, 1.58}},
    {Tier::kBasic, Path::kStepwise, Pass::kBackward, false, false, {18.4, 0, 10.3, 4.43, 2.1}},
    {Tier::kAmpere, Path::kRow, Pass::kForward, false, false, {0.216, 0.00136, 0.0101, 0, 0.0762, 9.67e-05, 0.0474}},
    {Tier::kAmpere, Path::kRow, Pass::kBackward, false, false, {0.223, 0.00703, 0, 0.0078, 0.095, 0, 0.0261}},
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, false, {0, 0.307, 0.277, 0.0304, 0.054, 0.12, 0.412, 0.144, 0, 0.11}},
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, true, {0, 0.283, 1.28, 0.168, 0.142, 0, 0.384, 0.13, 0.00588}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, false, {0, 0.264, 0.195, 0.00881, 0.0277, 0.336, 0.617, 0.797, 0, 0.118}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, true, {0, 0.322, 2.48, 0, 0.00909, 0.939, 0.402, 0.918}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, false, {0.0604, 0, 1.04, 0.409, 0.196, 0.27, 0, 0.403, 0.146, 0.236, 0, 0.00776, 0.148, 0.284}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, true, {0, 0, 1.02, 0.547, 0.216, 0.257, 0, 0.65, 0.247, 0.239, 0, 0, 0.238, 0.434}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, false, {0, 1.25, 1.21, 0, 0.268, 0, 0.107, 0, 0, 0.138, 0, 0, 0.453}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, true, {1.39, 0, 1.66, 0.259, 0.0778, 0, 0, 0.569, 0, 0.103, 0, 0.0401, 0.354}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, false, {0, 0.577, 0.93, 0.326, 0.0444, 0.024, 0.0523, 0.246, 0, 0.301, 0, 0.00365, 0.174}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, true, {0, 0.461, 1.94, 0.347, 0.0736, 0.287, 0, 0.648, 0, 0.343, 0, 0.0471, 0.106}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, false, {6.46, 0.614, 11.8, 4.03, 1.49}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, true, {12.9, 1.29, 14.5, 53}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, false, {17.2, 0, 10.6, 4.33, 2.16}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, true, {19.7, 0.878, 15, 50.1}},
    {Tier::kHopper, Path::kRow, Pass::kForward, false, false, {0.21, 0.00988, 0.0104, 0, 0.0726, 0, 0.0513}},
    {Tier::kHopper, Path::kRow, Pass::kBackward, false, false, {0.224, 0.0173, 0, 0.00872, 0.0906, 0, 0.0282}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, false, {0, 0.301, 0.188, 0.0428, 0.027, 0.089, 0.502, 0.406, 0.0852, 0.0723}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, true, {0, 0.261, 1.35, 0.152, 0.129, 0, 0.316, 0.111}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, false, {0, 0.22, 0.232, 0.00426, 0.0461, 0.227, 0.485, 1.04, 0.0218, 0.152}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, true, {0, 0.298, 2.61, 0, 0.0413, 0.821, 0.45, 0.893}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, false, {0, 0.0176, 0.53, 0, 0.447, 0.406, 0, 0.158, 0.1, 0.15, 0.0408, 0.0551}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, true, {0, 0.226, 0.943, 0.0329, 0.0328, 0.317, 0.113, 0, 0.0646, 0.216, 0.258, 0.213}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, false, {0, 0.293, 0.53, 0, 0.298, 0.308, 0, 0.211, 0.0167, 0.0198, 0.113, 0.189}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, true, {0.215, 0.0859, 1.01, 0, 0.21, 0, 0, 0.218, 0, 0.0734, 0.637, 0.293}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, false, {0, 0.0698, 1.09, 0.422, 0.16, 0.249, 0, 0.392, 0.131, 0.255, 0, 0.0113, 0.271, 0.281}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, true, {0, 0, 0.983, 0.514, 0.211, 0.242, 0, 0.598, 0.223, 0.208, 0, 0.00859, 0.254, 0.414}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, false, {0, 1.1, 1.47, 0, 0.302, 0, 0.113, 0, 0, 0.0886, 0, 0, 0.536}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, true, {1.37, 0, 1.76, 0.227, 0.0645, 0, 0, 0.546, 0, 0.0739, 0, 0.0445, 0.358}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, false, {0, 0.555, 1.06, 0.338, 0.0446, 0.0741, 0.0355, 0.186, 0, 0.338, 0, 0.0105, 0.219}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, true, {0, 0.472, 2.07, 0.353, 0.0691, 0.291, 0, 0.658, 0, 0.322, 0.000792, 0.0537, 0.0973}},
    {Tier::kHopper, Path::kBulk, Pass::kForward, false, false, {1, 0.882, 0.144, 0.0443, 0, 0.0243, 0.475, 0.169, 0, 1.54}},
    {Tier::kHopper, Path::kBulk, Pass::kBackward, false, false, {1.39, 0, 0.662, 0.111, 0.376, 1.25, 0.00552, 0.246, 0, 2.98}},
    {Tier::kHopper, Path::kTiled, Pass::kForward, false, false, {0, 1.42, 0.245, 0.177, 1.39, 0.373, 0, 0.72, 0, 1.32, 0, 1.07, 0, 0.0561, 0.988, 0, 0.0418, 0.564}},
    {Tier::kHopper, Path::kTiled, Pass::kBackward, false, false, {0.973, 0.739, 0.0381, 1.44, 0.654, 0, 0.648, 0.0773, 1.87, 0, 0, 0.525, 0.288, 0.0386, 1.46, 0.173, 0.0112, 0.854}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, false, {6.1, 0.618, 11.7, 4.88, 1.64}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, true, {10.2, 0, 6.71, 15.5, 3.77}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, false, {9.07, 0.353, 14.9, 5.21, 1.81}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, true, {9.79, 0.342, 19.3, 13.4, 1.69}},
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
