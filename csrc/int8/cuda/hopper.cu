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
  static constexpr int kCrewRegisters = kCrews == 4 ? 112 : kCrews == 3 ? 160 : 232;
};

struct Params {
  CUtensorMap strips;
  Problem problem;
  HopperPlan plan;
  Divisor pitch, tiles, bundle_tiles;
  bool pads;  // whether any tap falls outside the input
};

#if HIGHWAY_HAS_HOPPER

struct Slot {
  ptx::Barrier full, free;
};

template <typename C>
struct Shared {
  Slot weights[kMaxWeightSlots];
  Slot strips[C::kCrews][kMaxStripSlots];
  alignas(16) Term terms[C::kColumns];
};

__device__ Slot& slot_at(uint32_t address) {
  return *static_cast<Slot*>(__cvta_shared_to_generic(address));
}

// One reader's or writer's place in a ring. Addresses are in shared memory, and those of the data
// count pieces, as a wgmma's do.
class Ring {
 public:
  __device__ Ring(Slot* slots, int size, uint32_t memory, int slot_bytes)
      : first_slot_(ptx::shared_address(slots)),
        end_slot_(first_slot_ + size * sizeof(Slot)),
        first_data_(memory / kPiece),
        slot_pieces_(slot_bytes / kPiece) {}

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
  if (threadIdx.x % kLanes == 0) slot_at(slot).free.arrive();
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

  __device__ bool is_busy(int crew, int round) const {
    return round < rounds && crew < fewest + (round < fuller_rounds);
  }
  __device__ int first_position(int crew, int round) const {
    return (first_unit + round * fewest + min(round, fuller_rounds) + crew) * kUnit;
  }
};

struct Rings {
  Ring weights, strips;
  uint32_t residual;
};

// Dynamic shared memory holds the weights' slots, and then for each crew its strips and residual.
template <typename C>
__device__ Rings rings_of(const Params& params, Shared<C>& shared, int crew) {
  extern __shared__ __align__(kSwizzleBytes) std::byte slot_memory[];
  const HopperPlan& plan = params.plan;
  const uint32_t start = ptx::shared_address(slot_memory);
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
  for (int round = 0; work.is_busy(crew, round); ++round) {
    const auto [row, column] = params.pitch.divide(work.first_position(crew, round));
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
    if constexpr (C::kCrews == 3) {
    ptx::multiply_async<kSigned, 128>(sums, Matrix{strip} + byte, Matrix{weights} + byte, byte > 0 || adds);
    ptx::multiply_async<kSigned, 128>(sums+64, Matrix{strip} + byte, Matrix{weights} + (byte + 128*kChunk), byte > 0 || adds);
    } else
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
__device__ void pass_over(Ring& weights, int steps) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, weights.advance()) {
    weights.wait_until_full();
    release(weights.slot());
  }
}

// The output pixels of a lane's two halves.
struct LanePixels {
  int numbers[2];

  template <typename C>
  __device__ LanePixels(const Params& params, const Work<C>& work, int crew, int round) {
    const Images& output = params.problem.output;
    const int first = work.first_position(crew, round) +
                      threadIdx.x % kCrewThreads / kLanes * kFragmentPixels + lane_pixel();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [row, x] = params.pitch.divide(first + 8 * half);
      const bool exists =
          work.is_busy(crew, round) && x < output.width && row < output.batch * output.height;
      numbers[half] = exists ? row * output.width + x : kNoPixel;
    }
  }
};

// A lane copies its own pieces of the residual to shared memory, a round before it needs them.
// Each panel's are one group of copies.
template <typename C>
class ResidualQueue {
 public:
  __device__ explicit ResidualQueue(uint32_t memory)
      : pieces_(static_cast<uint4*>(__cvta_shared_to_generic(memory)) + threadIdx.x % kCrewThreads) {}

