// The one kernel that does all of a pass's small jobs, for every layer of a stack at once.
//
// A launch costs the host more than most of these jobs cost the card. So the jobs travel in the
// kernel's parameters, and each gets a run of blocks.
#include "rnn/cuda/staging.h"

#include "common/cuda/launch.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostJobs = 44;  // that fit in 4 KB of parameters
constexpr int kChunk = 8;      // elements that a thread copies
// A thread sums kSumUnits adjacent columns, and a block is kSumThreads threads wide.
constexpr int kSumUnits = 4, kSumThreads = 8;

enum class Kind : uint8_t { kCopy, kSums, kPacking };

struct Jobs {
  union Job {
    Copy copy;
    BiasSums sums;
    Packing packing;
  };

  Job jobs[kMostJobs];
  uint32_t ends[kMostJobs];  // of each job's blocks
  Kind kinds[kMostJobs];
};
static_assert(sizeof(Jobs) <= 4096);

// Calls `function` with `data` as a pointer to T, or to float.
template <typename T, typename Function>
__device__ __forceinline__ void with_typed(const void* data, Dtype dtype, Function function) {
  if constexpr (sizeof(T) == 2) {
    if (dtype == Dtype::kFloat32) return function(static_cast<float*>(const_cast<void*>(data)));
  }
  function(static_cast<T*>(const_cast<void*>(data)));
}

template <typename Element>
__device__ bool is_whole_chunk(const Element* first, int64_t count) {
  return count >= kChunk && reinterpret_cast<uintptr_t>(first) % sizeof(uint4) == 0;
}

// Reads at most `count` elements, and leaves the other values as they are.
template <typename Element, typename Acc>
__device__ void read_chunk(const Element* from, int64_t stride, int64_t count,
                           Acc (&values)[kChunk]) {
  if (stride == 1 && is_whole_chunk(from, count)) {
    const auto chunk = *reinterpret_cast<const Vector<Element, kChunk>*>(from);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = to_acc(chunk[i]);
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) values[i] = to_acc(from[i * stride]);
  }
}

template <typename Element, typename Acc>
__device__ void write_chunk(Element* to, int64_t count, const Acc (&values)[kChunk]) {
  Vector<Element, kChunk> chunk;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk[i] = from_acc<Element>(values[i]);
  if (is_whole_chunk(to, count)) {
    *reinterpret_cast<Vector<Element, kChunk>*>(to) = chunk;
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) to[i] = chunk[i];
  }
}

template <typename T>
__device__ void run(const Copy& job, uint64_t chunk) {
  const uint32_t line_chunks = ceil_div(job.columns, kChunk);
  const uint64_t line = chunk / line_chunks, plane = line / job.rows;
  if (plane >= job.planes) return;
  const int row = line - plane * job.rows, column = (chunk - line * line_chunks) * kChunk;
  AccType<T> values[kChunk] = {};
  if (row < job.from_rows && (job.lengths == nullptr || int64_t(plane) < job.lengths[row])) {
    const uint64_t turned = plane + job.rotation;
    const int64_t first =
        (turned < job.planes ? turned : turned - job.planes) * job.from_strides[0] +
        row * job.from_strides[1] + column * job.from_strides[2];
    with_typed<T>(job.from, job.from_dtype, [&](const auto* from) {
      read_chunk(from + first, job.from_strides[2], job.from_columns - column, values);
    });
  }
  with_typed<T>(job.to, job.to_dtype, [&](auto* to) {
    write_chunk(to + line * job.to_stride + column, job.columns - column, values);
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

// Reads a patch of weight_hh, whose top left is at `unit` of the gate that starts at `gate_row`.
template <typename T, int kUnits, int kColumns>
__device__ __forceinline__ void read_patch(const Packing& job, int64_t gate_row, int unit,
                                           int column, float (&patch)[kUnits][kColumns]) {
  with_typed<T>(job.weight_hh, job.dtype, [&](const auto* weights) {
    using Line = Vector<std::decay_t<decltype(*weights)>, kColumns>;
    weights += (gate_row + unit) * job.row_stride + column * job.column_stride;
    const uintptr_t offsets =
        reinterpret_cast<uintptr_t>(weights) | job.row_stride * sizeof(*weights);
    Line lines[kUnits] = {};
    if (unit + kUnits <= job.hidden && column + kColumns <= job.hidden && job.column_stride == 1 &&
        offsets % alignof(Line) == 0) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        lines[i] = *reinterpret_cast<const Line*>(weights + i * job.row_stride);
      }
    } else {
#pragma unroll
      for (int at = 0; at < kUnits * kColumns; ++at) {
        const int i = at / kColumns, j = at % kColumns;
        if (unit + i < job.hidden && column + j < job.hidden) {
          lines[i][j] = weights[i * job.row_stride + j * job.column_stride];
        }
      }
    }
#pragma unroll
    for (int at = 0; at < kUnits * kColumns; ++at) {
      patch[at / kColumns][at % kColumns] = to_acc(lines[at / kColumns][at % kColumns]);
    }
  });
}

// Returns a lane's uint4 of a fragment. It covers kHeight adjacent rows, from `top` and `left` in
// the pass's matrix, and its words take turns between those rows.
template <typename T, int kHeight, bool kForward>
__device__ __forceinline__ auto share_at(const Packing& job, int top, int left) {
  constexpr int kPerLane = sizeof(uint4) / sizeof(T), kPerWord = 4 / sizeof(T);
  constexpr int kWidth = kPerLane / kHeight;
  // The forward pass's matrix has the reordered gate rows down it, and the backward pass's across.
  const unsigned reordered = kForward ? top : left, run = reordered / kGroupUnits;
  float patch[kForward ? kHeight : kWidth][kForward ? kWidth : kHeight];
  read_patch<T>(job, int64_t{job.cell.gate_of(run % job.cell.gates)} * job.hidden,
                run / job.cell.gates * kGroupUnits + reordered % kGroupUnits, kForward ? left : top,
                patch);
  Vector<T, kPerLane> share;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int word = i / kPerWord, down = word % kHeight;
    const int across = word / kHeight * kPerWord + i % kPerWord;
    share[i] =
        ptx::cvt_rna_tf32(from_acc<T>(patch[kForward ? down : across][kForward ? across : down]));
  }
  return share;
}

