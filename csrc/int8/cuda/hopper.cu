// Dense convolution on Hopper, as an implicit GEMM. plan.h defines the terms.
//
// A block keeps one N tile, and works through its M tiles in rounds, one for each consumer
// warpgroup. Each consumer has a producer warp, which fills a ring buffer of strips with TMA's
// im2col mode. A strip serves a whole row of taps, so the input crosses L2 once for each filter row
// and not once for each tap. The first producer also fills the ring buffer of weights, which all
// the consumers read.
//
// Each slot of a ring buffer has two barriers: `full` counts the bytes that have arrived, and
// `empty` counts the warps that have finished reading. Nothing else synchronises the consumers, so
// one's epilogue overlaps the others' products.
#include "common/cuda/launch.cuh"
#include "int8/cuda/hopper_outputs.cuh"
#include "int8/cuda/hopper_products.cuh"
#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {
namespace {

using namespace hopper;

#if HIGHWAY_HAS_HOPPER

// The producer, which is a single thread.
template <typename C>
__device__ void produce(const Params& params, const Work<C>& work, Rings rings, int warpgroup) {
  const Problem& problem = params.problem;
  const Filter& filter = problem.filter;
  const Layout& layout = problem.layout;
  const HopperPlan& plan = params.plan;
  int m_tile = work.first_m_tile + warpgroup;
  ptx::griddepcontrol_launch_and_wait();
  for (int round = 0; round < work.rounds.busy_for(warpgroup);
       m_tile += work.rounds.m_tiles_in(round++)) {
    const auto [row, column] = params.pitch.divide(m_tile * kTileM);
    const auto [image, line] = problem.height.divide(row);
    const int left = column * filter.stride.x - problem.padding.x;
    const int top = line * filter.stride.y - problem.padding.y;
    const int strip_steps = warpgroup == 0 && (round == 0 || !plan.resident) ? plan.strip_taps : 0;
    const std::byte* weights =
        problem.prepared + layout.step_at(work.merged_group, 0) + work.first_row * layout.chunk;
    int y = 0, pass = 0, x = 0;
#pragma unroll 1
    while (y < filter.size.y) {
      const int channel =
          work.merged_group * layout.merged_inputs + layout.chunk_of(pass) * layout.chunk;
      ptx::tma_load_im2col(rings.strips.data() * kVectorBytes, params.strips,
                           {channel, left, top, image}, x * filter.dilation.x,
                           y * filter.dilation.y,
                           rings.strips.acquire(plan.strip_pixels * layout.chunk));
      rings.strips.advance();
#pragma unroll 1
      for (int step = 0; step < strip_steps; ++step, weights += layout.rows * layout.chunk) {
        const int bytes = work.rows * layout.chunk;
        ptx::cp_async_bulk(rings.weights.data() * kVectorBytes, weights, bytes,
                           rings.weights.acquire(bytes));
        rings.weights.advance();
      }
      if ((x += plan.strip_taps) < filter.size.x) continue;
      x = 0;
      if (++pass == layout.passes) pass = 0, ++y;
    }
  }
}

// The first blocks start early, on multiprocessors that the previous kernel left idle. While they
// wait for it, they prefetch the weights into L2, which is safe even if it is still writing them.
template <typename C>
__device__ void prefetch_weights(const Problem& problem) {
  constexpr int kBlocks = 4, kThreads = C::kConsumers * kWarpgroupThreads, kLine = 128,
                kMostBytes = 4 << 20;
  if (blockIdx.x >= kBlocks || problem.layout.bytes > kMostBytes) return;
#pragma unroll 1
  for (int at = (blockIdx.x * kThreads + threadIdx.x) * kLine; at < problem.layout.bytes;
       at += kBlocks * kThreads * kLine) {
    ptx::prefetch_l2(problem.prepared + at);
  }
}

// Each thread copies one word of one table.
template <typename C>
__device__ void copy_tables(const Problem& problem, int first_entry, int rows, uint32_t* tables) {
  constexpr int kWords = C::kColumns / 4;
#pragma unroll
  for (int first = 0; first < kTables * kWords; first += C::kConsumers * kWarpgroupThreads) {
    const int table = (first + threadIdx.x) / kWords, column = threadIdx.x % kWords * 4;
    if (table >= problem.layout.tables || column >= rows) continue;
    *reinterpret_cast<uint4*>(tables + table * C::kColumns + column) =
        *reinterpret_cast<const uint4*>(problem.tables() + table * problem.layout.all_rows() +
                                        first_entry + column);
  }
}

// Brings near what the epilogue will load from global memory, while the products run.
template <typename C>
__device__ void prefetch_operands(const Params& params, int position,
                                  const LaneChannels& channels) {
  const Problem& problem = params.problem;
  const int number = LanePixels(params, position + threadIdx.x % 2 * 8).numbers[0];
  if (number == kNoPixel) return;
  if (problem.window_sums) ptx::prefetch_l1(problem.window_sums + number);
  if (!problem.residual.data || !problem.even) return;
  const std::byte* residual = place_of(problem, number, channels.first, channels.count).residual;
#pragma unroll
  for (int panel = 0; panel < C::kPanels; ++panel) {
    if (panel * kPanel >= channels.count) break;
    ptx::prefetch_l2(residual + panel * kPanel * size_of(problem.residual.type));
  }
}

template <typename C>
__device__ __forceinline__ void consume(const Params& params, const Work<C>& work, Rings rings,
                                        int warpgroup, Shared& shared) {
  const Problem& problem = params.problem;
  const Layout& layout = problem.layout;
  const LaneChannels channels(problem, work.merged_group, work.first_row,
                              {shared.tables(), C::kColumns});
  const ResidualQueue<C> residuals(rings.residual);
  const int rounds = ptx::warp_uniform(work.rounds.busy_for(warpgroup));
  int position =
      work.first_m_tile * kTileM + threadIdx.x / kWarpSize * kFragmentPixels + lane_pixel();
  prefetch_weights<C>(problem);
  ptx::griddepcontrol_launch_and_wait();

  const int first_entry = work.merged_group * layout.rows + work.first_row;
  BorderOffsets<C>::prefetch(params, first_entry, work.rows);
  const Constants constants = problem.constants();
  if (C::kPacked && params.plan.residual_bytes > 0 && rounds > 0) {
    const LaneVectors first(problem.residual, LanePixels(params, position).numbers, channels);
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) residuals.request(first, panel);
  }
  copy_tables<C>(problem, first_entry, work.rows, shared.tables());
  if (threadIdx.x == 0) shared.constants = constants;
  const EpilogueChoice epilogue(params, constants);
  const BorderOffsets<C> borders{params, epilogue.corrects()};
  borders.tabulate(first_entry, work.rows, shared.tables());
  ptx::bar_sync(1, C::kConsumers * kWarpgroupThreads);

