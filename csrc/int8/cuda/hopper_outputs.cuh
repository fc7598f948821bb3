// The Hopper kernel's own parts of the epilogue. The rest is in fragments.cuh.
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

// Writes to `corrected` and not in place: if anything but a wgmma wrote to the sums, ptxas would
// serialize every wgmma.
__device__ inline void correct_fragment(const Problem& problem, const LanePixels& pixels,
                                        const LaneChannels& channels, int panel, const int* sums,
                                        int (&corrected)[kFragmentSums]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int corrections[kLaneChannels]{};
    if (pixels.numbers[half] != kNoPixel && channels.exist(panel)) {
      correct_border(problem, Pixel::numbered(pixels.numbers[half], problem),
                     channels.row + panel * kPanel, corrections);
    }
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      corrected[sum_index(half, i)] = wrapping_sum(sums[sum_index(half, i)], corrections[i]);
    }
  }
}

// The epilogue that a launch takes, encoded as one number so that it is cheap to pick each round.
class EpilogueChoice {
 public:
  __device__ EpilogueChoice(const Params& params, const Constants& constants) {
    const uint32_t config = kRoundings * static_cast<int>(residual_for(params.problem, constants)) +
                            static_cast<int>(rounding_for(constants));
    const bool corrects = params.pads && constants.input_zero_point != 0;
    code_ = ptx::warp_uniform((params.problem.packs(constants) ? config : kGeneral) +
                              (corrects ? kCorrects : 0));
  }

  // Calls `packed(config, corrects)` or `general(corrects)`. `corrects` says whether the borders
  // need the zero point's correction.
  template <typename Packed, typename General>
  __device__ __forceinline__ void take(Packed packed, General general) const {
    const auto plainly = [&](auto config) { packed(config, std::false_type{}); };
    const auto rounding = static_cast<Rounding>(code_ % kRoundings);
    if (code_ < kRoundings) return dispatch_rounding<Residual::kNone>(rounding, plainly);
    // This is the usual case in a residual network, where the input comes from a ReLU.
    if (code_ == kRoundings) {
      return plainly(EpilogueConfig<Rounding::kSaturateUnsigned, Residual::kPlain>{});
    }
    if (code_ < kGeneral) return dispatch_rounding<Residual::kAny>(rounding, plainly);
    if (code_ % kCorrects == kGeneral) return general(code_ >= kCorrects);
    if (code_ < kCorrects + kRoundings) {
      return packed(EpilogueConfig<Rounding::kClamp, Residual::kNone>{}, std::true_type{});
    }
    packed(EpilogueConfig<Rounding::kClamp, Residual::kAny>{}, std::true_type{});
  }

 private:
  static constexpr uint32_t kRoundings = 4, kGeneral = 3 * kRoundings, kCorrects = 4 * kRoundings;
  uint32_t code_;
};

#endif  // HIGHWAY_HAS_HOPPER

}  // namespace highway_ext::int8::cuda::hopper
