// What a crew of the Hopper kernel needs, beyond fragments.cuh, to turn a unit's sums into outputs.
#pragma once

#include "int8/cuda/hopper_block.cuh"

namespace highway_ext::int8::cuda::hopper {

#if HIGHWAY_HAS_HOPPER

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
    for (int half = 0; half < 2; ++half) {
      pieces[half] = *reinterpret_cast<Piece*>(place(half, panel));
    }
  }

 private:
  __device__ uint4* place(int half, int panel) const {
    return pieces_ + (panel * 2 + half) * kCrewThreads;
  }

  uint4* pieces_;
};

// The sums go to `mended`: if anything but a wgmma wrote to them, ptxas would serialize every one.
__device__ inline void mend_fragment(const Problem& problem, const LanePixels& pixels,
                                     const LaneChannels& channels, int panel, const int* sums,
                                     int (&mended)[kFragmentSums]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int shares[kLaneChannels]{};
    if (pixels.numbers[half] != kNoPixel && channels.exist(panel)) {
      mend_border(problem, Pixel::numbered(pixels.numbers[half], problem),
                  channels.row + panel * kPanel, shares);
    }
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      mended[sum_index(half, i)] = wrapping_sum(sums[sum_index(half, i)], shares[i]);
    }
  }
}

// Which epilogue a launch takes, as one number, so that choosing it each round is cheap.
class Way {
 public:
  __device__ Way(const Params& params, const Constants& constants) {
    const uint32_t recipe = kRoundings * static_cast<int>(residual_for(params.problem, constants)) +
                            static_cast<int>(rounding_for(constants));
    const bool mends = params.pads && constants.input_zero_point != 0;
    code_ = ptx::kept_uniform((params.problem.packs(constants) ? recipe : kGeneral) +
                              (mends ? kMends : 0));
  }

  // Calls `packed(recipe, mends)` or `general(mends)`, where `mends` says whether borders need it.
  template <typename Packed, typename General>
  __device__ __forceinline__ void take(Packed packed, General general) const {
    const auto plainly = [&](auto recipe) { packed(recipe, std::false_type{}); };
    const auto rounding = static_cast<Rounding>(code_ % kRoundings);
    if (code_ < kRoundings) return dispatch_rounding<Residual::kNone>(rounding, plainly);
    // This is what follows a ReLU in a residual network.
    if (code_ == kRoundings) {
      return plainly(Recipe<Rounding::kSaturateUnsigned, Residual::kPlain>{});
    }
    if (code_ < kGeneral) return dispatch_rounding<Residual::kAny>(rounding, plainly);
    if (code_ % kMends == kGeneral) return general(code_ >= kMends);
    if (code_ < kMends + kRoundings) {
      return packed(Recipe<Rounding::kClamp, Residual::kNone>{}, std::true_type{});
    }
    packed(Recipe<Rounding::kClamp, Residual::kAny>{}, std::true_type{});
  }

 private:
  static constexpr uint32_t kRoundings = 4, kGeneral = 3 * kRoundings, kMends = 4 * kRoundings;
  uint32_t code_;
};

#endif  // HIGHWAY_HAS_HOPPER

}  // namespace highway_ext::int8::cuda::hopper