// A thread writes one lane's share of a fragment, or 16 bytes of zeros.
//
// For mma.sync, a share covers two adjacent matrix rows (the mma's rows g and g + 8), and the same
// 8 bytes of the slice that the lane takes of an operand. For wgmma, it is half of one row, and the
// rows are in the order that gives a thread the sums of four adjacent units.
template <typename T>
__device__ void run(const Packing& job, uint32_t thread) {
  constexpr int kPerLane = sizeof(uint4) / sizeof(T), kPerSlice = kSliceBytes / sizeof(T);
  const uint32_t fragment = thread / kWarpSize, count = job.shape.height * job.shape.slices;
  if (fragment >= count) {
    thread -= count * kWarpSize;
    if (thread < job.zeroed_vectors) static_cast<uint4*>(job.zeroed)[thread] = {};
    return;
  }
  const bool forward = job.pass == Pass::kForward;
  const int lane = lane_index();
  int top = fragment / job.shape.slices * kGroupUnits;
  int left = fragment % job.shape.slices * kPerSlice;
  auto& share = static_cast<Vector<T, kPerLane>*>(job.fragments)[thread];
  if (job.path == Path::kBulk) {
    const int place = lane % kGroupUnits;
    top += place % 8 / 2 * 4 + place / 8 * 2 + place % 2, left += lane / kGroupUnits * kPerLane;
    share = forward ? share_at<T, 1, true>(job, top, left) : share_at<T, 1, false>(job, top, left);
  } else {
    top += lane / 4 * 2, left += lane % 4 * (kPerLane / 2);
    share = forward ? share_at<T, 2, true>(job, top, left) : share_at<T, 2, false>(job, top, left);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) rnn_stage(const HIGHWAY_GRID_CONSTANT Jobs jobs) {
  const int index = first_where(0, kMostJobs - 1, [&](int i) { return blockIdx.x < jobs.ends[i]; });
  const uint32_t block = blockIdx.x - (index > 0 ? jobs.ends[index - 1] : 0);
  const Jobs::Job& job = jobs.jobs[index];
  if (jobs.kinds[index] == Kind::kCopy) {
    run<T>(job.copy, uint64_t{block} * kThreads + threadIdx.x);
  } else if (jobs.kinds[index] == Kind::kSums) {
    run<T>(job.sums, block);
  } else if constexpr (kHasMma<T>) {
    run<T>(job.packing, block * kThreads + threadIdx.x);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) rnn_drop(Dropout job) {
  const uint64_t chunk = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint32_t line_chunks = ceil_div(job.to.columns, kChunk);
  const uint64_t token = chunk / line_chunks;
  if (token >= job.to.rows) return;
  const int64_t column = (chunk - token * line_chunks) * kChunk, count = job.to.columns - column;
  const uint32_t step = static_cast<uint32_t>(token) / job.batch;
  const auto* keep = reinterpret_cast<const uint8_t*>(job.keep) + step * job.keep_strides[0] +
                     (token - uint64_t{step} * job.batch) * job.keep_strides[1] +
                     column * job.keep_strides[2];
  AccType<T> values[kChunk] = {};
  read_chunk(static_cast<const T*>(job.from.data) + token * job.from.row_stride +
                 column * job.from.column_stride,
             job.from.column_stride, count, values);
  const auto scale = static_cast<AccType<T>>(job.scale);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < count) values[i] *= keep[i * job.keep_strides[2]] != 0 ? scale : 0;
  }
  write_chunk(static_cast<T*>(job.to.data) + token * job.to.row_stride + column, count, values);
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

void stage(const Staging& staging, const std::vector<Packing>& packings, Dtype dtype,
           cudaStream_t stream) {
  Batcher batcher(dtype, stream);
  // These have the longest blocks, so they start first.
  for (const BiasSums& job : staging.sums) {
    const int64_t blocks = ceil_div(int64_t{job.cell.blocks} * job.padded, kSumUnits * kSumThreads);
    batcher.add(Kind::kSums, blocks * kThreads).sums = job;
  }
  for (const Packing& job : packings) {
    const int64_t lanes = int64_t{job.shape.height} * job.shape.slices * kWarpSize;
    batcher.add(Kind::kPacking, lanes + job.zeroed_vectors).packing = job;
  }
  for (const Copy& job : staging.copies) {
    const int64_t chunks = int64_t{job.planes} * job.rows * ceil_div(job.columns, kChunk);
    batcher.add(Kind::kCopy, chunks).copy = job;
  }
  batcher.launch();
}

void drop(const Dropout& job, cudaStream_t stream) {
  dispatch_dtype(job.to.dtype, [&](auto element) {
    Launch(ceil_div(job.to.rows * ceil_div(job.to.columns, kChunk), kThreads), kThreads, stream)
        .run(rnn_drop<decltype(element)>, job);
  });
}

}  // namespace highway_ext::rnn::cuda
