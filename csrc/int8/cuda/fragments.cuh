// The layout of sums in tensor core accumulators, and their packed epilogue.
//
// A fragment is a warp's 16 pixels by one panel. Lane 4g + q holds pixels g and g + 8, which are
// its two *halves*. Of each pixel it holds the 16 channels from 16q on. A *line* is one of the
// pixels that a lane holds, numbered across its fragments.
#pragma once

#include "int8/cuda/epilogue.cuh"

namespace highway_ext::int8::cuda {

inline constexpr int kFragmentPixels = 16;
inline constexpr int kFragmentSums = 32;  // in each lane
inline constexpr int kLaneChannels = 16;
inline constexpr int kNoPixel = -1;

using Vector128 = Vector<uint32_t, 4>;

__device__ inline int lane_pixel() { return threadIdx.x % kWarpSize / 4; }
__device__ inline int place_in_quad() { return threadIdx.x % 4; }

// For the lane's i-th channel, these give the index of its sum, and its row of the panel's weights.
__device__ constexpr int sum_index(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }
__device__ inline int row_of(int i) { return i / 2 * 8 + place_in_quad() * 2 + i % 2; }

// The channels of a warp's panels, as one lane sees them.
struct LaneChannels {
  int first;  // among the output's
  int count;  // from there to the end of the merged group
  int width;  // the same from the first panel's start, which all lanes share
  int entry;  // the first's, in the prepared block's tables
  Entries entries;

  // `tables` start at `first_row`.
  __device__ LaneChannels(const Problem& problem, int merged_group, int first_row, Entries tables)
      : entries(tables + place_in_quad() * 4) {
    const Layout& layout = problem.layout;
    const int start = merged_group * layout.merged_outputs + first_row;
    width = min((merged_group + 1) * layout.merged_outputs, problem.output.channels) - start;
    first = start + place_in_quad() * kLaneChannels;
    count = width - place_in_quad() * kLaneChannels;
    entry = merged_group * layout.rows + first_row + place_in_quad() * 4;
  }

  // It reads the prepared block's own tables.
  __device__ LaneChannels(const Problem& problem, int merged_group, int first_row)
      : LaneChannels(problem, merged_group, first_row,
                     {problem.tables() + merged_group * problem.layout.rows + first_row,
                      problem.layout.all_rows()}) {}

  __device__ Entries of_panel(int panel) const { return entries + panel * kPanel; }
};

// The packed epilogue for one panel of kLines / 2 fragments. On entry, `vectors` holds the
// residual, if there is one. `offsets_of(line, word)` gives four offsets.
template <typename R, int kLines, typename OffsetsOf>
__device__ void pack_lines(const Problem& problem, const Constants& constants, const int* sums,
                           const Entries& entries, OffsetsOf offsets_of,
                           Vector128 (&vectors)[kLines]) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const auto multipliers = entries.word<float>(kMultipliers, word);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const Vector<int, 4> offsets = offsets_of(line, word);
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int sum = sums[line / 2 * kFragmentSums + sum_index(line % 2, 4 * word + i)];
        values[i] = scale_sum(wrapping_sum(sum, offsets[i]), multipliers[i]);
      }
      if constexpr (R::kResidual != Residual::kNone) {
        add_residuals<R::kResidual>(values, vectors[line][word], problem.residual.type, constants);
      }
      vectors[line][word] = to_bytes<R::kRounding>(values, constants);
    }
  }
}

// Subtracts the weights' zero points times the window's sum.
__device__ inline Vector<int, 4> centred(Vector<int, 4> offsets, const Entries& entries, int word,
                                         uint32_t window_sum) {
  const auto zero_points = entries.word<uint32_t>(kWeightZeroPoints, word);
#pragma unroll
  for (int i = 0; i < 4; ++i) offsets[i] = offsets[i] - zero_points[i] * window_sum;
  return offsets;
}

// A lane's 16-byte vectors in a packed tensor.
template <int kLines>
class LaneVectors {
 public:
  __device__ LaneVectors(const TypedImages& images, const int (&pixels)[kLines],
                         const LaneChannels& channels) {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      firsts_[line] = packed_address(images, pixels[line], channels.first);
      counts_[line] = pixels[line] == kNoPixel ? 0 : channels.count;
    }
  }

  __device__ bool has(int line, int panel) const { return panel * kPanel < counts_[line]; }
  __device__ Vector128& at(int line, int panel) const {
    return *reinterpret_cast<Vector128*>(firsts_[line] + panel * kPanel);
  }

  __device__ void store(int panel, const Vector128 (&vectors)[kLines]) const {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      ptx::st_global_if(has(line, panel), at(line, panel), vectors[line]);
    }
  }

 private:
  std::byte* firsts_[kLines];
  int counts_[kLines];
};

}  // namespace highway_ext::int8::cuda
