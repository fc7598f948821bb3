// The Hopper kernel's own parts of the epilogue. The rest is in fragments.cuh and stores.cuh.
#pragma once

#include "int8/cuda/hopper_block.cuh"

namespace highway_ext::int8::cuda::hopper {

#if HIGHWAY_HAS_HOPPER

// The output pixels of a lane's two halves. The first half is at `position`.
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

// Each lane copies its own part of the residual to shared memory, one round before it needs it.
// Each panel's copies are one cp.async group.
template <typename C>
class ResidualQueue {
 public:
  __device__ explicit ResidualQueue(uint32_t memory)
      : vectors_(ptx::cvta_from_shared<uint4>(memory) + threadIdx.x % kWarpgroupThreads) {}

  __device__ void request(const LaneVectors<2>& residual, int panel) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!residual.has(half, panel)) continue;
      ptx::cp_async_l2_256b(place(half, panel),
                            reinterpret_cast<const uint4*>(&residual.at(half, panel)));
    }
    ptx::cp_async_commit_group();
  }

  __device__ void take(int panel, Vector128 (&vectors)[2]) const {
    ptx::cp_async_wait_group<C::kPanels - 1>();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      vectors[half] = *reinterpret_cast<Vector128*>(place(half, panel));
    }
  }

 private:
  __device__ uint4* place(int half, int panel) const {
    return vectors_ + (panel * 2 + half) * kWarpgroupThreads;
  }

  uint4* vectors_;
};

// TMA pads with 0 where the input zero point belongs. This adds the correction for each tap that
// fell in the padding, to the word of channels at this entry.
__device__ void correct_border(const Problem& problem, int output_y, int output_x, int entry,
                               int (&sums)[4]) {
  const Filter& filter = problem.filter;
  const int top = output_y * filter.stride.y - problem.padding.y;
  const int left = output_x * filter.stride.x - problem.padding.x;
  const auto is_inside = [&](unsigned y, unsigned x) {
    return y < problem.input.height && x < problem.input.width;
  };
  if (is_inside(top, left) && is_inside(top + filter.span().y - 1, left + filter.span().x - 1)) {
    return;
  }
  const int* corrections =
      reinterpret_cast<const int*>(problem.prepared + problem.layout.corrections_at) + entry;
#pragma unroll 1
  for (int y = 0; y < filter.size.y; ++y) {
#pragma unroll 1
    for (int x = 0; x < filter.size.x; ++x, corrections += problem.layout.all_rows()) {
      if (is_inside(top + y * filter.dilation.y, left + x * filter.dilation.x)) continue;
      const auto own = *reinterpret_cast<const Vector<int, 4>*>(corrections);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = wrapping_sum(sums[i], own[i]);
    }
  }
}

// Each pixel's offsets, with the corrections for its border. They come from a table of the border
// classes if that fits in shared memory, and are otherwise added up for each pixel.
template <typename C>
struct BorderOffsets {
  const Params& params;
  bool corrects;  // whether the input has a zero point, and any tap falls outside it

  // Starts to bring the corrections into L1, before it is known whether they are needed.
  __device__ static void prefetch(const Params& params, int first_entry, int rows) {
    constexpr int kLineEntries = 32, kLines = C::kColumns / kLineEntries;
    const Problem& problem = params.problem;
    const int tap = threadIdx.x / kLines, entry = threadIdx.x % kLines * kLineEntries;
    if (!params.plan.tabulates_borders || tap >= problem.filter.taps() || entry >= rows) return;
    ptx::prefetch_l1(
        reinterpret_cast<const int*>(problem.prepared + problem.layout.corrections_at) +
        int64_t{tap} * problem.layout.all_rows() + first_entry + entry);
  }

  // All the consumers fill the table together.
  __device__ void tabulate(int first_entry, int rows, uint32_t* tables) const {
    constexpr int kWords = C::kColumns / 4;
    const Problem& problem = params.problem;
    const HopperPlan& plan = params.plan;
    const int column = threadIdx.x % kWords * 4;
    if (!corrects || !plan.tabulates_borders || column >= rows) return;
#pragma unroll 1
    for (int number = threadIdx.x / kWords; number < plan.down.classes * plan.across.classes;
         number += C::kConsumers * kWarpgroupThreads / kWords) {
      const auto [down, across] = params.classes_across.divide(number);
      auto offsets =
          *reinterpret_cast<const Vector<int, 4>*>(problem.tables() + first_entry + column);
      correct_border(problem, plan.down.member_of(down), plan.across.member_of(across),
                     first_entry + column, offsets.values);
      *reinterpret_cast<Vector<int, 4>*>(tables + (problem.layout.tables + number) * C::kColumns +
                                         column) = offsets;
    }
  }

