// A stack's backward pass. Each direction is the recurrence in reverse, followed by one large
// product for each gradient. A *turn* is one layer, or the layers of one wavefront. One launch
// before each turn stages its weights, and *finishes* the turn above: it unpads the gradients, and
// sums those of the biases.
//
// Training needs the most memory here. So the turns share the arena, and a gradient that is not yet
// due lends its memory to other buffers.
#include <ATen/ops/empty.h>

#include <algorithm>

#include "rnn/call.h"
#include "rnn/executor.h"
#include "rnn/handover.h"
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
         own.bias_hh.defined() || own.weight_hr.defined();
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
        wavefront_(executor.wavefront()),
        whole_(Chunk::whole_of(call.layer_of(0))),
        wants_state_(gradients.h_0.defined() || gradients.c_0.defined()) {
    if (gradients.input.defined() || wants_state_) return;
    const auto& all = gradients.parameters;
    lowest_ = (std::find_if(all.begin(), all.end(), any_defined) - all.begin()) / sizes_.ways;
  }

  void run() {
    scratch_.lay_out([&] { take_memory(); });
    for (int64_t turn = turns() - 1; turn >= 0; --turn) {
      const int64_t first = first_of(turn), count = first_of(turn + 1) - first;
      executor_.stage(
          after_[turn + 1],
          at::ArrayRef<Recurrence>(recurrences_).slice(first * sizes_.ways, count * sizes_.ways));
      count == 1 ? run_layer(first) : run_wave(first, static_cast<int>(count));
    }
    executor_.stage(after_[0], {});
  }

 private:
  struct Direction {
    Matrix weight_ih;  // Each has null data if it is not needed.
    Matrix grad_weight_ih, grad_weight_hh, grad_weight_hr;
  };

  // The buffers of whichever direction runs in a lane.
  struct Lane {
    Matrix grad_gates, grad_h;
    Matrix bias_terms;  // each chunk's in turn; null data if the recurrence gives none
  };

  int64_t turns() const { return ceil_div(sizes_.layers - lowest_, wavefront_.lanes); }
  int64_t turn_of(int64_t layer) const { return (layer - lowest_) / wavefront_.lanes; }
  int64_t first_of(int64_t turn) const {
    return std::min(lowest_ + turn * wavefront_.lanes, sizes_.layers);
  }

  void take_memory() {
    executor_.reserve(scratch_);
    directions_.assign(sizes_.directions, {});
    recurrences_.assign(sizes_.directions, {});
    after_.assign(turns() + 1, {});
    take_incoming();
    take_lanes();
    take_between();
    handover_ = Handover(sizes_, wavefront_, scratch_);
    grad_h_0_ = state_for(gradients_.h_0, sizes_.h_size);
    if (sizes_.cell.has_memory) grad_c_0_ = state_for(gradients_.c_0, sizes_.hidden);
    // These two stay apart, since one launch reads a turn's products and writes the next's factors.
    for (const auto take : {&BackwardPass::take_products, &BackwardPass::take_factors}) {
      scratch_.overlay(0, turns() - 1, [&](int64_t turn) {
        for (int64_t layer = first_of(turn); layer < first_of(turn + 1); ++layer) {
          (this->*take)(layer);
        }
      });
    }
  }

  void take_lanes() {
    const int64_t columns = sizes_.cell.blocks * sizes_.padded;
    const int64_t terms = executor_.bias_term_rows() * wavefront_.chunks(whole_.steps);
    for (int index = 0; index < sizes_.ways * wavefront_.lanes; ++index) {
      Lane& lane = lanes_.at(index);
      if (index == 1 && sizes_.ways == 2 && !executor_.pairs()) {
        lane = lanes_[0];
      } else {
        lane.grad_gates = scratch_.matrix(sizes_.tokens, columns);
        if (sizes_.proj_size > 0) lane.grad_h = scratch_.matrix(sizes_.tokens, sizes_.h_padded);
      }
      if (terms > 0) lane.bias_terms = scratch_.matrix(terms, columns, Dtype::kFloat32);
    }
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
        direction.grad_weight_hh =
            product_for(layer, Source::of_weight(grads.weight_hh, hidden), sizes_.padded,
                        sizes_.h_padded, sizes_.cell.rotation);
      }
      if (grads.weight_hr.defined()) {
        direction.grad_weight_hr =
            product_for(layer, Source::of_weight(grads.weight_hr, sizes_.h_size), sizes_.h_padded,
                        sizes_.padded, 0);
      }
    }
  }

  void take_factors(int64_t layer) {
    const int64_t columns = input_columns_of(layer), hidden = sizes_.hidden;
    bool wants_weight_ih = false;
    for (int64_t index = layer * sizes_.ways; index < (layer + 1) * sizes_.ways; ++index) {
      const Parameters &own = call_.parameters[index], &grads = gradients_.parameters[index];
      recurrences_[index] = executor_.prepare(Source::of_weight(own.weight_hh, hidden),
                                              Source::of_weight(own.weight_hr, sizes_.h_size),
                                              scratch_, {&grads.weight_hh, &grads.weight_ih});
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
    for (const Copy& job : scratch_.hand_over_copies()) {
      after_[turn_of(layer) + 1].copies.push_back(job);
    }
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
    after_[turn_of(layer)]
        .copies.emplace_back(copy_of(padded, gradient.as_matrix(), gradient.sizes[1]))
        .rotation = rotation;
    return product;
  }

  Matrix state_for(const at::Tensor& gradient, int64_t size) {
    if (gradient.defined()) return Source::of(gradient).as_matrix();
    return scratch_.matrix(sizes_.directions * sizes_.batch, size);
  }

  // Returns the h of a layer, which only some cells read.
  Matrix undropped_output_of(int64_t layer) const {
    if (call_.saves_undropped(layer)) return call_.saved_undropped(given_.saved, layer);
    return layer == sizes_.layers - 1 ? output_ : call_.saved_output(given_.saved, layer);
  }

  // Returns the gradient of a layer's output, after it has taken the chunk through any dropout.
  Matrix undrop(int64_t layer, const Chunk& chunk) {
    const Matrix& own = between_.at(layer % 2);
    const Matrix& given = layer == sizes_.layers - 1 ? grad_output_ : own;
    if (layer >= sizes_.dropped || given.data == nullptr) return given;
    executor_.drop(call_.dropout_of(layer, chunk, given, own));
    return own;
  }

  void run_layer(int64_t layer) {
    const Matrix grad_output = undrop(layer, whole_);
    executor_.fork(executor_.pairs() ? 2 : 1);
    for (int way = 0; way < sizes_.ways; ++way) {
      const int64_t index = layer * sizes_.ways + way;
      executor_.enter(way);
      // Without bias terms, the first direction's sums read grad_gates, which the second
      // overwrites.
      if (way == 1 && lanes_[0].bias_terms.data == nullptr) {
        executor_.stage({.sums = std::exchange(after_[turn_of(layer)].sums, {})}, {});
      }
      recur(index, way, whole_, grad_output);
      find_parameters_gradients(index, way, /*chunks=*/1);
      if (way + 1 == sizes_.ways) executor_.join();
      add_input_gradient(index, way, whole_);
    }
  }

  // The lowest layer gives its input's gradient whole, since `between_` may lie in that memory.
  void run_wave(int64_t first, int count) {
    const Layer sizes = call_.layer_of(first);
    executor_.fork(count);
    wavefront_.sweep(sizes, count, !sizes.reverse, [&](int lane, const Chunk& chunk) {
      const int64_t layer = first + count - 1 - lane;
      executor_.enter(lane);
      if (lane > 0) executor_.follow();
      recur(layer, lane, chunk, undrop(layer, chunk));
      if (layer > first) add_input_gradient(layer, lane, chunk);
    });
    for (int lane = 0; lane < count; ++lane) {
      executor_.enter(lane);
      find_parameters_gradients(first + count - 1 - lane, lane, wavefront_.chunks(sizes.steps));
    }
    add_input_gradient(first, count - 1, whole_);
    executor_.join();
  }

  // Here and below, `index` is a direction's.
  void recur(int64_t index, int lane, const Chunk& chunk, const Matrix& grad_output) {
    const int64_t first_row = index * sizes_.batch, terms = executor_.bias_term_rows();
    const Lane& buffers = lanes_.at(lane);
    const auto own_units = [&](const Matrix& both) -> StridedMatrix {
      return {chunk.of(both).part(index % sizes_.ways * sizes_.h_size, sizes_.h_size).data,
              both.row_stride, both.column_stride};
    };
    const StatePointers before =
        handover_.before(lane, chunk, {grad_h_n_.row(first_row), grad_c_n_.row(first_row)});
    const StatePointers after =
        handover_.after(lane, chunk, {grad_h_0_.row(first_row), grad_c_0_.row(first_row)});
    executor_.recur({.layer = chunk.of(call_.layer_of(index)),
                     .gates = chunk.of(call_.saved_gates(given_.saved, index)).data,
                     .cells = chunk.of(call_.saved_cells(given_.saved, index)).data,
                     .output = own_units(undropped_output_of(index / sizes_.ways)),
                     .grad_output = own_units(grad_output),
                     .grad_h_n = before.h,
                     .grad_c_n = before.c,
                     .grad_gates = chunk.of(buffers.grad_gates).data,
                     .grad_h_0 = after.h,
                     .grad_c_0 = after.c,
                     .grad_h = buffers.grad_h.data,
                     .wants_state = wants_state_ || !chunk.is_last,
                     .carried = handover_.carried(lane, chunk)},
                    recurrences_[index], buffers.bias_terms.row_range(chunk.index * terms, terms));
  }

  void find_parameters_gradients(int64_t index, int lane, int chunks) {
    const int64_t layer = index / sizes_.ways;
    const Direction& direction = directions_[index];
    const Lane& buffers = lanes_.at(lane);
    const auto find = [&](const Matrix& gradient, const Matrix& of_product, const Matrix& factor) {
      if (gradient.data == nullptr) return;
      executor_.multiply(of_product.transposed(), factor, gradient, /*adds=*/false);
    };
    find(direction.grad_weight_ih, sizes_.projections_in(buffers.grad_gates),
         layer == 0 ? input_ : call_.saved_output(given_.saved, layer - 1));
    find(direction.grad_weight_hh, buffers.grad_gates.part(0, sizes_.cell.gates * sizes_.padded),
         call_.saved_masked_h(given_.saved, index));
    find(direction.grad_weight_hr, buffers.grad_h,
         sizes_.last_block_of(call_.saved_gates(given_.saved, index)));
    const Matrix terms = buffers.bias_terms.row_range(0, chunks * executor_.bias_term_rows());
    queue_bias_sums(index, terms.data != nullptr ? terms : buffers.grad_gates);
  }

  void queue_bias_sums(int64_t index, const Matrix& terms) {
    const Parameters& grads = gradients_.parameters[index];
    const Source ih = Source::of(grads.bias_ih), hh = Source::of(grads.bias_hh);
    if (ih.data == nullptr && hh.data == nullptr) return;
    after_[turn_of(index / sizes_.ways)].sums.push_back({.terms = terms.data,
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

  void add_input_gradient(int64_t index, int lane, const Chunk& chunk) {
    const int64_t layer = index / sizes_.ways;
    const Matrix& weight_ih = directions_[index].weight_ih;
    if (weight_ih.data == nullptr) return;
    executor_.multiply(sizes_.projections_in(chunk.of(lanes_.at(lane).grad_gates)), weight_ih,
                       chunk.of(layer == 0 ? grad_input_ : between_.at((layer - 1) % 2)),
                       /*adds=*/index % sizes_.ways > 0);
  }

  const Call& call_;
  const Sizes& sizes_;
  const Given& given_;
  const Gradients& gradients_;
  Executor& executor_;
  Scratch& scratch_;
  const Wavefront wavefront_;
  const Chunk whole_;
  const bool wants_state_;
  int64_t lowest_ = 0;  // the first layer that has a gradient to give

  Matrix input_{}, output_{}, grad_output_{}, grad_h_n_{}, grad_c_n_{};
  Matrix grad_input_{}, grad_h_0_{}, grad_c_0_{};
  c10::SmallVector<Direction, 4> directions_;
  c10::SmallVector<Recurrence, 4> recurrences_;
  std::array<Lane, kMostLanes> lanes_{};
  Handover handover_;
  std::array<Matrix, 2> between_{};  // the gradients of the even and the odd layers' outputs
  // The jobs that follow each turn. The last entry has those that come before the top one.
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
  const auto state = [&](const OptionalTensor& final, int64_t size) {
    return *wanted++ == 0 ? at::Tensor() : call.new_state(final, size);
  };
  Gradients gradients{like(call.input),
                      state(incoming.grad_h_n, call.sizes.h_size),
                      state(incoming.grad_c_n, call.sizes.hidden),
                      {}};
  for (const Parameters& own : call.parameters) {
    gradients.parameters.push_back({like(own.weight_ih), like(own.weight_hh), like(own.bias_ih),
                                    like(own.bias_hh), like(own.weight_hr)});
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
    execute(stack.input.device(), call.workload(/*backward=*/true), [&](Executor& executor) {
      BackwardPass(call, given, gradients, executor, scratch.emplace(call.options, call.dtype))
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
    if (stack.has_weight_hr) add(own.weight_hr, weight++->scalar_type());
  }
  return results;
}

}  // namespace highway_ext::rnn
