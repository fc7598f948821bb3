#include "rnn/checks.h"

#include <cmath>
#include <iomanip>

namespace highway_ext::rnn {
namespace {

void check_input(const at::Tensor& input) {
  check_dense(kCaller, "input", input);
  TORCH_CHECK_VALUE(input.dim() == 3, kCaller, ": input has shape ", input.sizes(),
                    ", but [steps, batch, features] is expected");
  check_float(kCaller, "input", input);
  const int64_t steps = input.size(0), batch = input.size(1);
  TORCH_CHECK_VALUE(std::max<int64_t>(steps, 1) <= kMaxTokens / std::max<int64_t>(batch, 1),
                    kCaller, ": input has ", steps, " steps of ", batch, " rows, but at most ",
                    kMaxTokens, " tokens are supported");
}

// Checks that `tensor`, if given, has this shape and is on the input's device. Its dtype must count
// as the input's unless another is named.
void check_tensor(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape,
                  const Stack& stack, std::optional<at::ScalarType> dtype = std::nullopt) {
  if (!tensor) return;
  check_same_device(kCaller, name, *tensor, "the input", stack.input);
  const at::ScalarType expected = dtype.value_or(counted_as(stack.input, stack.dtype));
  if (dtype || counted_as(*tensor, stack.dtype) != expected) {
    check_dtype(kCaller, name, *tensor, expected);
  }
  check_dense(kCaller, name, *tensor);
  check_shape(kCaller, name, *tensor, shape);
}

int64_t hidden_size_of(const at::Tensor& weight_hr, const Stack& stack) {
  TORCH_CHECK_VALUE(stack.cell == Lstm::kName && stack.input.is_cuda(), kCaller,
                    ": there is a weight_hr for the cell ", stack.cell, " on ",
                    stack.input.device(), ", but an lstm on a GPU is expected");
  check_dense(kCaller, "weight_hr", weight_hr);
  TORCH_CHECK_VALUE(weight_hr.dim() == 2, kCaller, ": weight_hr has shape ", weight_hr.sizes(),
                    ", but a matrix is expected");
  return checked_within(kCaller, "hidden_size", weight_hr.size(1), 1, kMaxSize);
}

// Returns every size but those of the rows.
Sizes check_structure(const Stack& stack) {
  Sizes sizes{};
  const std::optional<CellKind> cell = cell_named(stack.cell);
  TORCH_CHECK_VALUE(cell, kCaller, ": cell is '", stack.cell, "', but a cell's name is expected");
  sizes.cell = *cell;
  TORCH_CHECK_TYPE(!stack.dtype || *stack.dtype == at::kHalf || *stack.dtype == at::kBFloat16 ||
                       *stack.dtype == at::kFloat,
                   kCaller, ": autocast's dtype is ", name_of(*stack.dtype),
                   ", but float16, bfloat16 or float32 is expected");
  sizes.dtype = counted_as(stack.input, stack.dtype);
  sizes.ways = checked_within(kCaller, "ways", stack.ways, 1, 2);
  sizes.directions = static_cast<int64_t>(stack.reverse.size());
  sizes.layers = sizes.directions / sizes.ways;
  const size_t each =
      2 + (stack.has_bias_ih ? 1 : 0) + (stack.has_bias_hh ? 1 : 0) + (stack.has_weight_hr ? 1 : 0);
  TORCH_CHECK_VALUE(sizes.layers > 0 && sizes.directions % sizes.ways == 0 &&
                        stack.weights.size() == each * sizes.directions,
                    kCaller, ": there are ", stack.weights.size(), " weights and ",
                    sizes.directions, " directions, but ", each,
                    " weights for each direction are expected, and ", sizes.ways,
                    " directions for each of at least one layer");
  sizes.dropped = checked_within(kCaller, "the number of scales",
                                 static_cast<int64_t>(stack.scales.size()), 0, sizes.layers);

  const at::Tensor &weight_ih = stack.weights[0], &weight_hh = stack.weights[1];
  check_dense(kCaller, "weight_ih", weight_ih);
  check_dense(kCaller, "weight_hh", weight_hh);
  TORCH_CHECK_VALUE(weight_ih.dim() == 2 && weight_hh.dim() == 2, kCaller,
                    ": weight_ih and weight_hh have shapes ", weight_ih.sizes(), " and ",
                    weight_hh.sizes(), ", but two matrices are expected");
  sizes.features = checked_within(kCaller, "input_size", weight_ih.size(1), 1, kMaxSize);
  sizes.hidden = sizes.h_size = checked_within(
      kCaller, stack.has_weight_hr ? "proj_size" : "hidden_size", weight_hh.size(1), 1, kMaxSize);
  if (stack.has_weight_hr) {
    sizes.proj_size = sizes.h_size;
    sizes.hidden = hidden_size_of(stack.weights[each - 1], stack);
  }
  sizes.padded = round_up(sizes.hidden, kAlignment);
  sizes.h_padded = round_up(sizes.h_size, kAlignment);
  sizes.width = sizes.ways * sizes.h_size;
  return sizes;
}

void check_rows(const Stack& stack, Sizes& sizes) {
  const at::Tensor& input = stack.input;
  const OptionalTensor& starts = stack.starts;
  const int64_t longest = stack.longest.expect_int();
  sizes.tokens = input.size(0) * input.size(1);
  if (starts) check_dense(kCaller, "starts", *starts);
  TORCH_CHECK_VALUE(
      !starts || (stack.lengths && input.size(1) == 1 && longest >= 1 && longest <= sizes.tokens &&
                  starts->numel() >= 1 && starts->numel() <= kMaxTokens),
      kCaller, ": input has shape ", input.sizes(), " and longest is ", longest,
      ", but with starts, [tokens, 1, features], lengths, at least one row and a "
      "longest from 1 to tokens are expected");
  sizes.steps = starts ? longest : input.size(0);
  sizes.batch = starts ? starts->numel() : input.size(1);
  check_tensor("lengths", stack.lengths, {sizes.batch}, stack, at::kInt);
  check_tensor("starts", starts, {sizes.batch}, stack, at::kInt);
  check_tensor("resets", stack.resets, {input.size(0), input.size(1)}, stack, at::kBool);
}

void check_weights(const Stack& stack, const Sizes& sizes) {
  const int64_t projected = sizes.cell.projections * sizes.hidden;
  const int64_t recurrent = sizes.cell.gates * sizes.hidden;
  auto next = stack.weights.begin();
  for (int64_t direction = 0; direction < sizes.directions; ++direction) {
    check_tensor("weight_ih", *next++, {projected, sizes.features_of(direction / sizes.ways)},
                 stack);
    check_tensor("weight_hh", *next++, {recurrent, sizes.h_size}, stack);
    if (stack.has_bias_ih) check_tensor("bias_ih", *next++, {projected}, stack);
    if (stack.has_bias_hh) check_tensor("bias_hh", *next++, {recurrent}, stack);
    if (stack.has_weight_hr)
      check_tensor("weight_hr", *next++, {sizes.h_size, sizes.hidden}, stack);
  }
}

void check_state(const char* h_name, const OptionalTensor& h, const char* c_name,
                 const OptionalTensor& c, const Stack& stack, const Sizes& sizes) {
  TORCH_CHECK_VALUE(!c || sizes.cell.has_memory, kCaller, ": there is a ", c_name,
                    ", but the cell ", stack.cell, " has no c");
  check_tensor(h_name, h, {sizes.directions, sizes.batch, sizes.h_size}, stack);
  check_tensor(c_name, c, {sizes.directions, sizes.batch, sizes.hidden}, stack);
}

}  // namespace

Sizes check_stack(const Stack& stack) {
  const at::Tensor& input = stack.input;
  check_input(input);
  Sizes sizes = check_structure(stack);
  TORCH_CHECK_VALUE(input.size(2) == sizes.features, kCaller, ": input has ", input.size(2),
                    " features, but input_size is ", sizes.features);
  check_rows(stack, sizes);
  check_weights(stack, sizes);
  check_state("h_0", stack.h_0, "c_0", stack.c_0, stack, sizes);
  check_tensor("masks", stack.masks, {sizes.directions, sizes.batch, sizes.h_size}, stack,
               acc_type(sizes.dtype));
  TORCH_CHECK_VALUE(stack.keep || sizes.dropped == 0, kCaller, ": there are scales, but no keep");
  check_tensor("keep", stack.keep, {sizes.dropped, input.size(0), input.size(1), sizes.width},
               stack, at::kBool);
  check_device(kCaller, "input", input);
  return sizes;
}

void check_incoming(const Stack& stack, const Sizes& sizes, const Incoming& incoming,
                    int64_t saved_bytes_per_token) {
  const std::array shape{stack.input.size(0), stack.input.size(1), sizes.width};
  check_tensor("grad_output", incoming.grad_output, shape, stack);
  check_state("grad_h_n", incoming.grad_h_n, "grad_c_n", incoming.grad_c_n, stack, sizes);
  TORCH_CHECK_VALUE(incoming.output || !sizes.cell.reads_output, kCaller,
                    ": there is no output, but the cell ", stack.cell, " reads it");
  check_tensor("output", incoming.output, shape, stack);
  check_tensor("saved", incoming.saved, {sizes.tokens, saved_bytes_per_token}, stack, at::kByte);
  const std::vector<int64_t>& wanted = incoming.wanted;
  TORCH_CHECK_VALUE(wanted.size() == Incoming::kFirstWeight + stack.weights.size() &&
                        (sizes.cell.has_memory || wanted[Incoming::kFirstWeight - 1] == 0),
                    kCaller, ": wanted is ", at::IntArrayRef(wanted),
                    ", but a flag is expected for the input, h_0, any c_0 and each weight");
}

void check_lengths(const at::Tensor& lengths, const at::Tensor& input) {
  check_input(input);
  const int64_t batch = input.size(1);
  check_dense(kCaller, "lengths", lengths);
  check_dtype(kCaller, "lengths", lengths,
              at::isIntegralType(lengths.scalar_type(), /*includeBool=*/false) ||
                  lengths.is_floating_point(),
              "an integer or floating-point one");
  TORCH_CHECK_VALUE(lengths.dim() == 1 && lengths.size(0) == batch, kCaller, ": lengths has shape ",
                    lengths.sizes(), ", but the input has ", batch, " rows");
}

void check_length_values(const at::Tensor& lengths, int64_t steps) {
  const auto values = lengths.accessor<double, 1>();
  for (int64_t row = 0; row < values.size(0); ++row) {
    const double length = values[row];
    const auto found = [&] {
      return c10::str(kCaller, ": lengths[", row, "] is ", std::setprecision(17), length);
    };
    TORCH_CHECK_VALUE(length == std::trunc(length), found(), ", but a whole number is expected");
    TORCH_CHECK_VALUE(length >= 0, found(), ", but a length cannot be negative");
    TORCH_CHECK_VALUE(length <= static_cast<double>(steps), found(), ", but the input has ", steps,
                      " steps");
  }
}

}  // namespace highway_ext::rnn