  __device__ void request(const Images& residual, const LanePixels& pixels,
                          const LaneChannels& channels, int panel) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (pixels.numbers[half] == kNoPixel || !channels.exist(panel)) continue;
      const std::byte* source =
          packed_address(residual, pixels.numbers[half], channels.first + panel * kPanel);
      ptx::copy_async(place(panel, half), reinterpret_cast<const uint4*>(source));
    }
    ptx::commit_copies();
  }

  __device__ void take(int panel, Piece (&pieces)[2]) const {
    ptx::wait_for_copies_but<C::kPanels - 1>();
#pragma unroll
    for (int half = 0; half < 2; ++half) pieces[half] = *reinterpret_cast<Piece*>(place(panel, half));
  }

 private:
  __device__ uint4* place(int panel, int half) const {
    return pieces_ + (2 * panel + half) * kCrewThreads;
  }

  uint4* pieces_;
};

template <typename C>
__device__ void compute(const Params& params, const Work<C>& work, Rings rings, int crew,
                        Term* terms) {
  const Problem& problem = params.problem;
  const Layout& layout = problem.layout;
  const LaneChannels channels(problem, work.bundle, work.first_row, terms);
  const ResidualQueue<C> residuals(rings.residual);
  if (params.plan.residual_bytes > 0) {
    const LanePixels pixels(params, work, crew, 0);
#pragma unroll
    for (int panel = 0; panel < C::kPanels; ++panel) {
      residuals.request(problem.residual, pixels, channels, panel);
    }
  }
  __shared__ Constants shared_constants;
  if (threadIdx.x < work.rows) {
    terms[threadIdx.x] = problem.terms()[work.bundle * layout.rows + work.first_row + threadIdx.x];
  }
  if (threadIdx.x == 0) shared_constants = problem.constants();
  ptx::sync_threads(1, C::kCrews * kCrewThreads);

  for (int round = 0; round < work.rounds; ++round) {
    if (!work.is_busy(crew, round)) {
      if (!params.plan.resident) pass_over(rings.weights, static_cast<int>(layout.steps));
      continue;
    }
    Sums<C> sums;
    multiply<C>(params, rings, params.plan.resident && round > 0, sums);

    const Constants& constants = shared_constants;
    const LanePixels pixels(params, work, crew, round);
    const bool mends_border = params.pads && constants.input_zero_point != 0;
    if (!problem.packed || mends_border) {
      store_generally<1, C::kPanels>(problem, constants, sums, pixels.numbers, channels, mends_border);
      continue;
    }
    dispatch_flag(problem.residual.data, [&](auto has_residual) {
      const Constants held = constants;
      const LanePixels next(params, work, crew, round + 1);
      dispatch_rounding(held, [&](auto rounding) {
#pragma unroll
        for (int panel = 0; panel < C::kPanels; ++panel) {
          Piece pieces[2];
          if (has_residual) residuals.take(panel, pieces);
          store_packed<decltype(rounding)::value, decltype(has_residual)::value>(
              problem, held, sums + panel * kFragmentSums, pixels.numbers, channels, panel, pieces);
          if (has_residual) residuals.request(problem.residual, next, channels, panel);
        }
      });
    });
  }
  ptx::wait_for_copies();
}

#endif  // HIGHWAY_HAS_HOPPER

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1) hopper_kernel(const __grid_constant__ Params params) {
#if HIGHWAY_HAS_HOPPER
  __shared__ Shared<C> shared;
  // The shuffle tells the compiler that the whole warp agrees.
  const int warp = __shfl_sync(~0u, threadIdx.x / kLanes, 0);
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
    ptx::follow_previous_kernel();
    if (crew < C::kCrews && ptx::elect_one()) feed<C>(params, work, rings_of(params, shared, crew), crew);
  } else {
    ptx::grow_registers<C::kCrewRegisters>();
    const int crew = warp / kCrewWarps;
    ptx::follow_previous_kernel();
    compute<C>(params, work, rings_of(params, shared, crew), crew, shared.terms);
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
                      pads(args)};
  if (plan.columns == 64) return launch<Config<64>>(params, context.stream);
  if (plan.columns == 128) return launch<Config<128>>(params, context.stream);
  launch<Config<256>>(params, context.stream);
}

}  // namespace highway_ext::int8::cuda
