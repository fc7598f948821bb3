// Dense convolution on Hopper, as an implicit GEMM. plan.h has the terms.
//
// A block keeps one tile of channels, and works through its units in rounds, a unit for each crew.
// A crew has a feeder warp, which fills a ring of strips through the copy engine's im2col mode. A
// strip serves a whole row of taps, so the input crosses L2 once for each row, not for each tap.
// The first feeder also fills the ring of weights, which all the crews read.
//
// Each slot of a ring has two barriers: `full` counts its bytes in, and `free` its readers' warps
// out. Nothing else ties the crews together, so one's epilogue overlaps the others' products.
#include "common/cuda/launch.cuh"
#include "int8/cuda/hopper_outputs.cuh"
#include "int8/cuda/hopper_products.cuh"
#include "int8/cuda/launchers.h"
#include "int8/cuda/tensor_map.h"

namespace highway_ext::int8::cuda {
namespace {

using namespace hopper;

#if HIGHWAY_HAS_HOPPER

// One thread's job.
template <typename C>
__device__ void feed(const Params& params, const Work<C>& work, Rings rings, int crew) {
  const Problem& problem = params.problem;
  const Filter& filter = problem.filter;
  const Layout& layout = problem.layout;
  const HopperPlan& plan = params.plan;
  int unit = work.first_unit + crew;
  ptx::follow_previous_kernel();
  for (int round = 0; round < work.rounds.busy_for(crew); unit += work.rounds.units_in(round++)) {
    const auto [row, column] = params.pitch.divide(unit * kUnit);
    const auto [image, line] = problem.height.divide(row);
    const int left = column * filter.stride.x - problem.padding.x;
    const int top = line * filter.stride.y - problem.padding.y;
    const int strip_steps = crew == 0 && (round == 0 || !plan.resident) ? plan.strip_taps : 0;
    const std::byte* weights =
        problem.prepared + layout.step_at(work.bundle, 0) + work.first_row * layout.chunk;
    int y = 0, pass = 0, x = 0;
#pragma unroll 1
    while (y < filter.size.y) {
      const int channel = work.bundle * layout.bundle_inputs + layout.chunk_of(pass) * layout.chunk;
      ptx::copy_pixels(rings.strips.data() * kPiece, params.strips, {channel, left, top, image},
                       x * filter.dilation.x, y * filter.dilation.y,
                       rings.strips.claim(plan.strip_pixels * layout.chunk));
      rings.strips.advance();
#pragma unroll 1
      for (int step = 0; step < strip_steps; ++step, weights += layout.rows * layout.chunk) {
        const int bytes = work.rows * layout.chunk;
        ptx::copy_bulk(rings.weights.data() * kPiece, weights, bytes, rings.weights.claim(bytes));
        rings.weights.advance();
      }
      if ((x += plan.strip_taps) < filter.size.x) continue;
      x = 0;
      if (++pass == layout.passes) pass = 0, ++y;
    }
  }
}

// The first blocks start early, on multiprocessors that the kernel before left idle. While they
// wait for it, they bring the weights into L2, which is safe even if it is still writing them.
template <typename C>
__device__ void prefetch_weights(const Problem& problem) {
  constexpr int kBlocks = 4, kThreads = C::kCrews * kCrewThreads, kLine = 128, kMostBytes = 4 << 20;
  if (blockIdx.x >= kBlocks || problem.layout.bytes > kMostBytes) return;
#pragma unroll 1
  for (int at = (blockIdx.x * kThreads + threadIdx.x) * kLine; at < problem.layout.bytes;
       at += kBlocks * kThreads * kLine) {
    ptx::prefetch_to_l2(problem.prepared + at);
  }
}

template <typename C>
__device__ void compute(const Params& params, const Work<C>& work, Rings rings, int crew,
                        Shared& shared) {
  const Problem& problem = params.problem;
  const Layout& layout = problem.layout;
  const LaneChannels channels(problem, work.bundle, work.first_row, shared.terms);
  const ResidualQueue<C> residuals(rings.residual);
  const int rounds = ptx::kept_uniform(work.rounds.busy_for(crew));
  int position = work.first_unit * kUnit + threadIdx.x / kWarpSize * kFragmentPixels + lane_pixel();
  prefetch_weights<C>(problem);
  ptx::follow_previous_kernel();

  const Constants constants = problem.constants();
  if (params.plan.residual_bytes > 0 && rounds > 0) {
    const LanePieces first(problem.residual, LanePixels(params, position).numbers, channels);
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) residuals.request(first, panel);
  }
  if (threadIdx.x < work.rows) {
    shared.terms[threadIdx.x] =
        problem.terms()[work.bundle * layout.rows + work.first_row + threadIdx.x];
  }
  if (threadIdx.x == 0) shared.constants = constants;
  const Way way(params, constants);
  ptx::sync_threads(1, C::kCrews * kCrewThreads);

