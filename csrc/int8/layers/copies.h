// Operations that compute each run of the output from one run of each input.
//
// With one run for each thread, too few loads would be in flight. So the runs are cut into kUnroll
// equal ranges, and an item loads one run from each range before it stores any.
#pragma once

#include "int8/layers/coding.h"
#include "int8/layers/indices.h"

namespace highway_ext::int8::layers {

// `RunOp` has a count of `runs`. It can `read` one run, and `write` what it has read.
template <typename RunOp, int kUnroll>
struct Unrolled {
  RunOp op;
  uint32_t items = ceil_div(op.runs, kUnroll);

  HIGHWAY_INLINE void operator()(uint32_t item) const {
    decltype(op.read(0)) held[kUnroll];
    HIGHWAY_UNROLL
    for (int range = 0; range < kUnroll; ++range) {
      const uint32_t run = item + range * items;
      held[range] = op.read(run < op.runs ? run : item);
    }
    HIGHWAY_UNROLL
    for (int range = 0; range < kUnroll; ++range) {
      const uint32_t run = item + range * items;
      if (run < op.runs) op.write(run, held[range]);
    }
  }
};

// Where the runs go in an output that may be some of the channels of a wider tensor.
template <int kRun>
class Slice {
 public:
  explicit Slice(const TypedImages& output)
      : runs_(output.channels / kRun), pitch_(static_cast<uint32_t>(output.column_stride)) {}

  HIGHWAY_INLINE uint32_t operator[](uint32_t run) const {
    const uint32_t within = runs_.split(run);
    return run * pitch_ + within * kRun;
  }

 private:
  Divisor runs_;
  uint32_t pitch_;
};

template <int kRun>
struct Copy {
  RequantizeArgs args;
  Slice<kRun> slice{args.output};
  uint32_t runs = elements_of(args.input) / kRun;

  HIGHWAY_INLINE Run<kRun> read(size_t run) const {
    return Run<kRun>::load(args.input.data + run * kRun);
  }

  HIGHWAY_INLINE void write(uint32_t run, const Run<kRun>& bytes) const {
    bytes.store(args.output.data + slice[run]);
  }
};

template <int kRun, bool kAdds>
struct Requantize {
  struct Operands {
    Run<kRun> input, residual;
  };

  RequantizeArgs args;
  Decoder decode_input{args.input.type, args.rescaling.constants.input_zero_point};
  Decoder decode_residual{args.residual.type, args.rescaling.constants.residual_zero_point};
  Writer writer{args.output, args.rescaling.constants};
  Slice<kRun> slice{args.output};
  uint32_t runs = elements_of(args.input) / kRun;

  HIGHWAY_INLINE Operands read(size_t run) const {
    return {Run<kRun>::load(args.input.data + run * kRun),
            kAdds ? Run<kRun>::load(args.residual.data + run * kRun) : Run<kRun>{}};
  }

  HIGHWAY_INLINE void write(uint32_t run, const Operands& operands) const {
    float values[kRun];
    HIGHWAY_UNROLL
    for (int i = 0; i < kRun; ++i) {
      values[i] = unfused_product(decode_input(operands.input, i), args.rescaling.multiplier);
      if constexpr (kAdds) {
        const float residual = decode_residual(operands.residual, i);
        values[i] = add_residual(values[i], residual, args.rescaling.constants);
      }
    }
    writer(values, slice[run]);
  }
};

template <int kRun>
struct Upsample {
  UpsampleArgs args;
  Grid<kRun> grid{args.input, args.output};
  uint32_t runs = elements_of(args.output) / kRun;

  HIGHWAY_INLINE int nearest(int position, float step, int extent) const {
    const float source = unfused_product(static_cast<float>(position) + args.offset, step);
    return smaller(static_cast<int>(source), extent - 1);
  }

  HIGHWAY_INLINE Run<kRun> read(uint32_t run) const {
    const auto place = grid.place_of(run);
    const int y = nearest(place.y, args.row_step, grid.height);
    const int x = nearest(place.x, args.column_step, grid.width);
    return Run<kRun>::load(args.input.data + grid.offset_of(place, y, x));
  }

  HIGHWAY_INLINE void write(size_t run, const Run<kRun>& bytes) const {
    bytes.store(args.output.data + run * kRun);
  }
};

}  // namespace highway_ext::int8::layers
