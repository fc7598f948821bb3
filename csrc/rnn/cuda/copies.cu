// The kernels that pad a layer's tensors, and that check its lengths and convert them to int32.
#include "common/cuda/assert.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/numeric.cuh"
#include "rnn/cuda/launchers.h"

namespace highway_ext::rnn::cuda {
namespace {

constexpr int kThreads = 256;

// A thread writes one vector.
template <typename T>
__global__ void __launch_bounds__(kThreads) lstm_copy_padded(PaddedCopy args) {
  using Chunk = Vector<T, kFeatureAlignment>;
  const int64_t chunk = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t line = chunk / (args.columns / kFeatureAlignment), step = line / args.rows;
  if (step >= args.steps) return;
  const int64_t row = line - step * args.rows,
                column = chunk * kFeatureAlignment - line * args.columns;

  Chunk values{};
  if (row < args.source_rows && (args.lengths == nullptr || step < args.lengths[row])) {
    const T* from = static_cast<const T*>(args.source) + step * args.step_stride +
                    row * args.row_stride + column * args.column_stride;
    if (args.column_stride == 1 && column + kFeatureAlignment <= args.source_columns &&
        reinterpret_cast<uintptr_t>(from) % alignof(Chunk) == 0) {
      values = *reinterpret_cast<const Chunk*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kFeatureAlignment; ++i) {
        if (column + i < args.source_columns) values[i] = from[i * args.column_stride];
      }
    }
  }
  static_cast<Chunk*>(args.copy)[chunk] = values;
}

__global__ void __launch_bounds__(kThreads) lstm_narrow_lengths(LengthsCopy args) {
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
  Launch(ceil_div(args.batch, kThreads), kThreads, stream).run(lstm_narrow_lengths, args);
}

void copy_padded(const PaddedCopy& args, cudaStream_t stream) {
  const int64_t chunks = args.steps * args.rows * (args.columns / kFeatureAlignment);
  if (chunks == 0) return;
  dispatch_dtype(args.dtype, [&](auto element) {
    Launch(ceil_div(chunks, kThreads), kThreads, stream)
        .run(lstm_copy_padded<decltype(element)>, args);
  });
}

}  // namespace highway_ext::rnn::cuda
