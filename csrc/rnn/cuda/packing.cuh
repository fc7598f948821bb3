// The staging jobs that lay the recurrent weights out for the persistent kernels.
#pragma once

#include "rnn/cuda/copying.cuh"
#include "rnn/cuda/panels.cuh"
#include "rnn/cuda/weights.cuh"

namespace highway_ext::rnn::cuda {

// Reads a patch of weight_hh, whose top left is at `unit` of the gate that starts at `gate_row`.
template <typename T, int kUnits, int kColumns>
__device__ __forceinline__ void read_patch(const Packing& job, int64_t gate_row, int unit,
                                           int column, float (&patch)[kUnits][kColumns]) {
  with_typed<T>(job.weight_hh, job.dtype, [&](const auto* weights) {
    using Line = Vector<std::decay_t<decltype(*weights)>, kColumns>;
    weights += (gate_row + unit) * job.row_stride + column * job.column_stride;
    const uintptr_t offsets =
        reinterpret_cast<uintptr_t>(weights) | job.row_stride * sizeof(*weights);
    Line lines[kUnits] = {};
    if (unit + kUnits <= job.hidden && column + kColumns <= job.hidden && job.column_stride == 1 &&
        offsets % alignof(Line) == 0) {
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        lines[i] = *reinterpret_cast<const Line*>(weights + i * job.row_stride);
      }
    } else {
#pragma unroll
      for (int at = 0; at < kUnits * kColumns; ++at) {
        const int i = at / kColumns, j = at % kColumns;
        if (unit + i < job.hidden && column + j < job.hidden) {
          lines[i][j] = weights[i * job.row_stride + j * job.column_stride];
        }
      }
    }
#pragma unroll
    for (int at = 0; at < kUnits * kColumns; ++at) {
      patch[at / kColumns][at % kColumns] = to_acc(lines[at / kColumns][at % kColumns]);
    }
  });
}

// Returns a lane's uint4 of a fragment. It covers kHeight adjacent rows, from `top` and `left` in
// the pass's matrix, and its words take turns between those rows.
template <typename T, int kHeight, bool kForward>
__device__ __forceinline__ auto share_at(const Packing& job, int top, int left) {
  constexpr int kPerLane = sizeof(uint4) / sizeof(T), kPerWord = 4 / sizeof(T);
  constexpr int kWidth = kPerLane / kHeight;
  // The forward pass's matrix has the reordered gate rows down it, and the backward pass's across.
  const unsigned reordered = kForward ? top : left, run = reordered / kGroupUnits;
  float patch[kForward ? kHeight : kWidth][kForward ? kWidth : kHeight];
  read_patch<T>(job, int64_t{job.cell.gate_of(run % job.cell.gates)} * job.hidden,
                run / job.cell.gates * kGroupUnits + reordered % kGroupUnits, kForward ? left : top,
                patch);
  Vector<T, kPerLane> share;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int word = i / kPerWord, down = word % kHeight;
    const int across = word / kHeight * kPerWord + i % kPerWord;
    const T weight = from_acc<T>(patch[kForward ? down : across][kForward ? across : down]);
    share[i] = job.is_split ? weight : ptx::cvt_rna_tf32(weight);
  }
  return share;
}

// A thread writes one lane's share of a fragment, or 16 bytes of zeros.
//
// For mma.sync, a share covers two adjacent matrix rows (the mma's rows g and g + 8), and the same
// 8 bytes of the slice that the lane takes of an operand. For wgmma, it is half of one row, and the
// rows are in the order that gives a thread the sums of four adjacent units.
template <typename T>
__device__ void run(const Packing& job, uint32_t thread) {
  constexpr int kPerLane = sizeof(uint4) / sizeof(T), kPerSlice = kSliceBytes / sizeof(T);
  const uint32_t fragment = thread / kWarpSize, count = job.shape.height * job.shape.slices;
  if (fragment >= count) {
    thread -= count * kWarpSize;
    if (thread < job.zeroed_vectors) static_cast<uint4*>(job.zeroed)[thread] = {};
    return;
  }
  const bool forward = job.pass == Pass::kForward;
  const int lane = lane_index();
  int top = fragment / job.shape.slices * kGroupUnits;
  int left = fragment % job.shape.slices * kPerSlice;
  auto& share = static_cast<Vector<T, kPerLane>*>(job.fragments)[thread];
  if (job.path == Path::kBulk) {
    const int place = lane % kGroupUnits;
    top += place % 8 / 2 * 4 + place / 8 * 2 + place % 2, left += lane / kGroupUnits * kPerLane;
    share = forward ? share_at<T, 1, true>(job, top, left) : share_at<T, 1, false>(job, top, left);
  } else {
    top += lane / 4 * 2, left += lane % 4 * (kPerLane / 2);
    share = forward ? share_at<T, 2, true>(job, top, left) : share_at<T, 2, false>(job, top, left);
  }
}

HIGHWAY_INLINE int64_t threads_of(const Tiling& job) {
  return int64_t{job.column_tiles} * job.panels * job.columns * 2;
}

// A thread writes half of each slice in a row of a panel. A warp takes 16 columns, so that it reads
// whole sectors whichever way the weight lies.
template <typename T>
__device__ void run(const Tiling& job, uint32_t thread) {
  constexpr int kCount = 16 / sizeof(T), kPerSlice = kSliceBytes / sizeof(T);
  if (thread >= threads_of(job)) return;
  const uint32_t panel = thread / 2 / job.columns, column = thread / 2 % job.columns;
  const uint32_t along = panel % job.panels * kStageSlices * kPerSlice + thread % 2 * kCount;
  const int padded = round_up(job.terms, kAlignment),
            unit = panel / job.panels * job.units + column % job.units;
  int term_gate = along / padded, term = along % padded;
  int gate = job.cell.gate_of(column / job.units + term_gate);
  std::byte* tile = static_cast<std::byte*>(job.tiles) + int64_t{panel} * job.columns * kPanelBytes;
#pragma unroll 1
  for (int byte = thread % 2 * 16; byte < kPanelBytes; byte += kSliceBytes) {
    float values[kCopied] = {};
    if (unit < job.all_units && term_gate < job.term_gates) {
      const int64_t first =
          gate * job.gate_stride + unit * job.unit_stride + term * job.term_stride;
      with_typed<T>(job.weight, job.dtype, [&](const auto* weight) {
        read_run(weight + first, job.term_stride, min(job.terms - term, kCount), values);
      });
    }
    Vector<T, kCount> vector;
#pragma unroll
    for (int i = 0; i < kCount; ++i) vector[i] = ptx::cvt_rna_tf32(from_acc<T>(values[i]));
    *reinterpret_cast<decltype(vector)*>(tile + place_in_panels(job.columns, column, byte)) =
        vector;
    term += kPerSlice;
    if (term >= padded)
      term -= padded, ++term_gate, gate = gate + 1 < job.cell.gates ? gate + 1 : 0;
  }
}

}  // namespace highway_ext::rnn::cuda
