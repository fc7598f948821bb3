// A stack's backward pass. Each direction is the recurrence in reverse, followed by one large
// product for each gradient. One launch before each layer stages its weights, and *finishes* the
// layer above: it unpads the gradients, and sums those of the biases.
//
// Training needs the most memory here. So the layers take turns in the arena, and a gradient that
// is not yet due lends its memory to other buffers.
#include <ATen/ops/empty.h>

#include <algorithm>

#include "rnn/call.h"
#include "rnn/executor.h"
#include "rnn/ops.h"

namespace highway_ext::rnn {
namespace {

// The gradients that a pass fills. One that is not wanted is undefined.
struct Gradients {
  at::Tensor input, h_0, c_0;
  c10::SmallVector<Parameters, 4> parameters;
};

// The tensors of Incoming, as the staging jobs and the kernels can read them.
struct Given {
  at::Tensor grad_output, grad_h_n, grad_c_n, output, saved;
};

bool any_defined(const Parameters& own) {
  return own.weight_ih.defined() || own.weight_hh.defined() || own.bias_ih.defined() ||
         own.bias_hh.defined();
}

class BackwardPass {
 public:
  BackwardPass(const Call& call, const Given& given, const Gradients& gradients, Executor& executor,
               Scratch& scratch)
      : call_(call),
        sizes_(call.sizes),
        given_(given),
        gradients_(gradients),
        executor_(executor),
        scratch_(scratch),
        wants_state_(gradients.h_0.defined() || gradients.c_0.defined()) {
    if (gradients.input.defined() || wants_state_) return;
    const auto& all = gradients.parameters;
    lowest_ = (std::find_if(all.begin(), all.end(), any_defined) - all.begin()) / sizes_.ways;
  }

  void run() {
    scratch_.lay_out([&] { take_memory(); });
    for (int64_t layer = sizes_.layers - 1; layer >= lowest_; --layer) {
      executor_.stage(
          after_[layer + 1],
          at::ArrayRef<Recurrence>(recurrences_).slice(layer * sizes_.ways, sizes_.ways));
      Matrix grad_output = layer == sizes_.layers - 1 ? grad_output_ : between_.at(layer % 2);
      if (layer < sizes_.dropped && grad_output.data != nullptr) {
        executor_.drop(call_.dropout_of(layer, grad_output, between_.at(layer % 2)));
        grad_output = between_.at(layer % 2);
      }
      executor_.fork();
      for (int64_t way = 0; way < sizes_.ways; ++way) {
        if (way == 1) executor_.divert();
        run_direction(layer, way, grad_output);
        if (way == 1) executor_.join();
        add_input_gradient(layer, way);
      }
    }
    executor_.stage(after_[lowest_], {});
  }

 private:
  struct Direction {
    Matrix weight_ih;  // Each has null data if it is not needed.
    Matrix grad_weight_ih, grad_weight_hh;
  };

  void take_memory() {
    executor_.reserve(scratch_);
    directions_.assign(sizes_.directions, {});
    recurrences_.assign(sizes_.directions, {});
    after_.assign(sizes_.layers + 1, {});
    take_incoming();
    grad_gates_[0] = scratch_.matrix(sizes_.tokens, sizes_.cell.blocks * sizes_.padded);
    grad_gates_[1] =
        executor_.pairs() ? scratch_.matrix(sizes_.tokens, grad_gates_[0].columns) : grad_gates_[0];
    for (int64_t way = 0; way < sizes_.ways; ++way) {
      bias_terms_.at(way) = executor_.take_bias_terms(scratch_);
    }
    take_between();
    grad_h_0_ = state_for(gradients_.h_0);
    if (sizes_.cell.has_memory) grad_c_0_ = state_for(gradients_.c_0);
    // These two stay apart, since one launch reads a layer's products and writes the next's
    // factors.
    scratch_.overlay(lowest_, sizes_.layers - 1, [&](int64_t layer) { take_products(layer); });
    scratch_.overlay(lowest_, sizes_.layers - 1, [&](int64_t layer) { take_factors(layer); });
  }

