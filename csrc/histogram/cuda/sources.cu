#include "histogram/cuda/sources.h"

#include "histogram/cuda/block.cuh"
#include "histogram/sources.h"

namespace highway_ext::histogram::cuda {
namespace {

constexpr int kThreads = 256;

// A thread takes one sample at a time, since its two searches cost far more than its load.
__global__ void __launch_bounds__(kThreads)
    histogram_match_from_source(const HIGHWAY_GRID_CONSTANT MatchArgs args) {
  const Samples& input = args.input;
  const int64_t items = input.rows * input.count;
  for (int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x; item < items;
       item += int64_t{gridDim.x} * kThreads) {
    const int64_t row = item / input.count, position = item - row * input.count;
    const auto sample = RowReader<double>(input, row).read<1>(position, 1, input.count);
    double result = sample.values[0];
    if (args.refuses_nan) assert_no_nan(result == result, input.first_row + row);
    if (sample.takes_part(0)) {
      const Mapping mapping(args, row);
      assert_has_samples(args, row, !mapping.empty());
      result = finished(args, args.strength_of(row), result, mapping.at(result, 0, 0));
    }
    RowWriter(args, row).write(position, result);
  }
}

}  // namespace

void match_from_source(const MatchArgs& args, const Context& context) {
  const int64_t blocks = ceil_div(args.input.rows * args.input.count, kThreads);
  Launch(std::min(blocks, kMaxBlocks), kThreads, context.stream)
      .run(histogram_match_from_source, args);
}

}  // namespace highway_ext::histogram::cuda
