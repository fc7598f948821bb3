// A block computes a tile of 128 by 128, and each of its two warpgroups has 64 of the rows.
//
// The right factor's pieces come through a ring. A thread loads its share of the left factor
// straight into registers, one piece ahead, and splits it there. Each row and each column has a
// scale for each piece, so the tensor cores sum only one piece, and the pieces are added in
// float32. One warpgroup does that while the other multiplies.
//
// A thread's four terms of a slice are adjacent in memory, and so are its four columns of the
// product. The pieces are permuted to match.
#include "rnn/cuda/split_product.h"

#include <algorithm>

#include "common/cuda/launch.cuh"
#include "rnn/cuda/halves.cuh"
#include "rnn/cuda/panels.cuh"
#include "rnn/cuda/tile.cuh"

namespace highway_ext::rnn::cuda {
namespace {

constexpr int kThreads = 2 * kWarpgroupThreads, kRows = 2 * kBulkTileRows;
[[maybe_unused]] constexpr int kSliceTerms = kSplitDepth / kStageSlices;
constexpr int kHalfBytes = kSplitColumns * kPanelBytes;
[[maybe_unused]] constexpr int kStages = 4, kAhead = kStages - 2;
constexpr int kSplitThreads = kSplitColumns * kStageSlices;
constexpr int kSums = kSplitColumns / 2;

using Quad = Vector<float, 4>;

// A thread takes one slice of one column.
__global__ void __launch_bounds__(kSplitThreads) rnn_split(Matrix right, std::byte* pieces) {
#if HIGHWAY_HAS_HOPPER
  const int runs = ceil_div(right.rows, kSplitDepth);
  const int slice = threadIdx.x % kStageSlices, own = threadIdx.x / kStageSlices;
  const int64_t column = int64_t{blockIdx.x / runs} * kSplitColumns + own;
  const int64_t first = int64_t{blockIdx.x % runs} * kSplitDepth + slice * kSliceTerms;
  const float* from = static_cast<const float*>(right.data) + first * right.row_stride +
                      column * right.column_stride;
  const int64_t count = column < right.columns ? right.rows - first : 0;
  ptx::griddepcontrol_launch_and_wait();
  Vector<float, kSliceTerms> values{};
  if (right.row_stride == 1 && count >= kSliceTerms &&
      reinterpret_cast<uintptr_t>(from) % 16 == 0) {
    values = *reinterpret_cast<const decltype(values)*>(from);
  } else {
#pragma unroll
    for (int i = 0; i < kSliceTerms; ++i) values[i] = i < count ? from[i * right.row_stride] : 0;
  }
  float most = 0;
#pragma unroll
  for (int i = 0; i < kSliceTerms; i += 2) most = largest(most, values[i], values[i + 1]);
  const Scale scale(largest_in_lanes<kStageSlices>(most));

  std::byte* piece = pieces + int64_t{blockIdx.x} * kSplitPieceBytes;
  const int row = own / 16 * 16 + own % 4 / 2 * 8 + own % 16 / 4 * 2 + own % 2;
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    Vector<uint32_t, 4> high, low;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Halves halves = scale.split(values[4 * i + 2 * part], values[4 * i + 2 * part + 1]);
      high[i] = halves.high, low[i] = halves.low;
    }
    std::byte* place = piece + place_in_panels(kSplitColumns, row, slice * kSliceBytes + part * 16);
    *reinterpret_cast<decltype(high)*>(place) = high;
    *reinterpret_cast<decltype(low)*>(place + kHalfBytes) = low;
  }
  if (slice == 0) reinterpret_cast<float*>(piece + 2 * kHalfBytes)[own] = scale.down();
#endif
}

// A thread's terms of one piece of the left factor, in two adjacent rows.
struct Terms {
  Quad quads[2][kStageSlices];
};

// A row past the last reads the last, and its sums are not stored.
template <bool kRowMajor>
class LeftFactor {
 public:
  __device__ LeftFactor(const Matrix& left, int64_t row, int first_piece)
      : stride_(kRowMajor ? (row + 1 < left.rows ? left.row_stride : 0) : left.column_stride) {
    const int64_t term = int64_t{first_piece} * kSplitDepth + lane_index() % 4 * 4;
    const int64_t last = left.rows - (kRowMajor ? 1 : 2);
    next_ = static_cast<const float*>(left.data) + (row < last ? row : last) * left.row_stride +
            term * left.column_stride;
    left_ = left.columns - term;
  }

