// The recurrent weights as mma fragments, and the share of them that one MMA warp holds.
//
// Gate rows are reordered as [group, gate, 16 units], so that a block's rows are adjacent. The
// forward pass multiplies by that matrix, and the backward pass by its transpose. Either matrix is
// stored as [height, slices] fragments, and a fragment as one uint4 for each lane.
#pragma once

#include "common/cuda/turing.h"
#include "rnn/cuda/grid_ptx.cuh"
#include "rnn/cuda/launchers.h"
#include "rnn/cuda/tile.cuh"

namespace highway_ext::rnn::cuda {

// Whether the architecture being compiled has tensor cores that we use for T.
template <typename T>
inline constexpr bool kHasMma = HIGHWAY_HAS_AMPERE
                                    ? sizeof(T) <= 4
                                    : (HIGHWAY_HAS_TURING != 0) && std::is_same_v<T, __half>;

// Calls `function` with `count` as a constant from kLeast to kMost, or with the nearer of those.
template <int kLeast, int kMost, typename Function>
__device__ __forceinline__ void with_constant(int count, Function function) {
  if constexpr (kLeast == kMost) {
    function(std::integral_constant<int, kMost>{});
  } else {
    constexpr int kMiddle = (kLeast + kMost) / 2;
    count <= kMiddle ? with_constant<kLeast, kMiddle>(count, function)
                     : with_constant<kMiddle + 1, kMost>(count, function);
  }
}

// Calls `function` with whether the products are to use only Turing's mma, as a type.
template <typename T, typename Function>
__device__ __forceinline__ void with_mma_kind(const Plan& plan, Function function) {
  constexpr bool kIsHalf = std::is_same_v<T, __half>;
  if (kIsHalf && (plan.as_turing || !HIGHWAY_HAS_AMPERE)) {
    function(std::bool_constant<kIsHalf>{});
  } else {
    function(std::bool_constant<!HIGHWAY_HAS_AMPERE>{});
  }
}

// Which of the packed fragments one MMA warp holds.
struct WeightShare {
  const Workspace& workspace;
  FragmentShape shape;
  int top;
  int first_slice;
  int slices;
  int warp;

  // Returns the lane's part of a fragment, which is zeros outside the share or the weights.
  __device__ uint4 fragment(int fragment_row, int slice) const {
    const bool exists =
        slice < slices && top + fragment_row < shape.height && first_slice + slice < shape.slices;
    const int index = (top + fragment_row) * shape.slices + first_slice + slice;
    return exists
               ? reinterpret_cast<const uint4*>(workspace.packed)[index * kWarpSize + lane_index()]
               : uint4{};
  }

  // Returns the lane's first place in the shared memory for what its registers do not hold.
  __device__ uint4* spilled(int resident_slices, int height) const {
    return reinterpret_cast<uint4*>(shared_memory()) +
           warp * (slices - resident_slices) * height * kWarpSize + lane_index();
  }
};

// One warp's kHeight x `slices` fragments. The first kResidentFragments stay in registers for the
// whole sequence, and the rest stay in shared memory that only this warp uses. With kAsTuring,
// T is float16 and the products use only the mma that Turing has.
template <typename T, int kHeight, int kResidentFragments, bool kAsTuring = false>
class Weights {
 public:
  static constexpr int kResidentSlices = resident_slices(kResidentFragments, kHeight, false);
  static constexpr int kLongestRun = longest_run(kHeight, false);
  static constexpr int kSlicesAtOnce = 1;

