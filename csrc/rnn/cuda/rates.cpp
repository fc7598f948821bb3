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
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, false, {0, 0.249, 0, 0, 0.0801, 0.144, 0.361, 0.279, 0.15, 0.168}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, true, {0, 0.469, 0, 0.0485, 0.0472, 0, 1.03, 0.142, 0.18, 0.0149}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, false, {0, 0.137, 0, 0.00389, 0.154, 0.274, 0.533, 0.65, 0.12, 0.219}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, true, {0, 0.226, 3.27, 0.0483, 0.226, 0.422, 0.444}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, false, {0.0384, 0, 0.411, 0.0157, 0.486, 0.4, 0.000242, 0.0808, 0.104, 0.223, 0.0563, 0.0641}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, true, {0.0102, 0.535, 0.338, 0.123, 0.188, 0.229, 0.102, 0, 0, 0.144, 0.455, 0.332}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, false, {0, 0.18, 0.623, 0, 0.325, 0.348, 0, 0.103, 0.0539, 0.1, 0.0649, 0.183}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, true, {0.272, 0.114, 0.759, 0, 0.351, 0, 0, 0.208, 0, 0.0419, 0.704, 0.279}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, false, {0.35, 0, 0.924, 0.494, 0.157, 0.28, 0, 0.55, 0.105, 0.372, 0.0569}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, true, {0.382, 0, 0.981, 0.503, 0.179, 0.256, 0, 0.367, 0.255, 0.272, 0.0621}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, false, {0, 1.8, 1.68, 0, 0, 0, 0.0909, 0, 0, 0.161}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, true, {0, 1.79, 1.88, 0.125, 0, 0, 0.00847, 0.815, 0.00345, 0.134}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, false, {0.0382, 0.723, 1.43, 0.311, 0, 0.0212, 0.077, 0.0828, 0, 0.369, 0, 0.0196}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, true, {0.000448, 0.723, 2.18, 0.33, 0, 0.389, 0, 0.667, 0, 0.332, 0, 0.0402}},
    {Tier::kHopper, Path::kBulk, Pass::kForward, false, false, {1.05, 0.84, 0.0546, 0.0344, 0, 0.00533, 0.538, 0.191, 0, 1.47}},
    {Tier::kHopper, Path::kBulk, Pass::kBackward, false, false, {1.35, 0.0615, 0.712, 0.037, 0.406, 1.28, 0, 0.288, 0, 3.21}},
    {Tier::kHopper, Path::kTiled, Pass::kForward, false, false, {0, 1.35, 0.323, 0.413, 1.04, 0.309, 0.0558, 0.529, 0, 1.8, 0, 0.581, 0, 0.25, 1.8, 0, 0.0257, 0.998}},
    {Tier::kHopper, Path::kTiled, Pass::kBackward, false, false, {0, 1.6, 0.0376, 1.51, 0.852, 0, 0.738, 0.134, 2.17, 0, 0, 0.294, 0.321, 0.118, 1.52, 0.459, 0, 1.13}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, false, {6.59, 0.649, 11.5, 5.03, 1.35}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, true, {10.4, 0, 6.59, 15.8, 3.88}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, false, {10.3, 0.473, 13.5, 5.33, 1.37}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, true, {9.66, 0.44, 19.8, 13, 1.49}},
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