  __device__ __forceinline__ void load_next(Terms& terms) {
#pragma unroll
    for (int slice = 0; slice < kStageSlices; ++slice) {
      const int first = slice * kSliceTerms;
      if constexpr (kRowMajor) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          terms.quads[i][slice] =
              first < left_ ? *reinterpret_cast<const Quad*>(next_ + i * stride_ + first) : Quad{};
        }
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = first + i < left_
                                  ? *reinterpret_cast<const float2*>(next_ + (first + i) * stride_)
                                  : float2{};
          terms.quads[0][slice][i] = pair.x, terms.quads[1][slice][i] = pair.y;
        }
      }
    }
    next_ += kRowMajor ? kSplitDepth : kSplitDepth * stride_;
    left_ -= kSplitDepth;
  }

 private:
  const float* next_;
  int64_t stride_;  // to the second row, or else to the next term
  int left_;
};

struct SplitTerms {
  uint4 high[kStageSlices], low[kStageSlices];
  float most[2];

  __device__ __forceinline__ explicit SplitTerms(const Terms& terms) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      most[i] = 0;
#pragma unroll
      for (const Quad& quad : terms.quads[i])
        most[i] = largest(largest(most[i], quad[0], quad[1]), quad[2], quad[3]);
      most[i] = largest_in_lanes<4>(most[i]);
    }
    const Scale upper(most[0]), lower(most[1]);
#pragma unroll
    for (int slice = 0; slice < kStageSlices; ++slice) {
      const Quad &top = terms.quads[0][slice], &bottom = terms.quads[1][slice];
      const Halves a = upper.split(top[0], top[1]), b = lower.split(bottom[0], bottom[1]);
      const Halves c = upper.split(top[2], top[3]), d = lower.split(bottom[2], bottom[3]);
      high[slice] = {a.high, b.high, c.high, d.high};
      low[slice] = {a.low, b.low, c.low, d.low};
    }
  }
};

// A thread's sums are for [16 columns, pair of its four columns, row, column of the pair].
__device__ constexpr int row_of_sum(int index) { return index / 2 % 2; }
__device__ constexpr int column_of_sum(int index) { return index / 4 % 2 * 2 + index % 2; }

[[maybe_unused]] __device__ __forceinline__ void finish_products(float (&sums)[kSums]) {
  ptx::wgmma_commit_group();
  ptx::wgmma_wait_group<0>();
  ptx::fence_accumulators(sums);
}

[[maybe_unused]] __device__ __forceinline__ void add_piece(const SplitTerms& terms, uint32_t piece,
                                                           float (&sums)[kSums],
                                                           float (&totals)[kSums]) {
  const Panel high{piece / 16}, low = high + kHalfBytes;
  ptx::fence_accumulators(sums);
  ptx::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kStageSlices; ++slice) {
    ptx::wgmma_half(sums, terms.high[slice], low + slice * kSliceBytes, slice);
    ptx::wgmma_half(sums, terms.low[slice], high + slice * kSliceBytes, 1);
  }
  finish_products(sums);
  // An infinite term would make the cross terms NaN, where the product is infinite.
#pragma unroll
  for (int i = 0; i < kSums; ++i)
    sums[i] = isinf(terms.most[row_of_sum(i)]) ? 0 : sums[i] * kLowUnit;
  ptx::fence_accumulators(sums);
  ptx::wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < kStageSlices; ++slice) {
    ptx::wgmma_half(sums, terms.high[slice], high + slice * kSliceBytes, 1);
  }
  finish_products(sums);

  const float down[]{Scale(terms.most[0]).down(), Scale(terms.most[1]).down()};
  const Quad* scales = ptx::cvta_from_shared<Quad>(piece + 2 * kHalfBytes) + lane_index() % 4;
#pragma unroll
  for (int first = 0; first < kSums; first += 8) {
    const Quad of_columns = scales[first / 2];
#pragma unroll
    for (int i = first; i < first + 8; ++i) {
      totals[i] += sums[i] * (down[row_of_sum(i)] * of_columns[column_of_sum(i)]);
    }
  }
}

__device__ inline void store(Quad values, bool adds, float* place) {
  Quad& stored = *reinterpret_cast<Quad*>(place);
  if (adds) {
    const Quad before = stored;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] += before[i];
  }
  stored = values;
}

