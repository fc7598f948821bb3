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
constexpr int kCrewThreads = kCrewWarps * kWarpSize;

template <int kColumnsOfTile>
struct Config {
  static constexpr int kColumns = kColumnsOfTile;
  static constexpr int kPanels = kColumns / kPanel;
  static constexpr int kCrews = crews_for(kColumns);
  static constexpr int kThreads = (kCrews + 1) * kCrewThreads;
  static constexpr int kFeederRegisters = 32;
  static constexpr int kCrewRegisters = kCrews == kMaxCrews ? 112 : 232;
};

// A part's units, in rounds that are as equal as can be.
struct Rounds {
  int count, fewest, fuller;

  Rounds(int units, int crews)
      : count(ceil_div(units, crews)), fewest(units / count), fuller(units % count) {}

  __device__ int units_in(int round) const { return fewest + (round < fuller); }
  __device__ int busy_for(int crew) const {
    return crew < fewest ? count : crew == fewest ? fuller : 0;
  }
};

struct Params {
  CUtensorMap strips;
  Problem problem;
  HopperPlan plan;
  Divisor pitch, tiles, bundle_tiles;
  Rounds rounds[2];  // of every part but the last, and of the last
  int output_rows;   // of all images
  int scouts;
  bool pads;         // whether any tap falls outside the input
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

// A block's tile and part.
template <typename C>
struct Work {
  int bundle, first_row, rows, first_unit;
  Rounds rounds;

  __device__ static Work of_block(const Params& params) {
    const auto [part, tile] = params.tiles.divide(blockIdx.x);
    const auto [bundle, place] = params.bundle_tiles.divide(tile);
    const int first_row = place * C::kColumns;
    return {bundle, first_row, min(C::kColumns, params.problem.layout.rows - first_row),
            part * params.plan.part_units, params.rounds[part == params.plan.parts - 1]};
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

template <typename C>
using Sums = int[C::kPanels * kFragmentSums];

template <typename C, bool kSigned, int kChunk>
__device__ __forceinline__ void multiply_step(Sums<C>& sums, uint32_t strip, uint32_t weights,
                                              bool adds) {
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
__device__ __forceinline__ void multiply_arriving(const Params& params, Rings& rings,
                                                  Sums<C>& sums) {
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
__device__ __forceinline__ void multiply_settled(const Params& params, Rings& rings,
                                                 Sums<C>& sums) {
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
__device__ __forceinline__ void multiply(const Params& params, Rings& rings, bool settled,
                                         Sums<C>& sums) {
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
struct LanePixels {
  int numbers[2];

  __device__ LanePixels(const Params& params, int position) {
    const int width = params.problem.output.width;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [row, x] = params.pitch.divide(position + 8 * half);
      numbers[half] = x < width && row < params.output_rows ? row * width + x : kNoPixel;
    }
  }
};

// A lane copies its own pieces of the residual to shared memory, a round before it needs them.
// Each panel's are one group of copies.
template <typename C>
class ResidualQueue {
 public:
  __device__ explicit ResidualQueue(uint32_t memory)
      : pieces_(ptx::shared_pointer<uint4>(memory) + threadIdx.x % kCrewThreads) {}

  __device__ void request(const LanePieces<2>& residual, int panel) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!residual.has(half, panel)) continue;
      ptx::copy_async_widely(place(half, panel),
                      reinterpret_cast<const uint4*>(&residual.at(half, panel)));
    }
    ptx::commit_copies();
  }

  __device__ void take(int panel, Piece (&pieces)[2]) const {
    ptx::wait_for_copies_but<C::kPanels - 1>();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      pieces[half] = *reinterpret_cast<Piece*>(place(half, panel));
  }

 private:
  __device__ uint4* place(int half, int panel) const {
    return pieces_ + (panel * 2 + half) * kCrewThreads;
  }

  uint4* pieces_;
};

// Which epilogue a launch takes, as one number, so that choosing it each round is cheap.
class Way {
 public:
  __device__ Way(const Params& params, const Constants& constants) {
    const bool mends_border = params.pads && constants.input_zero_point != 0;
    const int recipe = kRoundings * static_cast<int>(residual_for(params.problem, constants)) +
                       static_cast<int>(rounding_for(constants));
    code_ = ptx::kept_uniform(mends_border ? kMending : params.problem.packed ? recipe : kGeneral);
  }

  // Calls `packed(recipe)` or `general(mends_border)`.
  template <typename Packed, typename General>
  __device__ __forceinline__ void take(Packed packed, General general) const {
    const auto rounding = static_cast<Rounding>(code_ % kRoundings);
    if (code_ < kRoundings) return dispatch_rounding<Residual::kNone>(rounding, packed);
    // This is what follows a ReLU in a residual network.
    if (code_ == kRoundings) return packed(Recipe<Rounding::kSaturateUnsigned, Residual::kPlain>{});
    if (code_ < kGeneral) return dispatch_rounding<Residual::kAny>(rounding, packed);
    general(code_ == kMending);
  }

 private:
  static constexpr uint32_t kRoundings = 4, kGeneral = 3 * kRoundings, kMending = kGeneral + 1;
  uint32_t code_;
};

template <typename C>
__device__ void compute(const Params& params, const Work<C>& work, Rings rings, int crew,
                        Shared& shared) {
  const Problem& problem = params.problem;
  const Layout& layout = problem.layout;
  const LaneChannels channels(problem, work.bundle, work.first_row, shared.terms);
  const ResidualQueue<C> residuals(rings.residual);
  const int rounds = ptx::kept_uniform(work.rounds.busy_for(crew));
  int position = work.first_unit * kUnit + threadIdx.x / kWarpSize * kFragmentPixels + lane_pixel();
  if (blockIdx.x < params.scouts) {
    constexpr int kThreads = C::kCrews * kCrewThreads, kLine = 128;
#pragma unroll 1
    for (int at = (blockIdx.x * kThreads + threadIdx.x) * kLine; at < layout.bytes; at += params.scouts * kThreads * kLine) {
      ptx::prefetch_to_l2(problem.prepared + at);
    }
  }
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
    const auto store_packed = [&](auto recipe) {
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
        pack_lines<R>(problem, held, sums + panel * kFragmentSums, channels, panel, pieces);
        LanePieces(problem.output, pixels.numbers, channels).store(panel, pieces);
      }
    };
    way.take(store_packed, [&](bool mends_border) {
      store_generally<1, C::kPanels>(problem, shared.constants, sums,
                                     LanePixels(params, here).numbers, channels, mends_border);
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
  for (int i = kWarps - 1 - warp; i < plan.weight_slots; i += kWarps)
    set_up(shared.weights[i], C::kCrews * kCrewWarps);
#pragma unroll 1
  for (int i = warp; i < plan.strip_slots * C::kCrews; i += kWarps) {
    set_up(shared.strips[i % C::kCrews][i / C::kCrews], kCrewWarps);
  }
  ptx::publish_to_async_units();
}

#endif  // HIGHWAY_HAS_HOPPER

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1)
    hopper_kernel(const __grid_constant__ Params params) {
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
      layout.bytes < 4<<20 && getenv("SCOUTS") ? atoi(getenv("SCOUTS")) : 0,
                      pads(args)};
  if (plan.columns == 64) return launch<Config<64>>(params, context.stream);
  if (plan.columns == 128) return launch<Config<128>>(params, context.stream);
  launch<Config<256>>(params, context.stream);
}

}  // namespace highway_ext::int8::cuda