  void take_incoming() {
    grad_h_n_ = scratch_.contiguous(Source::of(given_.grad_h_n));
    grad_c_n_ = scratch_.contiguous(Source::of(given_.grad_c_n));
    output_ = scratch_.contiguous(Source::of(given_.output));
    // So the gradient of a sum, or of half a concatenation, is read in place.
    const Source source = Source::of(given_.grad_output);
    const Matrix matrix = source.as_matrix();
    const bool in_place = source.dtype == call_.dtype && source.is_matrix() &&
                          std::max(matrix.row_stride, matrix.column_stride) <= kMaxStride;
    grad_output_ = in_place ? matrix : scratch_.contiguous(source);
  }

  // A layer of one direction is done with its output's gradient before it writes its input's, so
  // the two can be one buffer. A layer of two directions is not.
  void take_between() {
    const int64_t top = std::max(sizes_.layers - 2, sizes_.dropped - 1);
    const int64_t columns = sizes_.padded_width();
    const bool is_one = sizes_.ways == 1;
    for (int64_t layer = std::max(top - (is_one ? 0 : 1), lowest_); layer <= top; ++layer) {
      Spare spare{is_one || layer % 2 == 1 ? &gradients_.input : nullptr};
      between_.at(layer % 2) = {
          scratch_.borrow(sizes_.tokens * columns * size_of(call_.dtype), spare), call_.dtype,
          sizes_.tokens, columns, columns};
      if (is_one) between_.at(1 - layer % 2) = between_.at(layer % 2);
    }
  }

  int64_t input_columns_of(int64_t layer) const {
    return round_up(sizes_.features_of(layer), kFeatureAlignment);
  }

  void take_products(int64_t layer) {
    const int64_t columns = input_columns_of(layer), hidden = sizes_.hidden;
    if (layer == 0) {
      grad_input_ =
          product_for(layer, Source::of(gradients_.input), call_.input.size(1), columns, 0);
    }
    for (int64_t index = layer * sizes_.ways; index < (layer + 1) * sizes_.ways; ++index) {
      const Parameters& grads = gradients_.parameters[index];
      Direction& direction = directions_[index];
      if (grads.weight_ih.defined()) {
        direction.grad_weight_ih = product_for(layer, Source::of_weight(grads.weight_ih, hidden),
                                               sizes_.padded, columns, 0);
      }
      if (grads.weight_hh.defined()) {
        direction.grad_weight_hh = product_for(layer, Source::of_weight(grads.weight_hh, hidden),
                                               sizes_.padded, sizes_.padded, sizes_.cell.rotation);
      }
    }
  }

  void take_factors(int64_t layer) {
    const int64_t columns = input_columns_of(layer), hidden = sizes_.hidden;
    bool wants_weight_ih = false;
    for (int64_t index = layer * sizes_.ways; index < (layer + 1) * sizes_.ways; ++index) {
      const Parameters &own = call_.parameters[index], &grads = gradients_.parameters[index];
      recurrences_[index] = executor_.prepare(Source::of_weight(own.weight_hh, hidden), scratch_,
                                              {&grads.weight_hh, &grads.weight_ih});
      if (layer > lowest_ || gradients_.input.defined()) {
        directions_[index].weight_ih =
            scratch_.padded(Source::of_weight(own.weight_ih, hidden), sizes_.padded, columns);
      }
      wants_weight_ih |= grads.weight_ih.defined();
    }
    if (layer == 0 && wants_weight_ih) {
      // Padding has zero gradients, but must still be cleared, since zero times NaN is NaN.
      const Layer first = call_.layer_of(0);
      input_ = scratch_.padded(Source::of(call_.input), call_.input.size(1), columns,
                               first.has_padding() ? first.lengths : nullptr);
    }
    for (const Copy& job : scratch_.hand_over_copies()) after_[layer + 1].copies.push_back(job);
  }

  // Returns the matrix for the product that gives a gradient. Each of its planes has `rows` lines
  // of `columns`. Unless that is the gradient's own layout, it is copied there after the layer.
  Matrix product_for(int64_t layer, const Source& gradient, int64_t rows, int64_t columns,
                     int rotation) {
    const bool fits = gradient.sizes[1] == rows && gradient.sizes[2] == columns && rotation == 0 &&
                      gradient.dtype == call_.dtype;
    if (gradient.data == nullptr || fits) return gradient.as_matrix();
    const Matrix product = scratch_.matrix(gradient.sizes[0] * rows, columns);
    const Source padded{product.data, product.dtype, gradient.sizes, {rows * columns, columns, 1}};
    after_[layer]
        .copies.emplace_back(copy_of(padded, gradient.as_matrix(), gradient.sizes[1]))
        .rotation = rotation;
    return product;
  }

