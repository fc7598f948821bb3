// The recurrent weights as mma fragments, and the share of them that one multiplier holds.
//
// Gate rows are reordered as [group, gate, 16 units], so that a block's rows are adjacent. The
// forward pass multiplies by that matrix, and the backward pass by its transpose. Either is stored
// as [height, slices] fragments, and a fragment as one uint4 for each lane.
#pragma once

#include "rnn/cuda/launchers.h"
#include "rnn/cuda/tile.cuh"

namespace highway_ext::rnn::cuda {

struct FragmentShape {
  int height;
  int slices;
};

HIGHWAY_INLINE FragmentShape fragment_shape(Pass pass, const Layer& layer) {
  const int groups = ceil_div(layer.hidden, kGroupUnits), gates = gate_count(layer.highway);
  const int slices = groups * slices_per_group(size_of(layer.dtype));
  return pass == Pass::kForward ? FragmentShape{groups * gates, slices}
                                : FragmentShape{groups, slices * gates};
}

// kHeight x `slices` fragments. The first kResidentFragments stay in registers for the whole
// sequence, and the rest in shared memory that only this warp touches.
template <typename T, int kHeight, int kResidentFragments>
class Weights {
 public:
  __device__ Weights(const Workspace& workspace, FragmentShape shape, int top, int first_slice,
                     int slices, int warp)
      : slices_(slices),
        spilled_(reinterpret_cast<uint4*>(shared_memory()) +
                 warp * (slices - kResidentSlices) * kHeight * kWarpSize + lane_index()) {
    const uint4* fragments = reinterpret_cast<const uint4*>(workspace.fragments) + lane_index();
    const auto fragment = [&](int level, int slice) {
      const bool exists =
          slice < slices && top + level < shape.height && first_slice + slice < shape.slices;
      return exists ? fragments[((top + level) * shape.slices + first_slice + slice) * kWarpSize]
                    : uint4{};
    };
    for (int slice = kResidentSlices; slice < slices; ++slice) {
#pragma unroll
      for (int level = 0; level < kHeight; ++level) spilled(level, slice) = fragment(level, slice);
    }
#pragma unroll
    for (int slice = 0; slice < kResidentSlices; ++slice) {
#pragma unroll
      for (int level = 0; level < kHeight; ++level) {
        resident_[slice][level] = fragment(level, slice);
      }
    }
  }

  // `operand` points at the first of this warp's slices.
  __device__ void multiply(const std::byte* operand, float4 (&sums)[kHeight]) const {
    const uint2* columns = reinterpret_cast<const uint2*>(operand) + lane_index();
    float4 chains[kChains][kHeight] = {};
    if (slices_ < kResidentSlices) {
      multiply_resident(columns, slices_, chains);
    } else {
      multiply_resident(columns, kResidentSlices, chains);
#pragma unroll kChains
      for (int slice = kResidentSlices; slice < slices_; ++slice) {
        const uint2 column = columns[slice * kWarpSize];
#pragma unroll
        for (int level = 0; level < kHeight; ++level) {
          ptx::mma<T>(chains[0][level], spilled(level, slice), column);
        }
      }
    }
#pragma unroll
    for (int level = 0; level < kHeight; ++level) {
      const float4 &a = chains[0][level], &b = chains[kChains - 1][level];
      sums[level] = kChains == 1 ? a : float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
  }

 private:
  static constexpr int kResidentSlices = kResidentFragments / kHeight;
  // A tensor core needs about four independent sums in flight to stay busy.
  static constexpr int kChains = kHeight <= 2 ? 2 : 1;

  __device__ uint4& spilled(int level, int slice) const {
    return spilled_[((slice - kResidentSlices) * kHeight + level) * kWarpSize];
  }

  __device__ __forceinline__ void multiply_resident(const uint2* columns, int count,
                                                    float4 (&chains)[kChains][kHeight]) const {
    // The loads run ahead by hand, since the compiler cannot lift them over the early exit.
    uint2 loaded[kResidentSlices + kChains] = {};
#pragma unroll
    for (int slice = -kChains; slice < kResidentSlices; ++slice) {
      if (slice >= count) return;
      if (slice + kChains < count) loaded[slice + kChains] = columns[(slice + kChains) * kWarpSize];
      if (slice < 0) continue;
#pragma unroll
      for (int level = 0; level < kHeight; ++level) {
        ptx::mma<T>(chains[slice % kChains][level], resident_[slice][level], loaded[slice]);
      }
    }
  }

  uint4 resident_[kResidentSlices][kHeight];
  int slices_;
  uint4* spilled_;
};

}  // namespace highway_ext::rnn::cuda
