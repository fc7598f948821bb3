// A stack's forward pass. One launch stages every layer's weights. Each direction is then one large
// product that projects every token, followed by the recurrence.
#include <ATen/ops/empty.h>

#include "rnn/call.h"
#include "rnn/executor.h"
#include "rnn/handover.h"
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
        wavefront_(executor.wavefront()),
        whole_(Chunk::whole_of(call.layer_of(0))),
        initial_{call.readable(call.stack.h_0), call.readable(call.stack.c_0)} {}

  void run() {
    scratch_.lay_out([&] { take_memory(); });
    executor_.stage({.copies = scratch_.hand_over_copies()}, recurrences_);
    for (int64_t first = 0; first < sizes_.layers; first += wavefront_.lanes) {
      const auto count =
          static_cast<int>(std::min<int64_t>(wavefront_.lanes, sizes_.layers - first));
      count == 1 ? run_layer(first) : run_wave(first, count);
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
                                               Source::of_weight(own.weight_hr, sizes_.h_size),
                                               scratch_, /*spare=*/{}));
    }
    handover_ = Handover(sizes_, wavefront_, scratch_);
    if (!save_ && !executor_.projects()) {
      for (int lane = 0; lane < (executor_.pairs() ? 2 : wavefront_.lanes); ++lane) {
        gates_.at(lane) = scratch_.matrix(sizes_.tokens, sizes_.cell.saved() * sizes_.padded);
      }
      if (sizes_.ways == 2 && !executor_.pairs()) gates_[1] = gates_[0];
    }
    const int64_t buffers =
        std::min<int64_t>(sizes_.layers - 1, save_ ? INT64_MAX : wavefront_.lanes + 1);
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
    return save_ ? call_.saved_output(results_.saved, layer)
                 : between_.at(layer % (wavefront_.lanes + 1));
  }

  Matrix undropped_output_of(int64_t layer) const {
    const bool apart = save_ && call_.saves_undropped(layer);
    return apart ? call_.saved_undropped(results_.saved, layer) : output_of(layer);
  }

  Matrix gates_of(int64_t index, int lane) const {
    return save_ ? call_.saved_gates(results_.saved, index) : gates_.at(lane);
  }

  InputFactors input_factors(int64_t index) const {
    const int64_t layer = index / sizes_.ways;
    return {layer == 0 ? input_ : output_of(layer - 1), directions_[index].weight_ih};
  }

  void run_layer(int64_t layer) {
    executor_.fork(executor_.pairs() ? 2 : 1);
    for (int way = 0; way < sizes_.ways; ++way) {
      executor_.enter(way);
      project(layer * sizes_.ways + way, way, whole_);
      recur(layer * sizes_.ways + way, way, whole_);
    }
    executor_.join();
    drop(layer, whole_);
  }

  void run_wave(int64_t first, int count) {
    const Layer layer = call_.layer_of(first);
    project(first, 0, whole_);
    executor_.fork(count);
    wavefront_.sweep(layer, count, layer.reverse, [&](int lane, const Chunk& chunk) {
      executor_.enter(lane);
      if (lane > 0) {
        executor_.follow();
        project(first + lane, lane, chunk);
      }
      recur(first + lane, lane, chunk);
      drop(first + lane, chunk);
    });
    executor_.join();
  }

  // Here and below, `index` is a direction's.
  void project(int64_t index, int lane, const Chunk& chunk) {
    if (executor_.projects()) return;
    const InputFactors factors = input_factors(index);
    executor_.multiply(chunk.of(factors.input), factors.weight_ih.transposed(),
                       sizes_.projections_in(chunk.of(gates_of(index, lane))), /*adds=*/false);
  }

  void recur(int64_t index, int lane, const Chunk& chunk) {
    const int64_t first_row = index * sizes_.batch;
    const auto final_state = [&](const at::Tensor& state) {
      return state.numel() > 0 ? Source::of(state).as_matrix().row(first_row) : nullptr;
    };
    const StatePointers before =
        handover_.before(lane, chunk, {h_0_.row(first_row), c_0_.row(first_row)});
    const StatePointers after =
        handover_.after(lane, chunk, {final_state(results_.h_n), final_state(results_.c_n)});
    const Matrix output = chunk.of(undropped_output_of(index / sizes_.ways));
    const at::Tensor& saved = results_.saved;
    executor_.recur({.layer = chunk.of(call_.layer_of(index)),
                     .bias_ih = directions_[index].bias_ih.data,
                     .bias_hh = directions_[index].bias_hh.data,
                     .h_0 = before.h,
                     .c_0 = before.c,
                     .gates = chunk.of(gates_of(index, lane)).data,
                     .cells = save_ ? chunk.of(call_.saved_cells(saved, index)).data : nullptr,
                     .output = output.part(index % sizes_.ways * sizes_.h_size, sizes_.h_size).data,
                     .output_stride = output.row_stride,
                     .h_n = after.h,
                     .c_n = after.c,
                     .masked_h = save_ ? call_.saved_masked_h(saved, index).data : nullptr,
                     .carried = handover_.carried(lane, chunk)},
                    recurrences_[index], input_factors(index));
  }

  void drop(int64_t layer, const Chunk& chunk) {
    if (layer >= sizes_.dropped) return;
    executor_.drop(call_.dropout_of(layer, chunk, undropped_output_of(layer), output_of(layer)));
  }

  const Call& call_;
  const Sizes& sizes_;
  const Results& results_;
  const bool save_;
  Executor& executor_;
  Scratch& scratch_;
  const Wavefront wavefront_;
  const Chunk whole_;
  const std::array<at::Tensor, 2> initial_;
  Handover handover_;
  Matrix input_{}, h_0_{}, c_0_{};
  c10::SmallVector<Direction, 4> directions_;
  c10::SmallVector<Recurrence, 4> recurrences_;
  // Unless the pass saves, the layers take turns in these.
  std::array<Matrix, kMostLanes> gates_{};
  std::array<Matrix, kMostLanes + 1> between_{};
};

}  // namespace

Results forward(const Stack& stack, bool save) {
  const Call call(stack);
  const Sizes& sizes = call.sizes;
  Results results{
      .output = call.empty({stack.input.size(0), stack.input.size(1), sizes.width}),
      .h_n = call.new_state(stack.h_0, sizes.h_size),
      .c_n = sizes.cell.has_memory ? call.new_state(stack.c_0, sizes.hidden) : call.empty({0}),
      .saved = at::empty({save ? sizes.tokens : 0, call.saved_bytes.total},
                         call.options.dtype(at::kByte))};
  if (sizes.tokens > 0) {
    // An arena outlives its executor, which waits for any other stream that uses it.
    std::optional<Scratch> scratch;
    execute(stack.input.device(), call.workload(/*backward=*/false), [&](Executor& executor) {
      ForwardPass(call, results, save, executor, scratch.emplace(call.options, call.dtype)).run();
    });
  }
  if (call.options.dtype() == sizes.dtype) return results;
  return {results.output.to(sizes.dtype), results.h_n.to(sizes.dtype), results.c_n.to(sizes.dtype),
          results.saved};
}

}  // namespace highway_ext::rnn