  for (int round = 0; round < rounds; ++round) {
    if (params.prefetches) prefetch_operands<C>(params, position, channels);
    Sums<C> sums;
    multiply<C>(params, rings, params.plan.resident && round > 0, sums);

    const int here = position;
    position = round + 1 < rounds ? here + work.rounds.m_tiles_in(round) * kTileM
                                  : params.plan.m_tiles * kTileM;
    const auto store_packed = [&](auto config, auto source) __attribute__((always_inline)) {
      using R = decltype(config);
      constexpr Offsets kSource = decltype(source)::value;
      const Constants held = shared.constants;
      const LanePixels pixels(params, here), next(params, position);
      Entries own[2]{channels.entries, channels.entries};
      uint32_t window_sums[2]{};
#pragma unroll
      for (int half = 0; half < 2 && kSource != Offsets::kShared; ++half) {
        const int number = max(pixels.numbers[half], 0);
        own[half].first = borders.of_pixel(number, channels);
        if constexpr (kSource == Offsets::kCentred) window_sums[half] = problem.window_sums[number];
      }
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        Vector128 vectors[2];
        if constexpr (R::kResidual != Residual::kNone) {
          residuals.take(panel, vectors);
          residuals.request({problem.residual, next.numbers, channels}, panel);
        }
        const Entries entries = channels.of_panel(panel);
        const auto offsets_of = [&](int half, int word) {
          const auto offsets = (own[half] + panel * kPanel).template word<int>(kOffsets, word);
          return kSource == Offsets::kCentred ? centred(offsets, entries, word, window_sums[half])
                                              : offsets;
        };
        pack_lines<R>(problem, held, sums + panel * kFragmentSums, entries, offsets_of, vectors);
        LaneVectors(problem.output, pixels.numbers, channels).store(panel, vectors);
      }
    };
    epilogue.take<C::kPacked>(store_packed, [&] {
      store_generally<C::kPacked, 1, C::kPanels>(
          problem, shared.constants, sums, LanePixels(params, here).numbers, channels, borders);
    });
  }
  if (!params.plan.resident) skip_steps(rings.weights, (work.rounds.count - rounds) * layout.steps);
  ptx::cp_async_wait_all();
}

