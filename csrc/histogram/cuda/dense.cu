// The binned mode's kernels for floating samples that lie in panels, with no mask: a launch for
// each step.
//
// They take the same four steps as binned.cu's, and give the same bits. But a sample costs about
// fifty instructions in all, none in float64, so that memory sets the speed.
#include "histogram/cuda/lanes.cuh"

namespace highway_ext::histogram::cuda::dense {
namespace {

constexpr int kThreads = 256;
constexpr int kResidentBlocks = 4;  // on a multiprocessor
constexpr int kInFlight = 4;
constexpr int kTableBytes = 40 << 10;  // the most that a block's tables may take
constexpr int64_t kFewestSamples = 256;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    histogram_dense_extremes(const HIGHWAY_GRID_CONSTANT Samples samples,
                             const HIGHWAY_GRID_CONSTANT Panels panels, Tables tables) {
  __shared__ uint32_t keys[2 * kMaxPanelRows];  // as Tables::extremes
  if (threadIdx.x < 2 * kMaxPanelRows) keys[threadIdx.x] = ordered_bits(-INFINITY);
  const PanelWalk<T> walk(samples, panels, blockIdx.x, blockIdx.y);
  Extremes<float> extremes[kLanes];
  const float nodata = samples.nodata;
  walk.template each<2 * kInFlight, false>(nullptr, [&](const auto& lanes, uint32_t) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) include_sample(extremes[i], value_of(lanes[i]), nodata);
  });
  __syncthreads();
  // Threads that are this far apart have the same rows in their lanes, if a warp has any such.
  const int period = max(panels.rows / kLanes, 1);
  const bool repeats = (panels.rows & (panels.rows - 1)) == 0;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (repeats) merge_in_warp(extremes[i], period);
    if (repeats && threadIdx.x % kWarpSize >= period) continue;
    atomicMax(keys + 2 * walk.row_of(i), ~ordered_bits(extremes[i].low));
    atomicMax(keys + 2 * walk.row_of(i) + 1, ordered_bits(extremes[i].high));
  }
  __syncthreads();
  if (threadIdx.x >= panels.rows) return;
  tables.include(int64_t{blockIdx.x} * panels.rows + threadIdx.x,
                 from_ordered_bits<float>(~keys[2 * threadIdx.x]),
                 from_ordered_bits<float>(keys[2 * threadIdx.x + 1]));
}

// Its blocks go in the opposite order to those before and after, so each pass starts in L2.
template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    histogram_dense_count(const HIGHWAY_GRID_CONSTANT Job job,
                          const HIGHWAY_GRID_CONSTANT Panels panels, Tables tables) {
  const int panel = gridDim.x - 1 - blockIdx.x, slots = slot_count(job.rule);
  const int64_t first_row = int64_t{panel} * panels.rows;
  Row* const rows = shared_rows<kMaxPanelRows>();
  if (threadIdx.x < panels.rows) {
    rows[threadIdx.x].bins = tables.bins_of(job.rule, first_row + threadIdx.x);
  }
  for (int i = threadIdx.x; i < panels.rows * (slots + 1); i += kThreads) shared_counts()[i] = 0;
  __syncthreads();
  const PanelWalk<T> walk(job.args.input, panels, panel, gridDim.y - 1 - blockIdx.y);
  const Placer<T, false> placer(job, rows, [&](int lane) { return walk.row_of(lane); });
  walk.template each<kInFlight, false>(nullptr,
                                       [&](const auto& lanes, uint32_t) { placer.count(lanes); });
  __syncthreads();
  for (int row = 0; row < panels.rows; ++row) {
    for (int slot = threadIdx.x; slot < slots; slot += kThreads) {
      const uint32_t count = shared_counts()[row * (slots + 1) + slot];
      if (count != 0) atomicAdd(tables.counts + (first_row + row) * slots + slot, count);
    }
  }
}

