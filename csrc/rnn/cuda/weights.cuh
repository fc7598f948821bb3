// The recurrent weights as mma fragments, and the share of them that one MMA warp holds.
//
// Gate rows are reordered as [group, gate, 16 units], so that a block's rows are adjacent. The
// forward pass multiplies by that matrix, and the backward pass by its transpose. Either matrix is
// stored as [height, slices] fragments, and a fragment as one uint4 for each lane.
#pragma once

#include "rnn/cuda/launchers.h"
#include "rnn/cuda/tile.cuh"

namespace highway_ext::rnn::cuda {

// One warp's kHeight x `slices` fragments. The first kResidentFragments stay in registers for the
// whole sequence, and the rest stay in shared memory that only this warp uses.
template <typename T, int kHeight, int kResidentFragments>
class Weights {
 public:
  __device__ Weights(const Workspace& workspace, FragmentShape shape, int top, int first_slice,
                     int slices, int warp)
      : slices_(slices),
        spilled_(reinterpret_cast<uint4*>(shared_memory()) +
                 warp * (slices - kResidentSlices) * kHeight * kWarpSize + lane_index()) {
    const uint4* fragments = reinterpret_cast<const uint4*>(workspace.fragments) + lane_index();
    const auto fragment = [&](int fragment_row, int slice) {
      const bool exists =
          slice < slices && top + fragment_row < shape.height && first_slice + slice < shape.slices;
      return exists ? fragments[((top + fragment_row) * shape.slices + first_slice + slice) *
                                kWarpSize]
                    : uint4{};
    };
    for (int slice = kResidentSlices; slice < slices; ++slice) {
#pragma unroll
      for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row)
        spilled(fragment_row, slice) = fragment(fragment_row, slice);
    }
#pragma unroll
    for (int slice = 0; slice < kResidentSlices; ++slice) {
#pragma unroll
      for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
        resident_[slice][fragment_row] = fragment(fragment_row, slice);
      }
    }
  }

  // `operand` points at the first of this warp's slices.
  __device__ void multiply(const std::byte* operand, float4 (&sums)[kHeight]) const {
    const uint2* columns = reinterpret_cast<const uint2*>(operand) + lane_index();
    float4 accumulators[kAccumulators][kHeight] = {};
    if (slices_ < kResidentSlices) {
      multiply_resident(columns, slices_, accumulators);
    } else {
      multiply_resident(columns, kResidentSlices, accumulators);
#pragma unroll kAccumulators
      for (int slice = kResidentSlices; slice < slices_; ++slice) {
        const uint2 column = columns[slice * kWarpSize];
#pragma unroll
        for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
          ptx::mma_sync<T>(accumulators[0][fragment_row], spilled(fragment_row, slice), column);
        }
      }
    }
#pragma unroll
    for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
      const float4 &a = accumulators[0][fragment_row],
                   &b = accumulators[kAccumulators - 1][fragment_row];
      sums[fragment_row] =
          kAccumulators == 1 ? a : float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
  }

 private:
  static constexpr int kResidentSlices = kResidentFragments / kHeight;
  // A tensor core needs about four independent sums in flight to stay busy.
  static constexpr int kAccumulators = kHeight <= 2 ? 2 : 1;

  __device__ uint4& spilled(int fragment_row, int slice) const {
    return spilled_[((slice - kResidentSlices) * kHeight + fragment_row) * kWarpSize];
  }

  __device__ __forceinline__ void multiply_resident(
      const uint2* columns, int count, float4 (&accumulators)[kAccumulators][kHeight]) const {
    // The loads are issued ahead by hand, since the compiler cannot hoist them over the early exit.
    uint2 loaded[kResidentSlices + kAccumulators] = {};
#pragma unroll
    for (int slice = -kAccumulators; slice < kResidentSlices; ++slice) {
      if (slice >= count) return;
      if (slice + kAccumulators < count)
        loaded[slice + kAccumulators] = columns[(slice + kAccumulators) * kWarpSize];
      if (slice < 0) continue;
#pragma unroll
      for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
        ptx::mma_sync<T>(accumulators[slice % kAccumulators][fragment_row],
                         resident_[slice][fragment_row], loaded[slice]);
      }
    }
  }

  uint4 resident_[kResidentSlices][kHeight];
  int slices_;
  uint4* spilled_;
};

}  // namespace highway_ext::rnn::cuda