// Each blockIdx.y sums `part_pieces` pieces. If there are several, they store partials.
template <bool kRowMajor>
__global__ void __launch_bounds__(kThreads, 1)
    rnn_split_product(SplitProduct job, int part_pieces) {
#if HIGHWAY_HAS_HOPPER
  const Matrix& product = job.product;
  const int across = ceil_div(product.columns, kSplitColumns),
            runs = ceil_div(job.left.columns, kSplitDepth);
  const int column_tile = blockIdx.x % across, warp = warp_index();
  const int64_t top = int64_t{blockIdx.x / across} * kRows,
                row = top + warp * 16 + lane_index() / 4 * 2;
  const int first_piece = blockIdx.y * part_pieces, pieces = min(part_pieces, runs - first_piece);
  const int threads = top + kBulkTileRows < product.rows ? kThreads : kWarpgroupThreads;
  Ring ring(shared_memory(), shared_memory() + kStages * kSplitPieceBytes, kStages,
            kSplitPieceBytes);
  if (threadIdx.x == 0) ring.init(1, threads), ptx::fence_proxy_async_shared();
  __syncthreads();
  ptx::griddepcontrol_launch_and_wait();
  if (warp * kWarpSize >= threads) return;

  Ring ahead = ring;
  const std::byte* own =
      job.pieces + (int64_t{column_tile} * runs + first_piece) * kSplitPieceBytes;
  const auto request = [&](int piece) {
    if (warp == 0 && piece < pieces && ptx::elect_sync()) {
      ahead.fill(0, own + int64_t{piece} * kSplitPieceBytes,
                 2 * kHalfBytes + kSplitColumns * sizeof(float));
    }
    ahead.advance();
    __syncwarp();
  };
  for (int piece = 0; piece < kAhead; ++piece) request(piece);

  LeftFactor<kRowMajor> left(job.left, row, first_piece);
  Terms terms;
  left.load_next(terms);
  float sums[kSums] = {}, totals[kSums] = {};
#pragma unroll 1
  for (int piece = 0; piece < pieces; ++piece, ring.advance()) {
    const SplitTerms split_terms(terms);
    if (piece + 1 < pieces) left.load_next(terms);
    request(piece + kAhead);
    ring.full().wait(ring.phase());
    add_piece(split_terms, ring.address(), sums, totals);
    ring.empty().arrive();
  }

  const bool is_partial = gridDim.y > 1;
  const int64_t stride = is_partial ? product.columns : product.row_stride;
  float* to = is_partial
                  ? reinterpret_cast<float*>(job.partials) + blockIdx.y * product.rows * stride
                  : static_cast<float*>(product.data);
#pragma unroll
  for (int at = 0; at < kSums / 4; ++at) {
    const int first = at / 2 * 8 + at % 2 * 2;
    const int64_t column =
        int64_t{column_tile} * kSplitColumns + at / 2 * 16 + lane_index() % 4 * 4;
    if (row + at % 2 >= product.rows || column >= product.columns) continue;
    store({totals[first], totals[first + 1], totals[first + 4], totals[first + 5]},
          job.adds && !is_partial, to + (row + at % 2) * stride + column);
  }
#endif
}

__global__ void __launch_bounds__(kThreads) rnn_add_partials(SplitProduct job, int parts) {
  const Matrix& product = job.product;
  const int index = blockIdx.x * kThreads + threadIdx.x, across = product.columns / 4;
  const int quads = product.rows * across;
  ptx::griddepcontrol_launch_and_wait();
  if (index >= quads) return;
  Quad total{};
#pragma unroll 4
  for (int part = 0; part < parts; ++part) {
    const Quad terms = reinterpret_cast<const Quad*>(job.partials)[part * quads + index];
#pragma unroll
    for (int i = 0; i < 4; ++i) total[i] += terms[i];
  }
  store(
      total, job.adds,
      static_cast<float*>(product.data) + index / across * product.row_stride + index % across * 4);
}

bool has_aligned_lines(const Matrix& matrix) {
  return matrix.column_stride == 1 &&
         (reinterpret_cast<uintptr_t>(matrix.data) | (matrix.row_stride | matrix.columns) * 4) %
                 16 ==
             0;
}

}  // namespace

bool can_split(const Matrix& left, const Matrix& product) {
  return has_aligned_lines(product) &&
         (has_aligned_lines(left) || has_aligned_lines(left.transposed()));
}

void split(const Matrix& right, std::byte* pieces, cudaStream_t stream) {
  Launch(ceil_div(right.rows, kSplitDepth) * ceil_div(right.columns, kSplitColumns), kSplitThreads,
         stream)
      .with_dependent_launch()
      .run(rnn_split, right, pieces);
}

void multiply_split(const SplitProduct& job, cudaStream_t stream) {
  const Matrix& product = job.product;
  const int64_t tiles = ceil_div(product.rows, kRows) * ceil_div(product.columns, kSplitColumns);
  const int64_t runs = ceil_div(job.left.columns, kSplitDepth),
                elements = product.rows * product.columns;
  const int64_t wanted = std::min(
      {current_device().multiprocessors / tiles, runs / 2, job.partial_bytes / (elements * 4)});
  const int part_pieces = ceil_div(runs, std::max<int>(wanted, 1)),
            parts = ceil_div(runs, part_pieces);
  Launch(dim3(tiles, parts), kThreads, stream)
      .with_shared(kStages * kSplitPieceBytes + kBarrierBytes)
      .with_dependent_launch()
      .run(has_aligned_lines(job.left) ? rnn_split_product<true> : rnn_split_product<false>, job,
           part_pieces);
  if (parts == 1) return;
  Launch(ceil_div(elements / 4, kThreads), kThreads, stream)
      .with_dependent_launch()
      .run(rnn_add_partials, job, parts);
}

}  // namespace highway_ext::rnn::cuda
