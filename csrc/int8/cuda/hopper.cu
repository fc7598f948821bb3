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
#include "common/cuda/tma.cuh"
#include "int8/cuda/fragments.cuh"
#include "int8/cuda/kernels.h"
#include "int8/cuda/tensor_map.h"
#include "int8/cuda/wgmma.cuh"

namespace highway_ext::int8::cuda {
namespace {

constexpr int kCrewWarps = 4;
constexpr int kCrewThreads = kCrewWarps * kLanes;

template <int kColumnsOfTile>
struct Config {
  static constexpr int kColumns = kColumnsOfTile;
  static constexpr int kPanels = kColumns / kPanel;
  static constexpr int kCrews = crews_for(kColumns);
  static constexpr int kThreads = (kCrews + 1) * kCrewThreads;
  static constexpr int kFeederRegisters = 32;
  static constexpr int kCrewRegisters = kCrews == 4 ? 112 : 232;
};

struct Params {
  CUtensorMap strips;
  Problem problem;
  HopperPlan plan;
  Divisor pitch, tiles, bundle_tiles;
  int output_rows;  // of all images
  bool pads;  // whether any tap falls outside the input
};

#if HIGHWAY_HAS_HOPPER

struct Slot {
  ptx::Barrier full, free;
};

// Dynamic shared memory holds this, the weights' slots, and for each crew its strips and residual.
struct Shared {
  Slot weights[kMaxWeightSlots];
  Slot strips[kMaxCrews][kMaxStripSlots];
  Term terms[kMaxColumns];
  Constants constants;
};
static_assert(sizeof(Shared) <= kFixedBytes);

__device__ Slot& slot_at(uint32_t address) { return *ptx::shared_pointer<Slot>(address); }

// One reader's or writer's place in a ring. Addresses are in shared memory, and those of the data
// count pieces, as a wgmma's do.
class Ring {
 public:
  __device__ Ring(Slot* slots, int size, uint32_t memory, int slot_bytes)
      : first_slot_(ptx::kept_uniform(ptx::shared_address(slots))),
        end_slot_(ptx::kept_uniform(first_slot_ + size * sizeof(Slot))),
        first_data_(ptx::kept_uniform(memory / kPiece)),
        slot_pieces_(ptx::kept_uniform(slot_bytes / kPiece)) {}

  __device__ uint32_t slot() const { return slot_; }
  __device__ uint32_t data() const { return data_; }
  __device__ void wait_until_full() const { slot_at(slot_).full.wait(lap_); }

  __device__ void advance() {
    slot_ += sizeof(Slot);
    data_ += slot_pieces_;
    if (slot_ == end_slot_) slot_ = first_slot_, data_ = first_data_, lap_ ^= 1;
  }

  // Waits for the last lap's readers. Returns the barrier, which now expects this many bytes.
  __device__ ptx::Barrier& claim(int bytes) const {
    slot_at(slot_).free.wait(lap_ ^ 1);
    slot_at(slot_).full.arrive_expecting(bytes);
    return slot_at(slot_).full;
  }

 private:
  uint32_t first_slot_, end_slot_, first_data_, slot_pieces_;
  uint32_t slot_ = first_slot_, data_ = first_data_, lap_ = 0;
};

__device__ void release(uint32_t slot) {
  if (ptx::elect_one()) slot_at(slot).free.arrive();
}

// A block's tile, and its units, in rounds that are as equal as can be.
template <typename C>
struct Work {
  int bundle, first_row, rows;
  int first_unit, rounds, fewest, fuller_rounds;

  __device__ explicit Work(const Params& params) {
    const HopperPlan& plan = params.plan;
    const auto [part, tile] = params.tiles.divide(blockIdx.x);
    const auto [tile_bundle, place] = params.bundle_tiles.divide(tile);
    bundle = tile_bundle;
    first_row = place * C::kColumns;
    rows = min(C::kColumns, params.problem.layout.rows - first_row);
    first_unit = part * plan.part_units;
    const int units = min(plan.part_units, plan.units - first_unit);
    rounds = ceil_div(units, C::kCrews);
    fewest = units / rounds;
    fuller_rounds = units % rounds;
  }

