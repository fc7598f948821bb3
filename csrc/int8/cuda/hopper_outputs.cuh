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
    for (int half = 0; half < 2; ++half)
      pieces[half] = *reinterpret_cast<Piece*>(place(half, panel));
  }

 private:
  __device__ uint4* place(int half, int panel) const {
    return pieces_ + (panel * 2 + half) * kCrewThreads;
  }

  uint4* pieces_;
};

// The copy engine pads with 0 where the zero point belongs. This gives those taps' shares back.
template <typename C>
__device__ void mend_borders(const Problem& problem, const LanePixels& pixels,
                             const LaneChannels& channels, Sums<C>& sums) {
  const Filter& filter = problem.filter;
  const auto is_inside = [&](unsigned y, unsigned x) {
    return y < problem.input.height && x < problem.input.width;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (pixels.numbers[half] == kNoPixel) continue;
    const Pixel pixel = Pixel::numbered(pixels.numbers[half], problem);
    const int top = pixel.y * filter.stride.y - problem.padding.y;
    const int left = pixel.x * filter.stride.x - problem.padding.x;
    if (is_inside(top, left) && is_inside(top + filter.span().y - 1, left + filter.span().x - 1))
      continue;
    const int* shares =
        reinterpret_cast<const int*>(problem.prepared + problem.layout.shares_at) + channels.row;
#pragma unroll 1
    for (int y = 0; y < filter.size.y; ++y) {
#pragma unroll 1
      for (int x = 0; x < filter.size.x; ++x, shares += problem.layout.all_rows()) {
        if (is_inside(top + y * filter.dilation.y, left + x * filter.dilation.x)) continue;
#pragma unroll
        for (int panel = 0; panel < C::kPanels; ++panel) {
          if (!channels.exist(panel)) break;
          const auto share =
              *reinterpret_cast<const Vector<int, kLaneChannels>*>(shares + panel * kPanel);
#pragma unroll
          for (int i = 0; i < kLaneChannels; ++i) {
            int& sum = sums[panel * kFragmentSums + sum_index(half, i)];
            sum = wrapping_sum(sum, share[i]);
          }
        }
      }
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
    code_ = ptx::kept_uniform((params.problem.packed ? recipe : kGeneral) + (mends ? kMends : 0));
  }

  __device__ bool mends_borders() const { return code_ >= kMends; }

  // Calls `packed(recipe)` or `general()`.
  template <typename Packed, typename General>
  __device__ __forceinline__ void take(Packed packed, General general) const {
    const uint32_t code = code_ % kMends;
    const auto rounding = static_cast<Rounding>(code % kRoundings);
    if (code < kRoundings) return dispatch_rounding<Residual::kNone>(rounding, packed);
    // This is what follows a ReLU in a residual network.
    if (code == kRoundings) return packed(Recipe<Rounding::kSaturateUnsigned, Residual::kPlain>{});
    if (code < kGeneral) return dispatch_rounding<Residual::kAny>(rounding, packed);
    general();
  }

 private:
  static constexpr uint32_t kRoundings = 4, kGeneral = 3 * kRoundings, kMends = 4 * kRoundings;
  uint32_t code_;
};

#endif  // HIGHWAY_HAS_HOPPER

}  // namespace highway_ext::int8::cuda::hopper
