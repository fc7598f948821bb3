// The one kernel that does all of a pass's small jobs, for every layer of a stack at once.
//
// A launch costs the host more than most of these jobs cost the card. So the jobs travel in the
// kernel's parameters, and each gets a run of blocks.
#include "rnn/cuda/staging.h"

#include "common/cuda/launch.cuh"
#include "rnn/cuda/packing.cuh"

namespace highway_ext::rnn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostJobs = 44;  // that fit in 4 KB of parameters
// A thread sums kSumUnits adjacent columns, and a block is kSumThreads threads wide.
constexpr int kSumUnits = 4, kSumThreads = 8;

enum class Kind : uint8_t { kCopy, kSums, kPacking, kTiling };

struct Jobs {
  union Job {
    Copy copy;
    BiasSums sums;
    Packing packing;
    Tiling tiling;
  };

  Job jobs[kMostJobs];
  uint32_t ends[kMostJobs];  // of each job's blocks
  Kind kinds[kMostJobs];
};
static_assert(sizeof(Jobs) <= 4096);

template <typename T>
__device__ void run(const Copy& job, uint64_t index) {
  const uint32_t line_runs = ceil_div(job.columns, kCopied);
  const uint64_t line = index / line_runs, plane = line / job.rows;
  if (plane >= job.planes) return;
  const int row = line - plane * job.rows, column = (index - line * line_runs) * kCopied;
  AccType<T> values[kCopied] = {};
  if (row < job.from_rows && (job.lengths == nullptr || int64_t(plane) < job.lengths[row])) {
    const uint64_t turned = plane + job.rotation;
    const int64_t first =
        (turned < job.planes ? turned : turned - job.planes) * job.from_strides[0] +
        row * job.from_strides[1] + column * job.from_strides[2];
    with_typed<T>(job.from, job.from_dtype, [&](const auto* from) {
      read_run(from + first, job.from_strides[2], job.from_columns - column, values);
    });
  }
  with_typed<T>(job.to, job.to_dtype, [&](auto* to) {
    write_run(to + line * job.to_stride + column, job.columns - column, values);
  });
}

// The order of the additions is fixed.
template <typename T>
__device__ void run(const BiasSums& job, uint32_t block) {
  constexpr int kColumns = kSumUnits * kSumThreads, kLanes = kThreads / kSumThreads;
  __shared__ AccType<T> partials[kLanes][kColumns + 1];
  const int64_t width = int64_t{job.cell.blocks} * job.padded;
  const int lane = threadIdx.x / kSumThreads, own = threadIdx.x % kSumThreads * kSumUnits;
  AccType<T> sums[kSumUnits] = {};
  with_typed<T>(job.terms, job.terms_dtype, [&](const auto* terms) {
    using Terms = Vector<std::decay_t<decltype(*terms)>, kSumUnits>;
    if (block * kColumns + own >= width) return;
    terms += block * kColumns + own;
#pragma unroll 8
    for (int64_t row = lane; row < job.rows; row += kLanes) {
      const Terms loaded = *reinterpret_cast<const Terms*>(terms + row * width);
#pragma unroll
      for (int i = 0; i < kSumUnits; ++i) sums[i] += to_acc(loaded[i]);
    }
  });
#pragma unroll
  for (int i = 0; i < kSumUnits; ++i) partials[lane][own + i] = sums[i];
  __syncthreads();

  const int column = block * kColumns + threadIdx.x;
  const int cell_block = column / job.padded, unit = column % job.padded;
  if (threadIdx.x >= kColumns || column >= width || unit >= job.hidden) return;
  AccType<T> total = 0;
#pragma unroll 8
  for (int i = 0; i < kLanes; ++i) total += partials[i][threadIdx.x];
  const auto store = [&](void* bias, Dtype dtype, int index) {
    if (bias == nullptr) return;
    with_typed<T>(bias, dtype, [&](auto* to) {
      to[index * job.hidden + unit] =
          from_acc<std::decay_t<decltype(*to)>>(to_acc(from_acc<T>(total)));
    });
  };
  const int projection = cell_block - job.cell.first_projection();
  if (projection >= 0) store(job.grad_bias_ih, job.ih_dtype, projection);
  if (cell_block < job.cell.gates)
    store(job.grad_bias_hh, job.hh_dtype, job.cell.gate_of(cell_block));
}