// A warp can initialise only one barrier at a time, so all the warps share the work.
template <typename C>
__device__ void set_up_barriers(const HopperPlan& plan, Shared& shared, int warp) {
  constexpr int kWarps = C::kThreads / kWarpSize;
  const auto set_up = [](Slot& slot, int readers) { slot.full.init(1), slot.empty.init(readers); };
  if (!ptx::elect_sync()) return;
#pragma unroll 1
  for (int i = kWarps - 1 - warp; i < plan.weight_slots; i += kWarps) {
    set_up(shared.weights[i], C::kConsumers * kWarpgroupWarps);
  }
#pragma unroll 1
  for (int i = warp; i < plan.strip_slots * C::kConsumers; i += kWarps) {
    set_up(shared.strips[i % C::kConsumers][i / C::kConsumers], kWarpgroupWarps);
  }
  ptx::fence_proxy_async_shared();
}

#endif  // HIGHWAY_HAS_HOPPER

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1)
    hopper_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
#if HIGHWAY_HAS_HOPPER
  extern __shared__ __align__(kSwizzleBytes) std::byte hopper_memory[];
  Shared& shared =
      *ptx::cvta_from_shared<Shared>(ptx::warp_uniform(ptx::cvta_to_shared(hopper_memory)));
  const int warp = ptx::warp_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == C::kThreads - 1) ptx::prefetch_tensormap(params.strips);
  set_up_barriers<C>(params.plan, shared, warp);
  const auto work = Work<C>::of_block(params);
  __syncthreads();

  if (warp >= C::kConsumers * kWarpgroupWarps) {
    ptx::setmaxnreg_dec<C::kProducerRegisters>();
    const int warpgroup = warp % kWarpgroupWarps;
    const Rings rings = rings_of<C>(params, shared, warpgroup);
    if (warpgroup < C::kConsumers && ptx::elect_sync()) produce<C>(params, work, rings, warpgroup);
  } else {
    ptx::setmaxnreg_inc<C::kConsumerRegisters>();
    const int warpgroup = warp / kWarpgroupWarps;
    consume<C>(params, work, rings_of<C>(params, shared, warpgroup), warpgroup, shared);
  }
#endif
}

template <int kColumns>
void launch(const Params& params, cudaStream_t stream) {
  using C = Config<kColumns, true>;
  Launch(params.plan.n_tiles * params.plan.parts, C::kThreads, stream)
      .with_shared(params.plan.shared_bytes)
      .with_dependent_launch()
      .run(params.plan.packed ? hopper_kernel<C> : hopper_kernel<Config<kColumns, false>>, params);
}

}  // namespace

void convolve_hopper(const ConvolveArgs& args, const Layout& layout, const HopperPlan& plan,
                     const CUtensorMap& strips, const int32_t* window_sums,
                     const Context& context) {
  const int warpgroups = consumers_for(plan.columns);
  const Params params{strips,
                      Problem(args, layout, kLaneChannels, window_sums),
                      plan,
                      Divisor(plan.pitch),
                      Divisor(plan.n_tiles),
                      Divisor(plan.n_tiles / layout.merged_groups),
                      Divisor(plan.across.classes),
                      {{plan.part_m_tiles, warpgroups},
                       {plan.m_tiles - (plan.parts - 1) * plan.part_m_tiles, warpgroups}},
                      args.output.batch * args.output.height,
                      window_sums || (args.residual.data && plan.residual_bytes == 0)};
  if (plan.columns == 64) return launch<64>(params, context.stream);
  if (plan.columns == 128) return launch<128>(params, context.stream);
  launch<256>(params, context.stream);
}

}  // namespace highway_ext::int8::cuda
