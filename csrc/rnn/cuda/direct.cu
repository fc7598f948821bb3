// The direct path: one launch takes one step of a layer, from the weights where they lie.
//
// A block owns every cell block of four units, for a tile of rows. Its warps split the two sums,
// over the input and over h, in *pieces* of 64 bytes. Each lane loads 16 bytes of a piece from two
// rows of weights, which is an mma's layout up to a permutation of the summed dimension. A few rows
// are multiplied by plain FMAs instead, which any card and dtype has. After one barrier, a thread
// adds up the warps' partials for two units of a row, and applies the cell.
#include "common/cuda/launch.cuh"
#include "rnn/cuda/steps.cuh"
#include "rnn/cuda/tile.cuh"

namespace highway_ext::rnn::cuda {
namespace {

constexpr int kMostWarps = 8;
constexpr int kPieceLanes = 4;
constexpr int kMmaRows = 16;  // of weights

// The rows of one matrix that a lane reads. A null row is zeros.
template <typename T, int kCount>
struct Lines {
  using Part = Packed<T, sizeof(uint4) / sizeof(T)>;
  static constexpr int kSize = sizeof(Part) / sizeof(T);

  const T* rows[kCount];

  template <bool kAligned>
  __device__ __forceinline__ Part load(int i, int first, int length) const {
    Vector<T, kSize> elements{};
    if constexpr (kAligned) {
      const bool exists = rows[i] != nullptr && first < length;
      return exists ? *reinterpret_cast<const Part*>(rows[i] + first) : Part{};
    } else {
#pragma unroll
      for (int at = 0; at < kSize; ++at) {
        if (rows[i] != nullptr && first + at < length) elements[at] = rows[i][first + at];
      }
      return bit_cast<Part>(elements);
    }
  }
};

// A warp's sums for kWeights rows of weights in each lane, by FMAs. Every lane reads each row of
// the tile.
template <typename T, int kWeights>
struct FmaSums {
  static constexpr int kRows = kDirectFmaRows, kOperands = kRows, kInFlight = 8 / kWeights;
  static constexpr int kTogether = 2;  // operands whose loads are in flight at once
  AccType<T> sums[kWeights][kRows] = {};

  __device__ static int row_of(int operand) { return operand; }

  template <typename Part>
  __device__ __forceinline__ void add(const Part (&weights)[kWeights], int operand,
                                      const Part& values) {
#pragma unroll
    for (int i = 0; i < kWeights * Lines<T, 1>::kSize; ++i) {
      sums[i % kWeights][operand] += weights[i % kWeights][i / kWeights] * values[i / kWeights];
    }
  }

  // Calls store(weight, row, sum) once for each sum of the warp.
  template <typename Store>
  __device__ __forceinline__ void reduce(Store store) {
#pragma unroll
    for (int i = 0; i < kWeights * kRows; ++i) {
      AccType<T> sum = sums[i / kRows][i % kRows];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (lane_index() % kPieceLanes == 0) store(i / kRows, i % kRows, sum);
    }
  }
};

// The same on tensor cores. A lane reads one row in every eight.
template <typename T, int kWeights>
struct MmaSums {
  static constexpr int kRows = kDirectMmaRows, kOperands = kRows / kTileRows, kInFlight = 2;
  static constexpr int kTogether = kOperands;
  float4 sums[kWeights / 2][kOperands] = {};

  __device__ static int row_of(int operand) {
    return operand * kTileRows + lane_index() / kPieceLanes;
  }

  template <typename Part>
  __device__ __forceinline__ void add(const Part (&weights)[kWeights], int operand,
                                      const Part& values) {
#if HIGHWAY_HAS_AMPERE
    const auto word = [](const Part& part, int i) {
      return bit_cast<uint32_t>(ptx::cvt_rna_tf32(part.words[i]));
    };
#pragma unroll
    for (int pair = 0; pair < kWeights / 2; ++pair) {
      const Part &upper = weights[2 * pair], &lower = weights[2 * pair + 1];
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        ptx::mma_sync<T>(sums[pair][operand],
                         {word(upper, i), word(lower, i), word(upper, i + 1), word(lower, i + 1)},
                         {word(values, i), word(values, i + 1)});
      }
    }
#endif
  }

