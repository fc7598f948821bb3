#include "rnn/cuda/projection.h"

#include <cstddef>

namespace highway_ext::rnn {

TwoCells<ForwardArgs> share_out(const ForwardArgs& args, void* unread) {
  const Layer& layer = args.layer;
  if (layer.proj_size == 0) return {args, {}};
  ForwardArgs own = args, projection = args;
  own.layer.mask = own.h_0 = nullptr;
  own.h_n = unread;
  own.output = static_cast<std::byte*>(args.gates) +
               int64_t{layer.cell.kept} * layer.padded * size_of(layer.dtype);
  own.output_stride = int64_t{layer.cell.saved()} * layer.padded;
  projection.layer = projection_of(layer);
  projection.bias_ih = projection.bias_hh = nullptr;
  projection.gates = args.masked_h;
  return {own, projection};
}

TwoCells<BackwardArgs> share_out(const BackwardArgs& args, void* unread) {
  if (args.layer.proj_size == 0) return {args, {}};
  BackwardArgs own = args, projection = args;
  own.layer.mask = own.grad_h_n = nullptr;
  own.grad_output = {};
  own.grad_h_0 = unread;
  projection.layer = projection_of(args.layer);
  projection.grad_gates = args.grad_h;
  return {own, projection};
}

}  // namespace highway_ext::rnn
