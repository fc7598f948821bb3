// Picks the instance of the kernels for this processor, and for a layer's dtype and cell.
#include "common/cpu/choice.h"
#include "rnn/args.h"
#include "rnn/cpu/backward.h"
#include "rnn/cpu/forward.h"
#include "rnn/cpu/simd.h"

namespace highway_ext::rnn::cpu {
namespace {

template <template <typename> class Kernel, typename Target, typename Scalar, typename Args>
void dispatch_cell(const Args& args) {
  with_traits(args.layer.cell,
              [&](auto cell) { Kernel<KernelConfig<Target, Scalar, decltype(cell)>>(args).run(); });
}

template <template <typename> class Kernel, typename Target, typename Args>
void dispatch(const Args& args) {
  if (args.layer.dtype == Dtype::kFloat64) return dispatch_cell<Kernel, Target, double>(args);
  dispatch_cell<Kernel, Target, float>(args);
}

}  // namespace

void recur_forward(const ForwardArgs& args) {
  with_instruction_set(instruction_set(),
                       [&](auto target) { dispatch<Forward, decltype(target)>(args); });
}

void recur_backward(const BackwardArgs& args) {
  with_instruction_set(instruction_set(),
                       [&](auto target) { dispatch<Backward, decltype(target)>(args); });
}

}  // namespace highway_ext::rnn::cpu