  template <typename Store>
  __device__ __forceinline__ void reduce(Store store) {
#pragma unroll
    for (int i = 0; i < kWeights / 2 * kOperands; ++i) {
      const int weight = i / kOperands * 2;
      const int row = i % kOperands * kTileRows + lane_index() % kPieceLanes * 2;
      const float4 sum = sums[i / kOperands][i % kOperands];
      store(weight, row, sum.x), store(weight, row + 1, sum.y);
      store(weight + 1, row, sum.z), store(weight + 1, row + 1, sum.w);
    }
  }
};

// Sums every `stride`-th run of adjacent pieces from `run` on. Only the first `used` operands hold
// rows.
template <bool kAligned, typename Sums, typename T, int kWeights>
__device__ __forceinline__ void multiply(const Lines<T, kWeights>& weights,
                                         const Lines<T, Sums::kOperands>& operands, int used,
                                         int length, int run, int stride, Sums& sums) {
  using Part = typename Lines<T, 1>::Part;
  constexpr int kPiece = kPieceLanes * Lines<T, 1>::kSize;
  constexpr int kInFlight = kAligned ? Sums::kInFlight : 1;
#pragma unroll 1
  for (int start = run * kInFlight * kPiece; start < length; start += kInFlight * stride * kPiece) {
    const int first = start + lane_index() % kPieceLanes * Lines<T, 1>::kSize;
    Part loaded[kInFlight][kWeights];
#pragma unroll
    for (int i = 0; i < kInFlight * kWeights; ++i) {
      loaded[i / kWeights][i % kWeights] =
          weights.template load<kAligned>(i % kWeights, first + i / kWeights * kPiece, length);
    }
    constexpr int kTogether = Sums::kTogether;
#pragma unroll
    for (int operand = 0; operand < Sums::kOperands; operand += kTogether) {
      if (operand >= used) break;
      Part values[kTogether][kInFlight];
#pragma unroll
      for (int i = 0; i < kTogether * kInFlight; ++i) {
        values[i / kInFlight][i % kInFlight] = operands.template load<kAligned>(
            operand + i / kInFlight, first + i % kInFlight * kPiece, length);
      }
#pragma unroll
      for (int i = 0; i < kTogether * kInFlight; ++i) {
        if (operand + i / kInFlight >= used) break;
        sums.add(loaded[i % kInFlight], operand + i / kInFlight,
                 values[i / kInFlight][i % kInFlight]);
      }
    }
  }
}

// The first `input_warps` warps take the input's sum, and the others h's.
template <typename T, typename Cell, template <typename, int> class SumsOf>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 2)
    rnn_direct_step(ForwardArgs args, StepBuffers buffers,
                    const HIGHWAY_GRID_CONSTANT DirectStep direct, int input_warps) {
  constexpr CellShape kShape = Cell::shape();
  constexpr int kWeights = 2 * ceil_div(kShape.blocks * kDirectUnits, kMmaRows);
  using Sums = SumsOf<T, kWeights>;
  __shared__ AccType<T> partials[kMostWarps][kWeights * kMmaRows / 2][Sums::kRows + 1];

  const Layer& layer = args.layer;
  const int warp = warp_index(), warps = blockDim.x / kWarpSize, line = lane_index() / kPieceLanes;
  const int first_unit = blockIdx.x * kDirectUnits, first_row = blockIdx.y * Sums::kRows;
  const bool of_input = warp < input_warps;
  const DirectFactors& factors = of_input ? direct.input : direct.recurrent;
  Lines<T, kWeights> weights;
#pragma unroll
  for (int i = 0; i < kWeights; ++i) {
    const int block = 2 * i + line / kDirectUnits, unit = first_unit + line % kDirectUnits;
    const int index = of_input ? block - kShape.first_projection() : kShape.gate_of(block);
    const bool exists = of_input ? index >= 0 && block < kShape.blocks : block < kShape.gates;
    const int64_t row = int64_t{index} * layer.hidden + unit;
    weights.rows[i] = exists && unit < layer.hidden
                          ? static_cast<const T*>(factors.weight) + row * factors.length
                          : nullptr;
  }

  ptx::griddepcontrol_launch_and_wait();
  Lines<T, Sums::kOperands> operands;
#pragma unroll
  for (int i = 0; i < Sums::kOperands; ++i) {
    const int row = first_row + Sums::row_of(i);
    const Sequence sequence = sequence_for(layer, row, 0);
    const bool is_cut = !of_input && direct.step == 0 && layer.drops_initial_state(sequence);
    const int64_t index = of_input ? layer.token_of(sequence, direct.step) : row;
    operands.rows[i] = direct.step < sequence.length && !is_cut
                           ? static_cast<const T*>(factors.operand) + index * factors.stride
                           : nullptr;
  }
  const int used = ceil_div(layer.batch - first_row, Sums::kRows / Sums::kOperands);
  const int run = of_input ? warp : warp - input_warps;
  const int stride = of_input ? input_warps : warps - input_warps;
  Sums sums;
  if (factors.aligned) {
    multiply<true>(weights, operands, used, factors.length, run, stride, sums);
  } else {
    multiply<false>(weights, operands, used, factors.length, run, stride, sums);
  }
  sums.reduce([&](int weight, int row, AccType<T> sum) {
    partials[warp][weight * kMmaRows / 2 + line][row] = sum;
  });
  __syncthreads();

  constexpr int kRowThreads = kDirectUnits / kStepUnits;
  const int row = threadIdx.x / kRowThreads, unit = threadIdx.x % kRowThreads * kStepUnits;
  if (row >= Sums::kRows || row >= layer.batch - first_row) return;
  take_step<T, Cell, /*kProjected=*/false>(
      args, buffers, direct.step, first_row + row, first_unit + unit, [&](Sequence, auto& z) {
  // Sums with no weights are left out, since zero times infinity is NaN.
#pragma unroll
        for (int at = 0; at < Cell::shape().blocks * kStepUnits; ++at) {
          const int block = at / kStepUnits, i = at % kStepUnits;
          if (first_unit + unit + i >= layer.hidden) continue;
#pragma unroll
          for (int from = 0; from < kMostWarps; ++from) {
            const bool counts = from < input_warps ? block >= Cell::shape().first_projection()
                                                   : block < Cell::shape().gates;
            if (counts && from < warps)
              z[block][i] += partials[from][block * kDirectUnits + unit + i][row];
          }
        }
      });
}

}  // namespace

void direct_step(const ForwardArgs& args, const Plan& plan, const StepBuffers& buffers,
                 const DirectStep& step, cudaStream_t stream) {
  // Smaller blocks can all be resident at once, and so leave no last wave.
  const bool crowded = plan.blocks * int64_t{plan.replicas} > 2 * current_device().multiprocessors;
  const int warps = crowded ? kMostWarps / 2 : kMostWarps;
  const double share = step.input.length / (1.0 * step.input.length + step.recurrent.length);
  const int input_warps = step.recurrent.operand == nullptr
                              ? warps
                              : clamp(static_cast<int>(share * warps + 0.5), 1, warps - 1);
  dispatch_cell(args.layer, [&](auto element, auto cell) {
    using T = decltype(element);
    auto kernel = rnn_direct_step<T, decltype(cell), FmaSums>;
    if constexpr (sizeof(T) <= 4) {
      if (plan.mma_warps > 0) kernel = rnn_direct_step<T, decltype(cell), MmaSums>;
    }
    Launch(dim3(plan.blocks, plan.replicas), warps * kWarpSize, stream)
        .with_dependent_launch()
        .run(kernel, args, buffers, step, input_warps);
  });
}

}  // namespace highway_ext::rnn::cuda