  __device__ const uint32_t* of_pixel(int number, const LaneChannels& channels) const {
    const HopperPlan& plan = params.plan;
    if (!corrects || !plan.tabulates_borders) return channels.entries.first;
    const Pixel pixel = Pixel::numbered(number, params.problem);
    const int own =
        plan.down.class_of(pixel.y) * plan.across.classes + plan.across.class_of(pixel.x);
    return channels.entries.first + (params.problem.layout.tables + own) * C::kColumns;
  }

  __device__ bool are_tabulated() const { return !corrects || params.plan.tabulates_borders; }

  __device__ void correct(int number, int entry, int (&sums)[kWordChannels]) const {
    if (are_tabulated()) return;
    const Pixel pixel = Pixel::numbered(number, params.problem);
    correct_border(params.problem, pixel.y, pixel.x, entry, sums);
  }
};

// Where the packed epilogue gets its offsets.
enum class Offsets { kShared, kByPixel, kCentred };

// The epilogue that a launch takes, encoded as one number so that it is cheap to pick each round.
class EpilogueChoice {
 public:
  __device__ EpilogueChoice(const Params& params, const Constants& constants) {
    const Problem& problem = params.problem;
    const bool corrects = params.plan.pads && constants.input_zero_point != 0;
    const auto residual = static_cast<uint32_t>(residual_for(problem, constants));
    uint32_t kind = residual * kRoundings;
    if (corrects) kind = residual == 0 ? kByPixel : kByPixelAdding;
    if (problem.window_sums) kind = kCentred;
    if (constants.sums_may_wrap || (corrects && !params.plan.tabulates_borders)) kind = kGeneral;
    code_ = ptx::warp_uniform(kind + static_cast<uint32_t>(rounding_for(constants)) +
                              (corrects ? kCorrects : 0));
  }

  __device__ bool corrects() const { return code_ >= kCorrects; }

  // Calls `packed(config, offsets)` or `general()`.
  template <bool kPacked, typename Packed, typename General>
  __device__ __forceinline__ void take(Packed packed, General general) const {
    if constexpr (kPacked) {
      pick(packed, general);
    } else {
      general();
    }
  }

 private:
  template <Offsets kValue>
  using Constant = std::integral_constant<Offsets, kValue>;

  template <typename Packed, typename General>
  __device__ __forceinline__ void pick(Packed packed, General general) const {
    const auto with = [&](auto offsets) {
      return [&, offsets](auto config) { packed(config, offsets); };
    };
    const auto shared = with(Constant<Offsets::kShared>{});
    const auto by_pixel = with(Constant<Offsets::kByPixel>{});
    const auto rounding = static_cast<Rounding>(code_ % kRoundings);
    if (code_ < kRoundings) return dispatch_rounding<Residual::kNone>(rounding, shared);
    // This is the usual case in a residual network, where the input comes from a ReLU.
    if (code_ == kRoundings) {
      return shared(EpilogueConfig<Rounding::kSaturateUnsigned, Residual::kPlain>{});
    }
    if (code_ < kByPixel) return dispatch_rounding<Residual::kAny>(rounding, shared);
    const uint32_t kind = code_ % kCorrects;
    if (kind >= kGeneral) return general();
    if (kind < kByPixelAdding) return dispatch_rounding<Residual::kNone>(rounding, by_pixel);
    if (kind < kCentred) return by_pixel(EpilogueConfig<Rounding::kClamp, Residual::kAny>{});
    dispatch_rounding<Residual::kNone>(rounding, with(Constant<Offsets::kCentred>{}));
  }

  static constexpr uint32_t kRoundings = 4, kByPixel = 3 * kRoundings,
                            kByPixelAdding = 4 * kRoundings, kCentred = 5 * kRoundings,
                            kGeneral = 6 * kRoundings, kCorrects = 8 * kRoundings;
  uint32_t code_;
};

#endif  // HIGHWAY_HAS_HOPPER

}  // namespace highway_ext::int8::cuda::hopper
