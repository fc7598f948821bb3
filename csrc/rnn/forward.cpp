// A stack's forward pass. One launch stages every layer's weights. Each direction is then one large
// product that projects every token, followed by the recurrence.
#include <ATen/ops/empty.h>

#include "rnn/call.h"
#include "rnn/executor.h"
#include "rnn/ops.h"

namespace highway_ext::rnn {
namespace {

class ForwardPass {
 public:
  ForwardPass(const Call& call, const Results& results, bool save, Executor& executor,
              Scratch& scratch)
      : call_(call),
        sizes_(call.sizes),
        results_(results),
        save_(save),
        executor_(executor),
        scratch_(scratch),
        initial_{call.readable(call.stack.h_0), call.readable(call.stack.c_0)} {}

  void run() {
    scratch_.lay_out([&] { take_memory(); });
    executor_.stage({.copies = scratch_.hand_over_copies()}, recurrences_);
    for (int64_t layer = 0; layer < sizes_.layers; ++layer) {
      const Matrix output = output_of(layer);
      const bool apart = save_ && call_.saves_undropped(layer);
      const Matrix undropped = apart ? call_.saved_undropped(results_.saved, layer) : output;
      executor_.fork();
      for (int64_t way = 0; way < sizes_.ways; ++way) {
        if (way == 1) executor_.divert();
        run_direction(layer, way, undropped);
      }
      executor_.join();
      if (layer < sizes_.dropped) executor_.drop(call_.dropout_of(layer, undropped, output));
    }
  }

 private:
  struct Direction {
    Matrix weight_ih, bias_ih, bias_hh;
  };

  void take_memory() {
    executor_.reserve(scratch_);
    input_ = factor(Source::of(call_.input), call_.input.size(1));
    h_0_ = scratch_.contiguous(Source::of(initial_[0]));
    c_0_ = scratch_.contiguous(Source::of(initial_[1]));
    directions_.clear();
    recurrences_.clear();
    for (const Parameters& own : call_.parameters) {
      directions_.push_back({factor(Source::of_weight(own.weight_ih, sizes_.hidden), sizes_.padded),
                             scratch_.contiguous(Source::of(own.bias_ih)),
                             scratch_.contiguous(Source::of(own.bias_hh))});
      recurrences_.push_back(executor_.prepare(Source::of_weight(own.weight_hh, sizes_.hidden),
                                               scratch_, /*spare=*/{}));
    }
    if (!save_ && !executor_.projects()) {
      const int64_t columns = sizes_.cell.saved() * sizes_.padded;
      gates_[0] = scratch_.matrix(sizes_.tokens, columns);
      gates_[1] = executor_.pairs() ? scratch_.matrix(sizes_.tokens, columns) : gates_[0];
    }
    const int64_t buffers = save_ ? sizes_.layers - 1 : std::min<int64_t>(sizes_.layers - 1, 2);
    for (int64_t layer = 0; layer < buffers; ++layer) {
      if (!save_) between_.at(layer) = scratch_.matrix(sizes_.tokens, sizes_.padded_width());
      if (executor_.projects()) continue;
      scratch_.clear(output_of(layer).part(sizes_.width, sizes_.padded_width() - sizes_.width));
    }
  }

  // Stages a factor of the projections, whose planes are to have `rows` lines for cuBLAS.
  Matrix factor(const Source& source, int64_t rows) {
    if (executor_.projects()) return scratch_.contiguous(source);
    // The projections of padding are never read, so NaN there does no harm.
    return scratch_.padded(source, rows, round_up(source.sizes[2], kFeatureAlignment));
  }

  Matrix output_of(int64_t layer) const {
    if (layer == sizes_.layers - 1) return Source::of(results_.output).as_matrix();
    return save_ ? call_.saved_output(results_.saved, layer) : between_.at(layer % 2);
  }

  void run_direction(int64_t layer, int64_t way, const Matrix& output) {
    const int64_t index = layer * sizes_.ways + way, first_row = index * sizes_.batch;
    const Direction& direction = directions_[index];
    const Projection projection{layer == 0 ? input_ : output_of(layer - 1), direction.weight_ih};
    const Matrix gates = save_ ? call_.saved_gates(results_.saved, index) : gates_.at(way);
    if (!executor_.projects()) {
      executor_.multiply(projection.input, projection.weight_ih.transposed(),
                         sizes_.projections_in(gates), /*adds=*/false);
    }
    const auto final_state = [&](const at::Tensor& state) {
      return state.numel() > 0 ? Source::of(state).as_matrix().row(first_row) : nullptr;
    };
    const ForwardArgs args{.layer = call_.layer_of(index),
                           .bias_ih = direction.bias_ih.data,
                           .bias_hh = direction.bias_hh.data,
                           .h_0 = h_0_.row(first_row),
                           .c_0 = c_0_.row(first_row),
                           .gates = gates.data,
                           .cells = save_ ? call_.saved_cells(results_.saved, index).data : nullptr,
                           .output = output.part(way * sizes_.hidden, sizes_.hidden).data,
                           .output_stride = output.row_stride,
                           .h_n = final_state(results_.h_n),
                           .c_n = final_state(results_.c_n)};
    executor_.recur(args, recurrences_[index], projection);
  }

  const Call& call_;
  const Sizes& sizes_;
  const Results& results_;
  const bool save_;
  Executor& executor_;
  Scratch& scratch_;
  const std::array<at::Tensor, 2> initial_;
  Matrix input_{}, h_0_{}, c_0_{};
  c10::SmallVector<Direction, 4> directions_;
  c10::SmallVector<Recurrence, 4> recurrences_;
  // Unless the pass saves, the layers take turns in these.
  std::array<Matrix, 2> gates_{}, between_{};
};

}  // namespace

Results forward(const Stack& stack, bool save) {
  const Call call(stack);
  const Sizes& sizes = call.sizes;
  const auto final_state = [&](const OptionalTensor& initial) {
    return sizes.tokens == 0 ? call.carried_over(initial)
                             : call.empty({sizes.directions, sizes.batch, sizes.hidden});
  };
  Results results{.output = call.empty({stack.input.size(0), stack.input.size(1), sizes.width}),
                  .h_n = final_state(stack.h_0),
                  .c_n = sizes.cell.has_memory ? final_state(stack.c_0) : call.empty({0}),
                  .saved = at::empty({save ? sizes.tokens : 0, call.saved_bytes.total},
                                     call.options.dtype(at::kByte))};
  if (sizes.tokens > 0) {
    // An arena outlives its executor, which waits for any other stream that uses it.
    std::optional<Scratch> scratch;
    execute(stack.input.device(), /*backward=*/false, call.layer_of(0), sizes.ways,
            [&](Executor& executor) {
              ForwardPass(call, results, save, executor, scratch.emplace(call.options, call.dtype))
                  .run();
            });
  }
  if (call.options.dtype() == sizes.dtype) return results;
  return {results.output.to(sizes.dtype), results.h_n.to(sizes.dtype), results.c_n.to(sizes.dtype),
          results.saved};
}

}  // namespace highway_ext::rnn