  __device__ int units_in(int round) const { return fewest + (round < fuller_rounds); }
  __device__ int busy_rounds(int crew) const {
    return crew < fewest ? rounds : crew == fewest ? fuller_rounds : 0;
  }
};

struct Rings {
  Ring weights, strips;
  uint32_t residual;
};

template <typename C>
__device__ Rings rings_of(const Params& params, Shared& shared, int crew) {
  const HopperPlan& plan = params.plan;
  const uint32_t start = ptx::shared_address(&shared) + kFixedBytes;
  const int step_bytes = C::kColumns * params.problem.layout.chunk;
  const int strips_bytes = plan.strip_slots * plan.strip_bytes;
  const uint32_t own =
      start + plan.weight_slots * step_bytes + crew * (strips_bytes + plan.residual_bytes);
  return {{shared.weights, plan.weight_slots, start, step_bytes},
          {shared.strips[crew], plan.strip_slots, own, plan.strip_bytes},
          own + strips_bytes};
}

// One thread's job.
template <typename C>
__device__ void feed(const Params& params, const Work<C>& work, Rings rings, int crew) {
  const Problem& problem = params.problem;
  const Filter& filter = problem.filter;
  const Layout& layout = problem.layout;
  const HopperPlan& plan = params.plan;
  int unit = work.first_unit + crew;
  ptx::follow_previous_kernel();
  for (int round = 0; round < work.busy_rounds(crew); unit += work.units_in(round++)) {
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

template <typename C>
using Sums = int[C::kPanels * kFragmentSums];

template <typename C, bool kSigned, int kChunk>
__device__ __forceinline__ void multiply_step(Sums<C>& sums, uint32_t strip, uint32_t weights, bool adds) {
  using Matrix = ptx::SharedMatrix<kChunk>;
#pragma unroll
  for (int byte = 0; byte < kChunk; byte += 32) {
    ptx::multiply_async<kSigned, C::kColumns>(sums, Matrix{strip} + byte, Matrix{weights} + byte,
                                              byte > 0 || adds);
  }
}

// A unit's sums, while the weights arrive. A step's slots are released once the next step's
// products are under way.
template <typename C, bool kSigned, int kChunk>
__device__ __forceinline__ void multiply_arriving(const Params& params, Rings& rings, Sums<C>& sums) {
  const uint32_t tap_pieces = params.problem.filter.dilation.x * (kChunk / kPiece);
  uint32_t last_strip = 0, last_weights = 0;
  bool adds = false;
  int strips = params.plan.strips;
#pragma unroll 1
  do {
    rings.strips.wait_until_full();
    uint32_t pixels = rings.strips.data();
    int tap = 0;
#pragma unroll 1
    do {
      rings.weights.wait_until_full();
      ptx::begin_products();
      multiply_step<C, kSigned, kChunk>(sums, pixels, rings.weights.data(), adds);
      ptx::commit_products();
      ptx::wait_for_products<1>();
      if (adds) release(last_weights);
      if (adds && tap == 0) release(last_strip);
      last_weights = rings.weights.slot();
      rings.weights.advance();
      pixels += tap_pieces;
      adds = true;
    } while (++tap < params.plan.strip_taps);
    last_strip = rings.strips.slot();
    rings.strips.advance();
  } while (--strips > 0);
  ptx::wait_for_products<0>();
  release(last_weights);
  release(last_strip);
}

// The same once resident weights are in, when a whole strip's products can be under way at once.
template <typename C, bool kSigned, int kChunk>
__device__ __forceinline__ void multiply_settled(const Params& params, Rings& rings, Sums<C>& sums) {
  const uint32_t tap_pieces = params.problem.filter.dilation.x * (kChunk / kPiece);
  uint32_t weights = rings.weights.data(), last_strip = 0;
  bool adds = false;
#pragma unroll 1
  for (int strip = 0; strip < params.plan.strips; ++strip) {
    rings.strips.wait_until_full();
    uint32_t pixels = rings.strips.data();
    int taps = params.plan.strip_taps;
#pragma unroll 1
    do {
      ptx::begin_products();
      multiply_step<C, kSigned, kChunk>(sums, pixels, weights, adds);
      ptx::commit_products();
      pixels += tap_pieces;
      weights += C::kColumns * kChunk / kPiece;
      adds = true;
    } while (--taps > 0);
    ptx::wait_for_products<1>();
    if (strip > 0) release(last_strip);
    last_strip = rings.strips.slot();
    rings.strips.advance();
  }
  ptx::wait_for_products<0>();
  release(last_strip);
}

template <typename C>
__device__ __forceinline__ void multiply(const Params& params, Rings& rings, bool settled, Sums<C>& sums) {
  dispatch_flag(params.problem.has_signed_input(), [&](auto is_signed) {
    const auto run = [&](auto chunk) {
      constexpr bool kSigned = decltype(is_signed)::value;
      settled ? multiply_settled<C, kSigned, decltype(chunk)::value>(params, rings, sums)
              : multiply_arriving<C, kSigned, decltype(chunk)::value>(params, rings, sums);
    };
    const int chunk = params.problem.layout.chunk;
    chunk == 128  ? run(std::integral_constant<int, 128>{})
    : chunk == 64 ? run(std::integral_constant<int, 64>{})
                  : run(std::integral_constant<int, 32>{});
  });
  ptx::pin(sums);
}

// An idle crew still counts among the readers of the weights.
__device__ void pass_over(Ring& weights, int64_t steps) {
#pragma unroll 1
  for (int64_t step = 0; step < steps; ++step, weights.advance()) {
    weights.wait_until_full();
    release(weights.slot());
  }
}

// The output pixels of a lane's two halves, the first being at this position.
__device__ void locate(const Params& params, int position, int (&pixels)[2]) {
  const int width = params.problem.output.width;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto [row, x] = params.pitch.divide(position + 8 * half);
    pixels[half] = x < width && row < params.output_rows ? row * width + x : kNoPixel;
  }
}

// A lane copies its own pieces of the residual to shared memory, a round before it needs them.
// Each panel's are one group of copies.
template <typename C>
class ResidualQueue {
 public:
  __device__ explicit ResidualQueue(uint32_t memory)
      : pieces_(ptx::shared_pointer<uint4>(ptx::kept(memory + threadIdx.x % kCrewThreads * kPiece))) {}

  __device__ void request(const LanePieces<2>& residual, int panel) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!residual.has(half, panel)) continue;
      ptx::copy_async(place(half, panel), reinterpret_cast<const uint4*>(&residual.at(half, panel)));
    }
    ptx::commit_copies();
  }

