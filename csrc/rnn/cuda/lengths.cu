// The kernel that checks lengths, and converts them to int32.
#include "common/cuda/assert.cuh"
#include "common/cuda/launch.cuh"
#include "rnn/cuda/launchers.h"

namespace highway_ext::rnn::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) rnn_narrow_lengths(LengthsCopy args) {
  const int64_t row = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (row >= args.batch) return;
  const double length = args.lengths[row];
  HIGHWAY_DEVICE_CHECK(length >= 0 && length <= args.steps && length == trunc(length),
                       "lengths must be whole numbers from 0 to the input's steps",
                       "HighwayLSTM: lengths[%ld] is %.17g, and the input has %ld steps\n", row,
                       length, args.steps);
  args.narrowed[row] = static_cast<int32_t>(length);
}

}  // namespace

void narrow_lengths(const LengthsCopy& args, cudaStream_t stream) {
  if (args.batch == 0) return;
  Launch(ceil_div(args.batch, kThreads), kThreads, stream).run(rnn_narrow_lengths, args);
}

}  // namespace highway_ext::rnn::cuda