  Matrix state_for(const at::Tensor& gradient) {
    if (gradient.defined()) return Source::of(gradient).as_matrix();
    return scratch_.matrix(sizes_.directions * sizes_.batch, sizes_.hidden);
  }

  // Returns the h of a layer, which only some cells read.
  Matrix undropped_output_of(int64_t layer) const {
    if (call_.saves_undropped(layer)) return call_.saved_undropped(given_.saved, layer);
    return layer == sizes_.layers - 1 ? output_ : call_.saved_output(given_.saved, layer);
  }

  void run_direction(int64_t layer, int64_t way, const Matrix& grad_output) {
    const int64_t index = layer * sizes_.ways + way, first_row = index * sizes_.batch;
    const Direction& direction = directions_[index];
    const Matrix gates = call_.saved_gates(given_.saved, index), grad_gates = grad_gates_.at(way);
    const auto own_units = [&](const Matrix& both) -> StridedMatrix {
      return {both.part(way * sizes_.hidden, sizes_.hidden).data, both.row_stride,
              both.column_stride};
    };
    // Without bias terms, the first direction's sums read grad_gates, which the second overwrites.
    if (way == 1 && bias_terms_[0].data == nullptr) {
      executor_.stage({.sums = std::exchange(after_[layer].sums, {})}, {});
    }
    executor_.recur({.layer = call_.layer_of(index),
                     .gates = gates.data,
                     .cells = call_.saved_cells(given_.saved, index).data,
                     .output = own_units(undropped_output_of(layer)),
                     .grad_output = own_units(grad_output),
                     .grad_h_n = grad_h_n_.row(first_row),
                     .grad_c_n = grad_c_n_.row(first_row),
                     .grad_gates = grad_gates.data,
                     .grad_h_0 = grad_h_0_.row(first_row),
                     .grad_c_0 = grad_c_0_.row(first_row),
                     .wants_state = wants_state_},
                    recurrences_[index], bias_terms_.at(way));
    if (direction.grad_weight_ih.data != nullptr) {
      executor_.multiply(sizes_.projections_in(grad_gates).transposed(),
                         layer == 0 ? input_ : call_.saved_output(given_.saved, layer - 1),
                         direction.grad_weight_ih, /*adds=*/false);
    }
    if (direction.grad_weight_hh.data != nullptr) {
      executor_.multiply(grad_gates.part(0, sizes_.cell.gates * sizes_.padded).transposed(),
                         gates.part(sizes_.cell.kept * sizes_.padded, sizes_.padded),
                         direction.grad_weight_hh, /*adds=*/false);
    }
    queue_bias_sums(layer, way);
  }

  void queue_bias_sums(int64_t layer, int64_t way) {
    const Parameters& grads = gradients_.parameters[layer * sizes_.ways + way];
    const Source ih = Source::of(grads.bias_ih), hh = Source::of(grads.bias_hh);
    if (ih.data == nullptr && hh.data == nullptr) return;
    const Matrix& terms = (bias_terms_[0].data != nullptr ? bias_terms_ : grad_gates_).at(way);
    after_[layer].sums.push_back({.terms = terms.data,
                                  .grad_bias_ih = ih.data,
                                  .grad_bias_hh = hh.data,
                                  .rows = static_cast<int>(terms.rows),
                                  .hidden = static_cast<int>(sizes_.hidden),
                                  .padded = static_cast<int>(sizes_.padded),
                                  .cell = sizes_.cell,
                                  .terms_dtype = terms.dtype,
                                  .ih_dtype = ih.dtype,
                                  .hh_dtype = hh.dtype});
  }

  void add_input_gradient(int64_t layer, int64_t way) {
    const Matrix& weight_ih = directions_[layer * sizes_.ways + way].weight_ih;
    if (weight_ih.data == nullptr) return;
    executor_.multiply(sizes_.projections_in(grad_gates_.at(way)), weight_ih,
                       layer == 0 ? grad_input_ : between_.at((layer - 1) % 2), /*adds=*/way > 0);
  }

