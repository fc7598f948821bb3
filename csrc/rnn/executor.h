// What a pass asks of a device. The passes themselves are written once, for the CPU and the GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "rnn/args.h"
#include "rnn/scratch.h"
#include "rnn/staging.h"

namespace highway_ext::rnn {

// What one direction's recurrence needs besides its arguments.
struct Recurrence {
  Matrix weight_hh{};  // as the recurrence reads it, or as `stage` does
  // Only a persistent kernel has these, which `stage` fills.
  std::byte* exchange = nullptr;
  std::byte* fragments = nullptr;
};

// The factors of a direction's input projections.
struct Projection {
  Matrix input;      // [tokens, features]
  Matrix weight_ih;  // [any, features]
};

// An executor serves one pass of one stack. All its layers take the same path.
class Executor {
 public:
  virtual ~Executor() = default;

  // Whether the forward recurrence projects the input itself, from unpadded matrices.
  virtual bool projects() const { return false; }
  // Whether the two directions of a layer run at the same time.
  virtual bool pairs() const { return false; }

  // These take memory from `scratch`: the first for the whole pass, and the others for a direction.
  virtual void reserve(Scratch& /*scratch*/) {}
  // `spare` must stay unused from the direction's `stage` to the end of its recurrence.
  virtual Recurrence prepare(const Source& weight_hh, Scratch& scratch, Spare spare) = 0;
  // Returns room for rows that add up to those of grad_gates, if the recurrence gives any.
  virtual Matrix take_bias_terms(Scratch& /*scratch*/) { return {}; }

  // Does the jobs, and whatever `prepare` has left to do for these recurrences.
  virtual void stage(const Staging& staging, at::ArrayRef<Recurrence> recurrences) = 0;
  virtual void drop(const Dropout& job) = 0;
  // Sets `product` to left @ right, or adds that to it. The product is row-major.
  virtual void multiply(const Matrix& left, const Matrix& right, const Matrix& product,
                        bool adds) = 0;
  virtual void recur(ForwardArgs args, const Recurrence& recurrence,
                     const Projection& projection) = 0;
  virtual void recur(BackwardArgs args, const Recurrence& recurrence, const Matrix& bias_terms) = 0;

  // The work between `divert` and `join` need not wait for that between `fork` and `divert`.
  virtual void fork() {}
  virtual void divert() {}
  virtual void join() {}
};

// Makes an executor for `layer`, with `ways` directions, and calls `pass` with it. It may do so
// several times: to time its plans, or if the card refuses a kernel.
void execute(at::Device device, bool backward, const Layer& layer, int64_t ways,
             c10::function_ref<void(Executor&)> pass);

// Only a CUDA build defines these.
namespace on_gpu {

void execute(bool backward, const Layer& layer, int64_t ways,
             c10::function_ref<void(Executor&)> pass);

// Converts contiguous float64 lengths to int32, and asserts that each is from 0 to `steps`.
at::Tensor checked_lengths(const at::Tensor& lengths, int64_t steps);

// Returns whether float32 may use TF32. This follows PyTorch's setting for cuDNN's RNNs.
bool allows_tf32();

// Returns whether our kernels can rival cuDNN on this card. Before Ampere that takes a layer that
// is persistent in both passes. It reads only `layer`'s sizes.
bool suits_the_card(at::Device device, const Layer& layer);

}  // namespace on_gpu

}  // namespace highway_ext::rnn