  __device__ void take(int panel, Piece (&pieces)[2]) const {
    ptx::wait_for_copies_but<C::kPanels - 1>();
#pragma unroll
    for (int half = 0; half < 2; ++half) pieces[half] = *reinterpret_cast<Piece*>(place(half, panel));
  }

 private:
  __device__ uint4* place(int half, int panel) const { return pieces_ + (2 * panel + half) * kCrewThreads; }

  uint4* pieces_;
};

// Crews that start together would all reach their epilogues together, and leave the tensor cores
// idle. So the later ones wait for an earlier one's first products; the gap then lasts.
class Stagger {
 public:
  __device__ Stagger(int crew, int busy_crews, int lag)
      : crew_(crew), lag_(lag), leads_(lag > 0 && crew + lag < busy_crews) {
    if (lag > 0 && crew >= lag && crew < busy_crews) ptx::sync_threads(kFirstBarrier + crew, 2 * kCrewThreads);
  }

  __device__ void let_follower_start() const {
    if (leads_) ptx::arrive_at(kFirstBarrier + crew_ + lag_, 2 * kCrewThreads);
  }

 private:
  static constexpr int kFirstBarrier = 2;
  int crew_, lag_;
  bool leads_;
};

template <typename C>
__device__ void compute(const Params& params, const Work<C>& work, Rings rings, int crew, Shared& shared) {
  const Problem& problem = params.problem;
  const Layout& layout = problem.layout;
  LaneChannels channels(problem, work.bundle, work.first_row, shared.terms);
  channels.terms = ptx::shared_pointer<Term>(ptx::kept(ptx::shared_address(channels.terms)));
  const ResidualQueue<C> residuals(rings.residual);
  const int rounds = ptx::kept_uniform(work.busy_rounds(crew));
  int position = work.first_unit * kUnit + threadIdx.x / kLanes * kFragmentPixels + lane_pixel();
  int pixels[2];
  locate(params, position, pixels);
  ptx::follow_previous_kernel();

  if (params.plan.residual_bytes > 0 && rounds > 0) {
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) residuals.request({problem.residual, pixels, channels}, panel);
  }
  const Constants constants = problem.constants();
  if (threadIdx.x < work.rows) {
    shared.terms[threadIdx.x] = problem.terms()[work.bundle * layout.rows + work.first_row + threadIdx.x];
  }
  if (threadIdx.x == 0) shared.constants = constants;
  const bool mends_border = params.pads && constants.input_zero_point != 0;
  const int way = ptx::kept_uniform(!problem.packed || mends_border ? -1 : 4 * static_cast<int>(residual_for(problem, constants)) + static_cast<int>(rounding_for(constants)));
  ptx::sync_threads(1, C::kCrews * kCrewThreads);
  const Stagger stagger(crew, work.units_in(0), params.plan.lag);

  for (int round = 0; round < rounds; ++round) {
    Sums<C> sums;
    multiply<C>(params, rings, params.plan.resident && round > 0, sums);
    if (round == 0) stagger.let_follower_start();

    int next[2];
    position = round + 1 < rounds ? position + work.units_in(round) * kUnit : params.plan.units * kUnit;
    locate(params, position, next);
    const auto store = [&](auto recipe) {
      using R = decltype(recipe);
      const Constants held = shared.constants;
      const LanePieces output(problem.output, pixels, channels), residual(problem.residual, next, channels);
#pragma unroll
      for (int panel = 0; panel < C::kPanels; ++panel) {
        Piece pieces[2];
        if (R::kResidual != Residual::kNone) residuals.take(panel, pieces);
#if ABLATE == 1
        for (int i = 0; i < 8; ++i) pieces[i/4][i%4] = (R::kResidual != Residual::kNone ? pieces[i/4][i%4] : 0) ^ sums[panel*32+i];
#else
        pack_lines<R>(problem, held, sums + panel * kFragmentSums, channels, panel, pieces);
#endif
        output.store(panel, pieces);
        if (R::kResidual != Residual::kNone) residuals.request(residual, panel);
      }
    };
    if (way < 0) {
      store_generally<1, C::kPanels>(problem, shared.constants, sums, pixels, channels,
                                     params.pads && shared.constants.input_zero_point != 0);
    } else if (way < 4) {
      dispatch_rounding<Residual::kNone>(static_cast<Rounding>(way), store);
    } else if (way == 4) {
      store(Recipe<Rounding::kSaturateUnsigned, Residual::kPlain>{});
    } else {
      dispatch_rounding<Residual::kAny>(static_cast<Rounding>(way % 4), store);
    }
    pixels[0] = next[0], pixels[1] = next[1];
  }
  if (!params.plan.resident) pass_over(rings.weights, (work.rounds - rounds) * layout.steps);
  ptx::wait_for_copies();
}

