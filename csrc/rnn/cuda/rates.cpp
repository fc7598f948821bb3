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
    {Tier::kBasic, Path::kRow, Pass::kForward, false, false, {0.15, 0, 0.01, 0.04, 0.06}},
    {Tier::kBasic, Path::kRow, Pass::kBackward, false, false, {0.15, 0, 0.01, 0.04, 0.06}},
    {Tier::kBasic, Path::kBlock, Pass::kForward, false, false, {0, 0.315, 0.307, 0, 0.0638, 0.351, 0.24, 0.0891, 0, 0.135}},
    {Tier::kBasic, Path::kBlock, Pass::kBackward, false, false, {0, 0.213, 0.0691, 0, 0.0756, 0.467, 0.63, 0.746, 0, 0.188}},
    {Tier::kBasic, Path::kGrid, Pass::kForward, false, false, {0.118, 0, 0.385, 0.513, 0.378, 0.31, 0, 1.06, 0.0485, 0.348, 0.0768, 0.0482}},
    {Tier::kBasic, Path::kGrid, Pass::kBackward, false, false, {0.0408, 0.707, 1.19, 0.287, 0, 0.0574, 0.0158, 0.4, 0, 0.306, 0, 0.0238}},
    {Tier::kBasic, Path::kStepwise, Pass::kForward, false, false, {6.97, 0.601, 13.6, 4.03, 1.66}},
    {Tier::kBasic, Path::kStepwise, Pass::kBackward, false, false, {18.6, 0, 12, 3.27, 2.27}},
    {Tier::kAmpere, Path::kRow, Pass::kForward, false, false, {0.15, 0, 0.01, 0.04, 0.06}},
    {Tier::kAmpere, Path::kRow, Pass::kBackward, false, false, {0.15, 0, 0.01, 0.04, 0.06}},
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, false, {0, 0.296, 0.0914, 0, 0.0657, 0.18, 0.332, 0.228, 0, 0.149}},
    {Tier::kAmpere, Path::kBlock, Pass::kForward, false, true, {0, 0.421, 0.0425, 0.0314, 0.0585, 0, 0.961, 0, 0.206}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, false, {0, 0.165, 0.598, 0.00646, 0.12, 0.111, 0.621, 0.515, 0, 0.125}},
    {Tier::kAmpere, Path::kBlock, Pass::kBackward, false, true, {0, 0.298, 2.91, 0.0693, 0.132, 0.515, 0.394}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, false, {0.272, 0, 0.976, 0.514, 0.214, 0.305, 0, 0.679, 0.098, 0.375, 0.0528}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, false, true, {0.357, 0, 0.996, 0.531, 0.219, 0.299, 0, 0.476, 0.245, 0.305, 0.0642}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, false, {0, 1.89, 1.42, 0, 0, 0, 0.0898, 0, 0, 0.16}},
    {Tier::kAmpere, Path::kGrid, Pass::kForward, true, true, {0, 1.65, 2.09, 0.201, 0, 0, 0, 0.944, 0, 0.0556}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, false, {0.0153, 0.643, 1.16, 0.279, 0, 0.0183, 0.0509, 0.182, 0, 0.294, 0, 0.00808}},
    {Tier::kAmpere, Path::kGrid, Pass::kBackward, false, true, {0, 0.617, 2.09, 0.344, 0.015, 0.399, 0, 0.64, 0.00374, 0.34, 0, 0.0299}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, false, {6.48, 0.678, 12.7, 3.61, 1.33}},
    {Tier::kAmpere, Path::kStepwise, Pass::kForward, false, true, {13.7, 1.25, 15.6, 52.5}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, false, {19.7, 0, 11.6, 3.26, 2.24}},
    {Tier::kAmpere, Path::kStepwise, Pass::kBackward, false, true, {20.2, 0.839, 15, 50.3}},
    {Tier::kHopper, Path::kRow, Pass::kForward, false, false, {0.217, 0.00908, 0, 0.00643, 0.0723, 0, 0.037}},
    {Tier::kHopper, Path::kRow, Pass::kBackward, false, false, {0.219, 0, 0, 0.0135, 0.117, 0, 0.0145}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, false, {0.00422, 0.276, 0.315, 0, 0.08, 0.0973, 0.392, 0.139, 0, 0.117}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, true, {0, 0.44, 0, 0.0587, 0.0373, 0, 1.04, 0.186, 0.086, 0.154}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, false, {0, 0.191, 0.349, 0, 0.108, 0.237, 0.623, 0.634, 0, 0.134}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, true, {0, 0.333, 2.49, 0, 0.109, 0.871, 0.344, 0.184}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, false, {0, 0.17, 0.269, 0, 0.497, 0.377, 0, 0.101, 0.104, 0.173, 0.0595, 0.0752}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, true, {0, 0.658, 0.243, 0.0809, 0.171, 0.171, 0.127, 0, 0.0224, 0.158, 0.464, 0.335}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, false, {0, 0.473, 0.293, 0, 0, 0.326, 0.13, 0.037, 0.0146, 0, 0.0956, 0.184}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, true, {0.29, 0.0923, 0.801, 0, 0.313, 0, 0, 0.383, 0, 0, 0.549, 0.313}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, false, {0, 0.125, 1.16, 0.443, 0.154, 0.291, 0, 0.339, 0.163, 0.296, 0.0195, 0.00683, 0.169, 0.0797}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, true, {0, 0.0639, 1.2, 0.57, 0.251, 0.337, 0, 0.417, 0.202, 0.263, 0.0868, 0, 0.361}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, false, {0, 1.19, 1.47, 0, 0.126, 0, 0.0933, 0, 0, 0.113, 0, 0, 0.517}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, true, {1.22, 0, 1.76, 0.359, 0.072, 0, 0, 0.899, 0, 0.066, 0, 0.00476, 0.397}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, false, {0, 0.55, 0.934, 0.317, 0.0526, 0.0291, 0.0567, 0.101, 0, 0.329, 0.00744, 0.021, 0.295}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, true, {0, 0.273, 1.62, 0.296, 0.15, 0.358, 0, 0.525, 0.0026, 0.332, 0, 0.0561, 0.698}},
    {Tier::kHopper, Path::kBulk, Pass::kForward, false, false, {0.951, 0.9, 0.279, 0, 0, 0.0243, 0.339, 0.278, 0, 1.55}},
    {Tier::kHopper, Path::kBulk, Pass::kBackward, false, false, {1.27, 0.0214, 0.639, 0.199, 0.429, 1.31, 0.123, 0, 0.372, 1.37}},
    {Tier::kHopper, Path::kTiled, Pass::kForward, false, false, {0, 1.46, 0.347, 0, 1.39, 0.252, 0.116, 0.926, 0, 1.43, 0, 1.47, 0, 0.115, 0.901, 0, 0.0259, 0.329}},
    {Tier::kHopper, Path::kTiled, Pass::kBackward, false, false, {1.06, 0.633, 0.0794, 1.38, 0.578, 0, 0.799, 0.105, 1.96, 0, 0, 0.621, 0.415, 0.0651, 1.39, 0.0203, 0.00521, 0.712}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, false, {5.53, 0.404, 14.1, 3.64, 2.47}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, true, {10.2, 0, 6.83, 15.5, 3.73}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, false, {7.37, 0.126, 15.6, 2.93, 2.26}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, true, {9.3, 0.424, 20.2, 12.6, 1.52}},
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
