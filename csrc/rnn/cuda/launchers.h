// The host functions that launch the recurrent kernels. All of them need at least one token.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "rnn/args.h"
#include "rnn/cuda/workspace.h"

namespace highway_ext::rnn::cuda {

// The persistent paths

void row_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                 cudaStream_t stream);
void block_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                   cudaStream_t stream);
void cluster_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                     cudaStream_t stream);
void grid_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                  cudaStream_t stream);
void bulk_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                  cudaStream_t stream);
void tiled_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                   cudaStream_t stream);

// `bias_terms` is [bias_term_rows, blocks, padded]. Its rows add up to those of grad_gates.
inline int bias_term_rows(const Plan& plan) {
  const TiledProduct& product = plan.products[0];
  if (plan.path == Path::kTiled) return plan.tiles * product.splits * product.cell_rows();
  if (plan.path == Path::kRow) return plan.replicas * kRowTurns;
  if (plan.path == Path::kBlock) return plan.replicas * kTileRows / 2;
  if (plan.path == Path::kBulk) return plan.replicas * plan.tiles * kBulkTileRows / 2;
  return plan.replicas * (plan.path == Path::kGrid ? plan.tiles : 1) * kTileRows;
}
void row_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                  float* bias_terms, cudaStream_t stream);
void block_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                    float* bias_terms, cudaStream_t stream);
void cluster_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                      float* bias_terms, cudaStream_t stream);
void grid_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                   float* bias_terms, cudaStream_t stream);
void bulk_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                   float* bias_terms, cudaStream_t stream);
void tiled_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                    float* bias_terms, cudaStream_t stream);

// The paths that have a launch for each step

struct StepBuffers {
  void* carried;     // acc [batch, padded]: c, or its gradient
  void* operands;    // forward [2, batch, padded], backward [batch, gates, padded]
  int64_t stride;    // from one forward operand to the other, in bytes
  const void* sums;  // acc: the operand times the recurrent weights, on the stepwise path

  // Returns the operand that a forward step multiplies. The backward pass has only the first.
  HIGHWAY_INLINE void* operand_of(int step) const {
    return static_cast<std::byte*>(operands) + step % 2 * stride;
  }
};

// These take a Projection's arguments too. A forward step's sums may be null, for zeros. Step -1
// only writes the first operand, for when h_0 itself will not do.
void forward_step(const ForwardArgs& args, const StepBuffers& buffers, int step,
                  cudaStream_t stream);
// Call this with each step from the last down to -1, and compute the sums between two calls.
void backward_step(const BackwardArgs& args, const StepBuffers& buffers, int step,
                   cudaStream_t stream);

// One of a step's two products.
struct DirectFactors {
  const void* weight;   // [any, length]
  const void* operand;  // [tokens, length] for the input, and [batch, length] or null for h
  int64_t stride;       // of the operand's rows
  int length;
  bool aligned;  // whether every row of both starts and ends on a multiple of 16 bytes
};

struct DirectStep {
  DirectFactors input;
  DirectFactors recurrent;
  int step;
};

// Takes a step, projections included. args.gates may be null unless the pass saves.
void direct_step(const ForwardArgs& args, const Plan& plan, const StepBuffers& buffers,
                 const DirectStep& step, cudaStream_t stream);

// Lengths

struct LengthsCopy {
  const double* lengths;  // [batch]
  int32_t* narrowed;      // [batch]
  int64_t batch;
  int64_t steps;
};

// Asserts that each length is a whole number from 0 to `steps`.
void narrow_lengths(const LengthsCopy& args, cudaStream_t stream);

}  // namespace highway_ext::rnn::cuda
