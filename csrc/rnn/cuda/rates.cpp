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
    {Tier::kHopper, Path::kRow, Pass::kForward, false, false, {0.15, 0, 0.01, 0.04, 0.06}},
    {Tier::kHopper, Path::kRow, Pass::kBackward, false, false, {0.15, 0, 0.01, 0.04, 0.06}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, false, {0, 0.296, 0, 0, 0.0614, 0.184, 0.372, 0.261, 0.146, 0.147}},
    {Tier::kHopper, Path::kBlock, Pass::kForward, false, true, {0, 0.41, 0.154, 0.026, 0.066, 0, 0.932, 0, 0.2}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, false, {0, 0.133, 0, 0, 0.132, 0.26, 0.471, 0.572, 0.0925, 0.172}},
    {Tier::kHopper, Path::kBlock, Pass::kBackward, false, true, {0, 0.219, 3.2, 0.0533, 0.211, 0.319, 0.393}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, false, {0, 0, 0.507, 0.0191, 0.46, 0.424, 0, 0.111, 0.106, 0.224, 0.0354, 0.0658}},
    {Tier::kHopper, Path::kCluster, Pass::kForward, false, true, {0.01, 0.561, 0.275, 0.122, 0.178, 0.149, 0.129, 0, 0, 0.143, 0.49, 0.34}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, false, {0, 0.236, 0.616, 0, 0.31, 0.332, 0, 0.168, 0.0494, 0.0657, 0.0492, 0.223}},
    {Tier::kHopper, Path::kCluster, Pass::kBackward, false, true, {0.246, 0.105, 0.791, 0, 0.335, 0, 0, 0.317, 0, 0, 0.624, 0.265}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, false, {0.335, 0, 0.972, 0.516, 0.171, 0.298, 0, 0.627, 0.0942, 0.364, 0.0589}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, false, true, {0.347, 0, 0.923, 0.549, 0.229, 0.279, 0, 0.547, 0.216, 0.276, 0.0617}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, false, {0, 1.82, 1.75, 0, 0, 0, 0.0946, 0, 0, 0.153}},
    {Tier::kHopper, Path::kGrid, Pass::kForward, true, true, {0, 1.72, 2.09, 0.191, 0, 0, 0, 0.922, 0, 0.0886}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, false, {0.0286, 0.723, 1.42, 0.332, 0, 0.0547, 0.0449, 0.149, 0, 0.355, 0, 0.0156}},
    {Tier::kHopper, Path::kGrid, Pass::kBackward, false, true, {0, 0.641, 2.28, 0.357, 0.0189, 0.408, 0, 0.688, 0, 0.325, 0, 0.0351}},
    {Tier::kHopper, Path::kBulk, Pass::kForward, false, false, {0.923, 0.757, 0.113, 0.0614, 0, 0.141, 0.505, 0.123, 0, 1.46}},
    {Tier::kHopper, Path::kBulk, Pass::kBackward, false, false, {1.45, 0, 0.659, 0.062, 0.273, 1.28, 0, 0.296, 0, 3.18}},
    {Tier::kHopper, Path::kTiled, Pass::kForward, false, false, {0, 1.27, 0.329, 0.343, 1.05, 0.32, 0.0574, 0.446, 0, 1.77, 0, 0.56, 0, 0.235, 1.97, 0, 0.0451, 1.01}},
    {Tier::kHopper, Path::kTiled, Pass::kBackward, false, false, {0, 1.45, 0.0544, 1.44, 0.689, 0, 0.744, 0.145, 2.07, 0, 0, 0.277, 0.314, 0.124, 1.51, 0.411, 0, 1.09}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, false, {6.09, 0.686, 12.9, 4.69, 1.48}},
    {Tier::kHopper, Path::kStepwise, Pass::kForward, false, true, {10.1, 0, 7.18, 15.2, 3.72}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, false, {8.93, 0.561, 15.4, 4.78, 1.27}},
    {Tier::kHopper, Path::kStepwise, Pass::kBackward, false, true, {9.61, 0.393, 20.6, 12.8, 1.57}},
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