// `narrow` is [rows, slots + 1], with zeros in the spare slots.
__global__ void __launch_bounds__(kSlotThreads, 4)
    histogram_dense_tabulate(const HIGHWAY_GRID_CONSTANT Job job, Tables tables,
                             NarrowRamp* narrow) {
  const int64_t row = blockIdx.x;
  const int slots = slot_count(job.rule);
  Row* const own = shared_rows<1>();
  if (is_in_last_warp()) stage_reference(job, row);
  if (threadIdx.x == 0) own->bins = tables.bins_of(job.rule, row);
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    shared_counts()[slot] = tables.counts[row * slots + slot];
  }
  if (threadIdx.x == 0) narrow[row * (slots + 1) + slots] = {};
  tabulate_row(job, row, own->bins,
               [&](int slot, const NarrowRamp& ramp) { narrow[row * (slots + 1) + slot] = ramp; });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    histogram_dense_write(const HIGHWAY_GRID_CONSTANT Job job,
                          const HIGHWAY_GRID_CONSTANT Panels panels, Tables tables,
                          const NarrowRamp* narrow) {
  const int line = slot_count(job.rule) + 1;
  const int64_t first_row = int64_t{blockIdx.x} * panels.rows;
  Row* const rows = shared_rows<kMaxPanelRows>();
  if (threadIdx.x < panels.rows) {
    const int64_t row = first_row + threadIdx.x;
    rows[threadIdx.x].bins = tables.bins_of(job.rule, row);
    rows[threadIdx.x].prepare_to_write(job, row);
  }
  narrow += first_row * line;
  float2* heads = dynamic_shared<float2>();
#pragma unroll 4
  for (int i = threadIdx.x; i < panels.rows * line; i += kThreads) {
    heads[i] = {narrow[i].top, narrow[i].upper};
  }
  __syncthreads();
  const PanelWalk<T> walk(job.args.input, panels, blockIdx.x, blockIdx.y);
  const Placer<T, true> placer(job, rows, [&](int lane) { return walk.row_of(lane); });
  walk.template each<kInFlight, true>(job.args.output.data, [&](auto& lanes, uint32_t) {
    placer.match(
        job.args, heads, [&](int entry) -> auto& { return narrow[entry]; }, lanes);
  });
}

// A block's span must be long enough to repay its tables, so small inputs get one wave and not
// three.
dim3 cut(Panels& panels, const Job& job, const Context& context) {
  constexpr int kLongSpan = 24;
  const auto in_waves = [&](int waves) {
    return panels.cut(job.args.input, waves * kResidentBlocks * context.device.multiprocessors,
                      2 + panels.rows / 2);
  };
  const dim3 blocks = in_waves(3);
  return panels.span >= kLongSpan ? blocks : in_waves(1);
}

}  // namespace

std::optional<Panels> panels_of(const Job& job, const Context& context) {
  const Samples& input = job.args.input;
  const bool suits = input.values.type <= Element::kFloat32 && input.count >= kFewestSamples &&
                     !context.cramped && job.rule.bins <= kTableBytes &&
                     own_bytes(job) <= kTableBytes + (2 << 10);
  return suits ? Panels::of(input, kTableBytes / head_bytes(job), kThreads) : std::nullopt;
}

bool can_write(const Job& job) {
  const View &output = job.args.output, &input = job.args.input.values;
  return job.has_ramps() && output.type == input.type && is_laid_out_alike(output, input);
}

void count(const Job& job, Panels panels, const Tables& tables, const Context& context) {
  Launch pass(cut(panels, job, context), kThreads, context.stream);
  dispatch_type(job, [&](auto element) {
    using T = decltype(element);
    if (!job.rule.given) pass.run(histogram_dense_extremes<T>, job.args.input, panels, tables);
    pass.with_shared(panels.rows * count_bytes(slot_count(job.rule)))
        .run(histogram_dense_count<T>, job, panels, tables);
  });
}

void write(const Job& job, Panels panels, const Tables& tables, const Context& context) {
  const int64_t rows = job.args.input.rows;
  const auto narrow = context.allocate<NarrowRamp>(rows * (slot_count(job.rule) + 1));
  Launch(rows, kSlotThreads, context.stream)
      .with_shared(own_bytes(job))
      .run(histogram_dense_tabulate, job, tables, narrow.get());
  const dim3 blocks = cut(panels, job, context);
  dispatch_type(job, [&](auto element) {
    Launch(blocks, kThreads, context.stream)
        .with_shared(panels.rows * head_bytes(job))
        .run(histogram_dense_write<decltype(element)>, job, panels, tables, narrow.get());
  });
}

}  // namespace highway_ext::histogram::cuda::dense