  const Call& call_;
  const Sizes& sizes_;
  const Given& given_;
  const Gradients& gradients_;
  Executor& executor_;
  Scratch& scratch_;
  const bool wants_state_;
  int64_t lowest_ = 0;  // the first layer that has a gradient to give

  Matrix input_{}, output_{}, grad_output_{}, grad_h_n_{}, grad_c_n_{};
  Matrix grad_input_{}, grad_h_0_{}, grad_c_0_{};
  c10::SmallVector<Direction, 4> directions_;
  c10::SmallVector<Recurrence, 4> recurrences_;
  std::array<Matrix, 2> grad_gates_{}, bias_terms_{};  // for each way
  std::array<Matrix, 2> between_{};  // the gradients of the even and the odd layers' outputs
  // The jobs that follow each layer. The last entry has those that come before the top one.
  c10::SmallVector<Staging, 4> after_;
};

// Each has the dtype of its readable tensor, so that autocast's cast costs no launch.
Gradients new_gradients(const Call& call, const Incoming& incoming) {
  auto wanted = incoming.wanted.begin();
  const auto like = [&](const at::Tensor& tensor) {
    if (!tensor.defined() || *wanted++ == 0) return at::Tensor();
    at::Tensor gradient = at::empty(tensor.sizes(), tensor.options());
    return call.sizes.tokens == 0 ? gradient.zero_() : gradient;
  };
  const auto state = [&](const OptionalTensor& final) {
    if (*wanted++ == 0) return at::Tensor();
    const Sizes& sizes = call.sizes;
    return sizes.tokens == 0 ? call.carried_over(final)
                             : call.empty({sizes.directions, sizes.batch, sizes.hidden});
  };
  Gradients gradients{like(call.input), state(incoming.grad_h_n), state(incoming.grad_c_n), {}};
  for (const Parameters& own : call.parameters) {
    gradients.parameters.push_back(
        {like(own.weight_ih), like(own.weight_hh), like(own.bias_ih), like(own.bias_hh)});
  }
  return gradients;
}

}  // namespace

std::vector<at::Tensor> backward(const Stack& stack, const Incoming& incoming) {
  const Call call(stack);
  const Sizes& sizes = call.sizes;
  check_incoming(stack, sizes, incoming, call.saved_bytes.total);
  if (all_within(incoming.wanted, 0, 0)) return {};
  const Gradients gradients = new_gradients(call, incoming);
  if (sizes.tokens > 0) {
    const at::Tensor& saved = incoming.saved;
    const Given given{call.readable(incoming.grad_output), call.readable(incoming.grad_h_n),
                      call.readable(incoming.grad_c_n), call.readable(incoming.output),
                      saved.is_contiguous() && is_aligned(saved)
                          ? saved
                          : saved.clone(at::MemoryFormat::Contiguous)};
    // An arena outlives its executor, which waits for any other stream that uses it.
    std::optional<Scratch> scratch;
    execute(stack.input.device(), /*backward=*/true, call.layer_of(0), sizes.ways,
            [&](Executor& executor) {
              BackwardPass(call, given, gradients, executor,
                           scratch.emplace(call.options, call.dtype))
                  .run();
            });
  }

  std::vector<at::Tensor> results;
  const auto add = [&](const at::Tensor& gradient, at::ScalarType dtype) {
    if (!gradient.defined()) return;
    const bool is_final = gradient.scalar_type() == dtype && call.options.dtype() == sizes.dtype;
    results.push_back(is_final ? gradient : gradient.to(sizes.dtype).to(dtype));
  };
  add(gradients.input, stack.input.scalar_type());
  add(gradients.h_0, sizes.dtype);
  add(gradients.c_0, sizes.dtype);
  auto weight = stack.weights.begin();
  for (const Parameters& own : gradients.parameters) {
    add(own.weight_ih, weight++->scalar_type());
    add(own.weight_hh, weight++->scalar_type());
    if (stack.has_bias_ih) add(own.bias_ih, weight++->scalar_type());
    if (stack.has_bias_hh) add(own.bias_hh, weight++->scalar_type());
  }
  return results;
}

}  // namespace highway_ext::rnn
