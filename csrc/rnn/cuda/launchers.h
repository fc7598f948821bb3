// The host functions that launch the recurrent kernels. All of them need at least one token.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "rnn/args.h"
#include "rnn/cuda/plan.h"

namespace highway_ext::rnn::cuda {

// The persistent paths

// Scratch memory for one launch. It starts with `counter_bytes` of zeros.
struct Workspace {
  std::byte* counters;
  std::byte* fragments;  // the recurrent weights, in the order that the MMA warps load them
  std::byte* exchange;
  size_t counter_bytes;
};

size_t workspace_bytes(const Layer& layer, const Plan& plan);

// Lays a workspace out in `memory`, and fills it for this pass.
Workspace prepare_workspace(Pass pass, const Layer& layer, const Plan& plan, void* memory,
                            cudaStream_t stream);

void cluster_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                     cudaStream_t stream);
void grid_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                  cudaStream_t stream);
void bulk_forward(const ForwardArgs& args, const Plan& plan, const Workspace& workspace,
                  cudaStream_t stream);

// `bias_terms` is [bias_term_rows, projections, padded]. Its rows add up to those of grad_gates.
inline int bias_term_rows(const Plan& plan) {
  if (plan.path == Path::kBulk) return plan.replicas * plan.tiles * kBulkTileRows / 2;
  return plan.replicas * (plan.path == Path::kGrid ? plan.tiles : 1) * kTileRows;
}
void cluster_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                      float* bias_terms, cudaStream_t stream);
void grid_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                   float* bias_terms, cudaStream_t stream);
void bulk_backward(const BackwardArgs& args, const Plan& plan, const Workspace& workspace,
                   float* bias_terms, cudaStream_t stream);

// The stepwise path

struct StepBuffers {
  void* state;       // state_bytes of state
  void* operand;     // forward [batch, padded], backward [batch, gates, padded]
  const void* sums;  // the operand times the recurrent weights, in the accumulator type
};

size_t state_bytes(const Layer& layer);

// Call these with `steps_done` from 0 to steps. Between two calls, compute `sums` from `operand`.
void forward_step(const ForwardArgs& args, const StepBuffers& buffers, int steps_done,
                  cudaStream_t stream);
void backward_step(const BackwardArgs& args, const StepBuffers& buffers, int steps_done,
                   cudaStream_t stream);

// Copies

struct PaddedCopy {
  Dtype dtype;
  const void* source;  // [steps, source_rows, source_columns]
  void* copy;          // [steps, rows, columns], where columns is a multiple of kFeatureAlignment
  const int32_t* lengths;  // [source_rows], or null
  int64_t steps;
  int64_t step_stride;  // of the source, in elements
  int64_t row_stride;
  int64_t column_stride;
  int64_t source_rows;
  int64_t source_columns;
  int64_t rows;
  int64_t columns;
};

void copy_padded(const PaddedCopy& args, cudaStream_t stream);

struct LengthsCopy {
  const double* lengths;  // [batch]
  int32_t* narrowed;      // [batch]
  int64_t batch;
  int64_t steps;
};

// Asserts that each length is a whole number from 0 to `steps`.
void narrow_lengths(const LengthsCopy& args, cudaStream_t stream);

}  // namespace highway_ext::rnn::cuda