  __device__ explicit Weights(const WeightShare& share)
      : slices_(share.slices), spilled_(share.spilled(kResidentSlices, kHeight)) {
    for (int slice = kResidentSlices; slice < slices_; ++slice) {
#pragma unroll
      for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row)
        spilled(fragment_row, slice) = share.fragment(fragment_row, slice);
    }
#pragma unroll
    for (int slice = 0; slice < kResidentSlices; ++slice) {
#pragma unroll
      for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
        resident_[slice][fragment_row] = share.fragment(fragment_row, slice);
      }
    }
  }

  // Calls `use` with the number of slices to multiply from registers, as a type. A branch between
  // slices would keep their loads and products from overlapping.
  template <typename Use>
  __device__ __forceinline__ void with_resident_count(Use use) const {
    with_constant<1, kResidentSlices / kTogether>(slices_ / kTogether, [&](auto count) {
      use(std::integral_constant<int, decltype(count)::value * kTogether>{});
    });
  }

  // `operand` points at the first of this warp's slices.
  template <int kCount>
  __device__ __forceinline__ void multiply(std::integral_constant<int, kCount> /*resident*/,
                                           const std::byte* operand,
                                           float4 (&sums)[kHeight]) const {
    const uint2* columns = reinterpret_cast<const uint2*>(operand) + lane_index();
    float4 accumulators[kAccumulators][kHeight] = {};
#pragma unroll
    for (int slice = 0; slice < kCount; ++slice) {
      add_resident(slice, columns[slice * kWarpSize], accumulators[slice % kAccumulators]);
    }
#pragma unroll(kAccumulators / kTogether)
    for (int slice = kCount; kCount == kResidentSlices && slice < slices_; slice += kTogether) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        add_spilled(slice + i, columns[(slice + i) * kWarpSize], accumulators[i]);
      }
    }
#pragma unroll
    for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
      float4& sum = sums[fragment_row] = accumulators[0][fragment_row];
#pragma unroll
      for (int i = 1; i < kAccumulators; ++i) {
        const float4& other = accumulators[i][fragment_row];
        sum = {sum.x + other.x, sum.y + other.y, sum.z + other.z, sum.w + other.w};
      }
    }
  }

  // The same for an operand of `slices` that arrives in registers, in runs of kRun. Only a run of
  // kPolledSlices can have another after it. `await(first, count)` returns a run.
  template <int kRun, typename Await>
  __device__ __forceinline__ void multiply_runs(int slices, Await await,
                                                float4 (&sums)[kHeight]) const {
    static_assert(kResidentSlices <= kPolledSlices);
    auto run = await(0, kRun);
#pragma unroll
    for (float4& sum : sums) sum = {};
#pragma unroll
    for (int slice = 0; slice < kRun; ++slice) {
      slice < kResidentSlices ? add_resident(slice, run[slice], sums)
                              : add_spilled(slice, run[slice], sums);
    }
#pragma unroll 1
    for (int done = kRun; kRun == kPolledSlices && done < slices; done += kRun) {
      const int left = slices - done;
      run = await(done, left);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < left) add_spilled(done + i, run[i], sums);
      }
    }
  }

 private:
  // A tensor core needs about four independent sums in flight to stay busy.
  static constexpr int kAccumulators = kHeight == 1 ? kFlatAccumulators : kHeight == 2 ? 2 : 1;
  static constexpr int kTogether = kHeight == 1 ? kFlatAccumulators : 1;  // slices

  __device__ static void add_product(float4& sum, const uint4& fragment, const uint2& column) {
    if constexpr (kAsTuring) {
      ptx::mma_sync_m16n8k8(sum, {fragment.x, fragment.y}, column.x);
      ptx::mma_sync_m16n8k8(sum, {fragment.z, fragment.w}, column.y);
    } else {
      ptx::mma_sync<T>(sum, fragment, column);
    }
  }

  // These add the product of one slice, whose number must be a constant if it is resident.
  __device__ __forceinline__ void add_resident(int slice, uint2 column,
                                               float4 (&sums)[kHeight]) const {
#pragma unroll
    for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
      add_product(sums[fragment_row], resident_[slice][fragment_row], column);
    }
  }

  __device__ __forceinline__ void add_spilled(int slice, uint2 column,
                                              float4 (&sums)[kHeight]) const {
#pragma unroll
    for (int fragment_row = 0; fragment_row < kHeight; ++fragment_row) {
      add_product(sums[fragment_row], spilled(fragment_row, slice), column);
    }
  }

  __device__ uint4& spilled(int fragment_row, int slice) const {
    return spilled_[((slice - kResidentSlices) * kHeight + fragment_row) * kWarpSize];
  }

  uint4 resident_[kResidentSlices][kHeight];
  int slices_;
  uint4* spilled_;
};

// For a loop that is too long to have a copy for each count.
template <typename AnyWeights, int kHeight>
__device__ __forceinline__ void multiply_by(const AnyWeights& weights, const std::byte* operand,
                                            float4 (&sums)[kHeight]) {
  weights.with_resident_count([&](auto count) { weights.multiply(count, operand, sums); });
}

}  // namespace highway_ext::rnn::cuda
