// What a pass asks of a device. The passes themselves are written once, for the CPU and the GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "rnn/args.h"
#include "rnn/scratch.h"
#include "rnn/staging.h"
#include "rnn/wavefront.h"

namespace highway_ext::rnn {

// One pass of one stack.
struct Workload {
  bool backward;
  Layer layer;  // the first
  int64_t ways;
  int64_t overlapping;  // the layers that could run as a wavefront, or 1
  bool follows_matmul;
};

// What one direction's recurrence needs besides its arguments.
struct Recurrence {
  Matrix weight_hh{}, weight_hr{};  // as the recurrence reads them, or as `stage` does
  // Only some paths have these, which `stage` fills.
  std::byte* exchange = nullptr;
  std::byte* packed = nullptr;
};

// The factors of a direction's input projections.
struct InputFactors {
  Matrix input;      // [tokens, features]
  Matrix weight_ih;  // [any, features]
};

// An executor serves one Workload. All its layers take the same path.
class Executor {
 public:
  virtual ~Executor() = default;

  // Whether the forward recurrence projects the input itself, from unpadded matrices.
  virtual bool projects() const { return false; }
  // Whether the two directions of a layer run at the same time.
  virtual bool pairs() const { return false; }
  virtual Wavefront wavefront() const = 0;

  // These take memory from `scratch`: the first for the whole pass, and the others for a direction.
  virtual void reserve(Scratch& /*scratch*/) {}
  // `spare` must stay unused from the direction's `stage` to the end of its recurrence.
  virtual Recurrence prepare(const Source& weight_hh, const Source& weight_hr, Scratch& scratch,
                             Spare spare) = 0;
  // Returns how many rows a recurrence gives that add up to those of grad_gates. It may be none.
  virtual int64_t bias_term_rows() const { return 0; }

  // Does the jobs, and whatever `prepare` has left to do for these recurrences.
  virtual void stage(const Staging& staging, at::ArrayRef<Recurrence> recurrences) = 0;
  virtual void drop(const Dropout& job) = 0;
  // Sets `product` to left @ right, or adds that to it. The product is row-major.
  virtual void multiply(const Matrix& left, const Matrix& right, const Matrix& product,
                        bool adds) = 0;
  virtual void recur(ForwardArgs args, const Recurrence& recurrence, const InputFactors& input) = 0;
  virtual void recur(BackwardArgs args, const Recurrence& recurrence, const Matrix& bias_terms) = 0;

  // From `fork` to `join`, work in one lane need not wait for that in another. `enter` picks the
  // lane for what comes next, and `follow` makes it wait for what the lane before has been given.
  virtual void fork(int /*lanes*/) {}
  virtual void enter(int /*lane*/) {}
  virtual void follow() {}
  virtual void join() {}
};

// Makes an executor, and calls `pass` with it. It may do so several times: to time its plans, or if
// the card refuses a kernel.
void execute(at::Device device, const Workload& workload, c10::function_ref<void(Executor&)> pass);

// Only a CUDA build defines these.
namespace on_gpu {

void execute(const Workload& workload, c10::function_ref<void(Executor&)> pass);

// Converts contiguous float64 lengths to int32, and asserts that each is from 0 to `steps`.
at::Tensor checked_lengths(const at::Tensor& lengths, int64_t steps);

// Returns whether PyTorch's setting for matrix products, or for cuDNN's RNNs, allows TF32.
bool allows_tf32(bool follows_matmul = false);

// Returns whether our kernels can rival cuDNN on this card. Step by step, they can only from Ampere
// on, and then not in every dtype or with a proj_size. It reads only `layer`'s sizes.
bool suits_the_card(at::Device device, const Layer& layer);

}  // namespace on_gpu

}  // namespace highway_ext::rnn