template <typename T>
__global__ void __launch_bounds__(kThreads) rnn_stage(const HIGHWAY_GRID_CONSTANT Jobs jobs) {
  ptx::griddepcontrol_launch_and_wait();  // The product that follows can set itself up meanwhile.
  const int index = first_where(0, kMostJobs - 1, [&](int i) { return blockIdx.x < jobs.ends[i]; });
  const uint32_t block = blockIdx.x - (index > 0 ? jobs.ends[index - 1] : 0);
  const Jobs::Job& job = jobs.jobs[index];
  if (jobs.kinds[index] == Kind::kCopy) {
    run<T>(job.copy, uint64_t{block} * kThreads + threadIdx.x);
  } else if (jobs.kinds[index] == Kind::kSums) {
    run<T>(job.sums, block);
  } else if (jobs.kinds[index] == Kind::kPacking) {
    if constexpr (kHasMma<T>) run<T>(job.packing, block * kThreads + threadIdx.x);
  } else if constexpr (HIGHWAY_HAS_HOPPER && kHasMma<T>) {
    run<T>(job.tiling, block * kThreads + threadIdx.x);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) rnn_drop(Dropout job) {
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint32_t line_runs = ceil_div(job.to.columns, kCopied);
  const uint64_t token = index / line_runs;
  if (token >= job.to.rows) return;
  const int64_t column = (index - token * line_runs) * kCopied, count = job.to.columns - column;
  const uint32_t step = static_cast<uint32_t>(token) / job.batch;
  const auto* keep = reinterpret_cast<const uint8_t*>(job.keep) + step * job.keep_strides[0] +
                     (token - uint64_t{step} * job.batch) * job.keep_strides[1] +
                     column * job.keep_strides[2];
  AccType<T> values[kCopied] = {};
  read_run(static_cast<const T*>(job.from.data) + token * job.from.row_stride +
               column * job.from.column_stride,
           job.from.column_stride, count, values);
  const auto scale = static_cast<AccType<T>>(job.scale);
#pragma unroll
  for (int i = 0; i < kCopied; ++i) {
    if (i < count) values[i] *= keep[i * job.keep_strides[2]] != 0 ? scale : 0;
  }
  write_run(static_cast<T*>(job.to.data) + token * job.to.row_stride + column, count, values);
}

// Gathers jobs into launches.
class Batcher {
 public:
  Batcher(Dtype dtype, cudaStream_t stream) : dtype_(dtype), stream_(stream) {}

  // Returns the place for a job of this many threads.
  Jobs::Job& add(Kind kind, int64_t threads) {
    const int64_t blocks = ceil_div(threads, kThreads);
    if (count_ == kMostJobs || blocks_ + blocks > INT32_MAX) launch();
    jobs_.kinds[count_] = kind;
    jobs_.ends[count_] = blocks_ += blocks;
    return jobs_.jobs[count_++];
  }

  void launch() {
    std::fill(jobs_.ends + count_, jobs_.ends + kMostJobs, UINT32_MAX);
    dispatch_dtype(dtype_, [&](auto element) {
      if (blocks_ > 0) Launch(blocks_, kThreads, stream_).run(rnn_stage<decltype(element)>, jobs_);
    });
    count_ = 0, blocks_ = 0;
  }

 private:
  Dtype dtype_;
  cudaStream_t stream_;
  Jobs jobs_{};
  int count_ = 0;
  int64_t blocks_ = 0;
};

}  // namespace

void stage(const Staging& staging, const WeightJobs& weights, Dtype dtype, cudaStream_t stream) {
  Batcher batcher(dtype, stream);
  // These have the longest blocks, so they start first.
  for (const BiasSums& job : staging.sums) {
    const int64_t blocks = ceil_div(int64_t{job.cell.blocks} * job.padded, kSumUnits * kSumThreads);
    batcher.add(Kind::kSums, blocks * kThreads).sums = job;
  }
  for (const Packing& job : weights.packings) {
    const int64_t lanes = int64_t{job.shape.height} * job.shape.slices * kWarpSize;
    batcher.add(Kind::kPacking, lanes + job.zeroed_vectors).packing = job;
  }
  for (const Tiling& job : weights.tilings)
    batcher.add(Kind::kTiling, threads_of(job)).tiling = job;
  for (const Copy& job : staging.copies) {
    const int64_t runs = int64_t{job.planes} * job.rows * ceil_div(job.columns, kCopied);
    batcher.add(Kind::kCopy, runs).copy = job;
  }
  batcher.launch();
}

void drop(const Dropout& job, cudaStream_t stream) {
  dispatch_dtype(job.to.dtype, [&](auto element) {
    Launch(ceil_div(job.to.rows * ceil_div(job.to.columns, kCopied), kThreads), kThreads, stream)
        .run(rnn_drop<decltype(element)>, job);
  });
}

}  // namespace highway_ext::rnn::cuda
