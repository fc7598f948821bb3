// The binned mode for short contiguous rows of floating samples: one block does all four steps.
//
// The row is read once, into shared memory as floats, where NaN stands for what lies outside it.
// With so few samples for each thread, the length of the code sets the speed, so no loop over them
// is unrolled but the one that waits for memory.
#include "histogram/cuda/lanes.cuh"

namespace highway_ext::histogram::cuda::dense {
namespace {

constexpr int kInFlight = 3;
constexpr int kMostThreads = 2 * kSlotThreads;

// A row as aligned vectors, of which the first and the last may be partly outside it.
template <typename T>
class Vectors {
 public:
  using Lanes = Vector<T, kLanes>;

  __device__ Vectors(void* data, int64_t offset, int samples)
      : skew_(reinterpret_cast<uintptr_t>(static_cast<T*>(data) + offset) / sizeof(T) % kLanes),
        end_(samples + skew_),
        first_(static_cast<T*>(data) + offset - skew_) {}

  __device__ int count() const { return (end_ + kLanes - 1) / kLanes; }
  __device__ bool is_whole(int index) const {
    return index * kLanes >= skew_ && index * kLanes + kLanes <= end_;
  }
  __device__ Lanes& whole(int index) const { return reinterpret_cast<Lanes*>(first_)[index]; }

  // Calls visit(lane, element) for the lanes that are inside the row.
  template <typename Visit>
  __device__ __forceinline__ void each_lane(int index, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const int at = index * kLanes + i;
      if (at >= skew_ && at < end_) visit(i, first_[at]);
    }
  }

 private:
  const int skew_, end_;
  T* const first_;
};

// Only the first warp gets the result. It synchronises.
__device__ __forceinline__ void merge_for_first_warp(Extremes<float>& extremes) {
  __shared__ float2 of_warps[kMostThreads / kWarpSize];
  merge_in_warp(extremes);
  if (threadIdx.x % kWarpSize == 0)
    of_warps[threadIdx.x / kWarpSize] = {extremes.low, extremes.high};
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  if (threadIdx.x < blockDim.x / kWarpSize)
    extremes = {of_warps[threadIdx.x].x, of_warps[threadIdx.x].y};
  merge_in_warp(extremes);
}

template <typename T>
__device__ __forceinline__ Extremes<float> read_row(const Vectors<T>& input, float nodata,
                                                    Floats* kept) {
  Extremes<float> extremes;
  for (int first = threadIdx.x; first < input.count(); first += kInFlight * blockDim.x) {
    Vector<T, kLanes> loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (input.is_whole(first + i * blockDim.x)) loaded[i] = input.whole(first + i * blockDim.x);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * blockDim.x;
      if (index >= input.count()) break;
      Floats values{{NAN, NAN, NAN, NAN}};
      if (input.is_whole(index)) {
        values = values_of(loaded[i]);
      } else {
        input.each_lane(index, [&](int lane, const T& from) { values[lane] = value_of(from); });
      }
      kept[index] = values;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        const float value = values[lane];
        if (!(fabsf(value) < INFINITY) || value == nodata) continue;
        extremes = {fminf(extremes.low, value), fmaxf(extremes.high, value)};
      }
    }
  }
  return extremes;
}

HIGHWAY_INLINE int table_bytes(const Job& job) {
  return own_bytes(job) + round_up<int>(head_bytes(job), sizeof(Floats));
}

int bytes_for(const Job& job) {
  return table_bytes(job) + (job.args.input.count / kLanes + 2) * sizeof(Floats);
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads, 2)
    histogram_short_rows(const HIGHWAY_GRID_CONSTANT Job job) {
  constexpr uint32_t kAll = (1u << kLanes) - 1;
  const Samples& samples = job.args.input;
  const int row = blockIdx.x, slots = slot_count(job.rule);
  const int64_t offset = samples.values.rows(samples.first_row + row);
  const Vectors<T> input(samples.values.data, offset, samples.count);
  Floats* const kept = dynamic_shared<Floats>(table_bytes(job));
  Row* const own = shared_rows<1>();

  if (job.matching()) prefetch_table(job.args, row);
  Extremes<float> extremes = read_row(input, samples.nodata, kept);
  for (int slot = threadIdx.x; slot <= slots; slot += blockDim.x) shared_counts()[slot] = 0;
  merge_for_first_warp(extremes);
  if (threadIdx.x == 0) {
    new (own) Row(job, row, {job.rule, extremes.low, extremes.high}, /*writes=*/false);
  }
  stage_reference(job, row);
  __syncthreads();
  {
    const Placer placer(job, own, [](int) { return 0; });
#pragma unroll 1
    for (int i = threadIdx.x; i < input.count(); i += blockDim.x) placer.count(kept[i], kAll);
  }
  tabulate_row(job, row, own->bins);
  if (!job.matching()) return;

  const Ramp* ramps = shared_ramps(slots);
  float2* heads = dynamic_shared<float2>(own_bytes(job));
  for (int slot = threadIdx.x; slot <= slots; slot += blockDim.x) {  // Each has made its own ramps.
    heads[slot] =
        slot < slots ? float2{ramps[slot].narrow.top, ramps[slot].narrow.upper} : float2{};
  }
  if (threadIdx.x == blockDim.x - 1) {
    own->strength = job.args.strength_of(row), own->keeps = Quantiles(job.args, row).empty();
  }
  __syncthreads();
  const Placer placer(job, own, [](int) { return 0; });
  const Vectors<T> output(job.args.output.data, offset, samples.count);
#pragma unroll 1
  for (int i = threadIdx.x; i < input.count(); i += blockDim.x) {
    Vector<T, kLanes> lanes;
    placer.match(
        job.args, Floats(kept[i]), kAll, heads, [&](int slot) { return ramps[slot].narrow; },
        lanes);
    if (output.is_whole(i)) {
      output.whole(i) = lanes;
    } else {
      output.each_lane(i, [&](int lane, T& element) { element = lanes[lane]; });
    }
  }
}

}  // namespace

bool fits_in_block(const Job& job, const Context& context) {
  return bytes_for(job) <= context.device.shared_bytes - kFixedSharedBytes;
}

void run_short_rows(const Job& job, const Context& context) {
  // With rows to spare, smaller blocks let one row's waits overlap another's work.
  const Samples& input = job.args.input;
  const bool are_many = input.rows > 8 * context.device.multiprocessors;
  const int threads = input.count > 12288               ? kMostThreads
                      : input.count > 4096 || !are_many ? kSlotThreads
                      : input.count > 1536              ? 5 * kWarpSize
                                                        : 3 * kWarpSize;
  dispatch_type(job, [&](auto element) {
    Launch(input.rows, threads, context.stream)
        .with_shared(bytes_for(job))
        .run(histogram_short_rows<decltype(element)>, job);
  });
}

}  // namespace highway_ext::histogram::cuda::dense