#endif  // HIGHWAY_HAS_HOPPER

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1) hopper_kernel(const __grid_constant__ Params params) {
#if HIGHWAY_HAS_HOPPER
  extern __shared__ __align__(kSwizzleBytes) std::byte hopper_memory[];
  Shared& shared = *ptx::shared_pointer<Shared>(ptx::kept_uniform(ptx::shared_address(hopper_memory)));
  const int warp = ptx::kept_uniform(threadIdx.x / kLanes);
  const Work<C> work(params);
  if (threadIdx.x < kMaxWeightSlots + C::kCrews * kMaxStripSlots) {
    const int strip = threadIdx.x - kMaxWeightSlots;
    Slot& slot = strip < 0 ? shared.weights[threadIdx.x]
                           : shared.strips[strip / kMaxStripSlots][strip % kMaxStripSlots];
    slot.full.init(1);
    slot.free.init(strip < 0 ? C::kCrews * kCrewWarps : kCrewWarps);
    ptx::publish_to_async_units();
  } else if (threadIdx.x == C::kThreads - 1) {
    ptx::prefetch_tensor_map(params.strips);
  }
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
         (args.output.height - 1) * filter.stride.y + filter.span().y - args.padding.y > args.input.height ||
         (args.output.width - 1) * filter.stride.x + filter.span().x - args.padding.x > args.input.width;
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
  const Params params{map_strips(args, layout, plan),
                      Problem(args, layout, kLaneChannels, kGeneralRun),
                      plan,
                      Divisor(plan.pitch),
                      Divisor(plan.tiles),
                      Divisor(plan.tiles / layout.bundles),
                      args.output.batch * args.output.height,
                      pads(args)};
  if (plan.columns == 64) return launch<Config<64>>(params, context.stream);
  if (plan.columns == 128) return launch<Config<128>>(params, context.stream);
  launch<Config<256>>(params, context.stream);
}

}  // namespace highway_ext::int8::cuda