  for (int round = 0; round < rounds; ++round) {
    Sums<C> sums;
    multiply<C>(params, rings, params.plan.resident && round > 0, sums);

    const int here = position;
    position =
        round + 1 < rounds ? here + work.rounds.units_in(round) * kUnit : params.plan.units * kUnit;
    const auto store_packed = [&](auto recipe, auto mends) {
      using R = decltype(recipe);
      const Constants held = shared.constants;
      const LanePixels pixels(params, here), next(params, position);
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        Piece pieces[2];
        if constexpr (R::kResidual != Residual::kNone) {
          residuals.take(panel, pieces);
          residuals.request({problem.residual, next.numbers, channels}, panel);
        }
        const int* fragment = sums + panel * kFragmentSums;
        int mended[kFragmentSums];
        if constexpr (decltype(mends)::value) {
          mend_fragment(problem, pixels, channels, panel, fragment, mended);
          fragment = mended;
        }
        pack_lines<R>(problem, held, fragment, channels, panel, pieces);
        LanePieces(problem.output, pixels.numbers, channels).store(panel, pieces);
      }
    };
    way.take(store_packed, [&](bool mends) {
      store_generally<1, C::kPanels>(problem, shared.constants, sums,
                                     LanePixels(params, here).numbers, channels, mends);
    });
  }
  if (!params.plan.resident) pass_over(rings.weights, (work.rounds.count - rounds) * layout.steps);
  ptx::wait_for_copies();
}

// A warp sets up one barrier at a time, so all the warps share the job.
template <typename C>
__device__ void set_up_barriers(const HopperPlan& plan, Shared& shared, int warp) {
  constexpr int kWarps = C::kThreads / kWarpSize;
  const auto set_up = [](Slot& slot, int readers) { slot.full.init(1), slot.free.init(readers); };
  if (!ptx::elect_one()) return;
#pragma unroll 1
  for (int i = kWarps - 1 - warp; i < plan.weight_slots; i += kWarps) {
    set_up(shared.weights[i], C::kCrews * kCrewWarps);
  }
#pragma unroll 1
  for (int i = warp; i < plan.strip_slots * C::kCrews; i += kWarps) {
    set_up(shared.strips[i % C::kCrews][i / C::kCrews], kCrewWarps);
  }
  ptx::publish_to_async_units();
}

#endif  // HIGHWAY_HAS_HOPPER

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1)
    hopper_kernel(const HIGHWAY_IN_PLACE Params params) {
#if HIGHWAY_HAS_HOPPER
  extern __shared__ __align__(kSwizzleBytes) std::byte hopper_memory[];
  Shared& shared =
      *ptx::shared_pointer<Shared>(ptx::kept_uniform(ptx::shared_address(hopper_memory)));
  const int warp = ptx::kept_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == C::kThreads - 1) ptx::prefetch_tensor_map(params.strips);
  set_up_barriers<C>(params.plan, shared, warp);
  const auto work = Work<C>::of_block(params);
  __syncthreads();

  if (warp >= C::kCrews * kCrewWarps) {
    ptx::shrink_registers<C::kFeederRegisters>();
    const int crew = warp % kCrewWarps;
    const Rings rings = rings_of<C>(params, shared, crew);
    if (crew < C::kCrews && ptx::elect_one()) feed<C>(params, work, rings, crew);
  } else {
    ptx::grow_registers<C::kCrewRegisters>();
    const int crew = warp / kCrewWarps;
    compute<C>(params, work, rings_of<C>(params, shared, crew), crew, shared);
  }
#endif
}

bool pads(const ConvolveArgs& args) {
  const Filter& filter = args.filter;
  return args.padding.y > 0 || args.padding.x > 0 ||
         (args.output.height - 1) * filter.stride.y + filter.span().y - args.padding.y >
             args.input.height ||
         (args.output.width - 1) * filter.stride.x + filter.span().x - args.padding.x >
             args.input.width;
}

template <typename C>
void launch(const Params& params, cudaStream_t stream) {
  Launch(params.plan.tiles * params.plan.parts, C::kThreads, stream)
      .with_shared(params.plan.shared_bytes)
      .overlapping()
      .run(hopper_kernel<C>, params);
}

}  // namespace

void convolve_hopper(const ConvolveArgs& args, const Layout& layout, const HopperPlan& plan,
                     const Context& context) {
  const int crews = crews_for(plan.columns);
  const Params params{
      map_strips(args, layout, plan),
      Problem(args, layout, kLaneChannels, kGeneralRun),
      plan,
      Divisor(plan.pitch),
      Divisor(plan.tiles),
      Divisor(plan.tiles / layout.bundles),
      {{plan.part_units, crews}, {plan.units - (plan.parts - 1) * plan.part_units, crews}},
      args.output.batch * args.output.height,
      pads(args)};
  if (plan.columns == 64) return launch<Config<64>>(params, context.stream);
  if (plan.columns == 128) return launch<Config<128>>(params, context.stream);
  launch<Config<256>>(params, context.stream);
}

}  // namespace highway_ext::int8::cuda
