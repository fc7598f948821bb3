// Fills the prepared block that layout.h describes. A thread block does one row, which is one
// output channel: its weights, its table entries and its corrections for the input zero point. One
// more thread block writes the Header. Each asserts that its own scales and zero points are valid.
#include "common/cuda/assert.cuh"
#include "common/cuda/launch.cuh"
#include "int8/cuda/epilogue.cuh"
#include "int8/cuda/launchers.h"

namespace highway_ext::int8::cuda {
namespace {

constexpr int kMostThreads = 512;
constexpr int kMostSummedTaps = 64;

// A block's sums of its row's weights.
struct WeightSums {
  uint32_t total;
  int taps[kMostSummedTaps];
};

struct Params : PrepareArgs {
  Layout layout;
  Divisor rows, taps, width, group_outputs, pixel_channels;
};

// One output channel's weights, less their zero point. A spare row's are zero. The kernel is so
// short that fetching its code takes much of its time, so each kind has its own, as does the usual
// dense filter: one limb, no folded columns, and few enough taps to sum.
template <Kind kKind, bool kIsUsual>
class Row {
 public:
  __device__ Row(const Params& params, int number) : params_(params) {
    const Layout& layout = params.layout;
    const Quantization& q = params.quantization;
    const auto [merged_group, row] = params.rows.divide(number);
    merged_group_ = merged_group;
    row_ = row;
    place_ = kKind == Kind::kDepthwise ? row : channel_of_row(row);
    channel_ = merged_group * layout.merged_outputs + place_;
    entry_ = merged_group * layout.rows +
             (kKind == Kind::kDepthwise ? place_ : entry_of_channel(place_));
    exists_ = place_ < layout.merged_outputs && channel_ < params.filter.outputs;
    if (!exists_) return;
    // Flipping the top bit makes either type an int8.
    flip_ = q.weight_type == Element::kUInt8 ? 128 : 0;
    zero_point_ = layout.centres() ? 0 : q.weight_zero_point.at(channel_) - flip_;
    sign_ = zero_point_ == -128 ? -1 : 1;
  }

  __device__ bool exists() const { return exists_; }
  __device__ int channel() const { return channel_; }

  // Whether each tap's weights are summed as they are written, which saves reading them again.
  __device__ bool sums_as_it_writes() const {
    return kIsUsual || (kKind == Kind::kDense && params_.filter.taps() <= kMostSummedTaps);
  }

  __device__ void write_weights(WeightSums& sums) const {
    if constexpr (kKind == Kind::kDense) write_dense(sums);
    if constexpr (kKind == Kind::kStem) write_stem();
    if constexpr (kKind == Kind::kDepthwise) write_depthwise();
  }

  // The kernels multiply the input as it is, so the offset subtracts the zero point times the sum
  // of the weights.
  __device__ void write_entries(WeightSums& sums) const {
    const Layout& layout = params_.layout;
    const Quantization& q = params_.quantization;
    const int zero_point = input_origin();
    uint32_t corrections = zero_point == 0 ? 0 : write_corrections(zero_point, sums);
    // The last warp has the fewest weights to write.
    if (threadIdx.x != blockDim.x - 1) return;
    const uint32_t bias = exists_ ? params_.bias.at(channel_) : 0;
    const int centre = layout.centres() && exists_ ? q.weight_zero_point.at(channel_) - flip_ : 0;
    // The depthwise kernel sums its windows as they are, with the input's zero point in them.
    if (kKind == Kind::kDepthwise) corrections -= zero_point * centre * params_.filter.taps();
    // A load that followed a store could not start until the loads before it had ended.
    const float multiplier = exists_ ? multiplier_of(q, channel_) : 0;
    const bool is_curved = exists_ && layout.tables > kGains;
    const float gain = is_curved ? gain_of(q, channel_) : 0;
    const float slope = is_curved ? q.negative_slope.at(channel_) : 0;
    const auto set = [&](Table table, auto value) {
      auto* tables = reinterpret_cast<decltype(value)*>(params_.prepared + layout.tables_at);
      tables[table * layout.all_rows() + entry_] = value;
    };
    set(kOffsets, sign_ * bias - corrections);
    set(kMultipliers, copysignf(multiplier, sign_));
    if (layout.tables > kGains) {
      set(kGains, gain);
      set(kSlopes, slope);
    }
    if (layout.centres()) set(kWeightZeroPoints, centre);
    if (exists_) reinterpret_cast<uint32_t*>(params_.prepared + layout.biases_at)[channel_] = bias;
  }

 private:
  __device__ int input_origin() const {
    const Quantization& q = params_.quantization;
    // The depthwise kernel turns uint8 into int8.
    const bool is_turned = kKind == Kind::kDepthwise && q.input_type == Element::kUInt8;
    return q.input_zero_point.at() - (is_turned ? 128 : 0);
  }

  __device__ int centered(int byte) const {
    return sign_ * (static_cast<int8_t>(byte ^ flip_) - zero_point_);
  }

  // Returns a weight's byte. In a filter of folded columns, `input` counts the taps too.
  __device__ int byte_at(int input, int y, int x) const {
    const TypedImages& weights = params_.weight;
    const Filter& filter = params_.filter;
    if (!exists_ || input >= filter.inputs || y >= filter.size.y || x >= filter.size.x)
      return zero_point_ ^ flip_;
    const auto [tap, channel] = params_.pixel_channels.divide(input);
    return static_cast<int>(weights.data[weights.index(channel_, channel, y, x + tap)]);
  }

  __device__ int weight(int input, int y, int x) const { return centered(byte_at(input, y, x)); }

  template <int kWords, typename Value>
  __device__ void write(int64_t step, int byte, Value value) const {
    const Layout& layout = params_.layout;
    Vector<uint32_t, kWords> words;
#pragma unroll
    for (int i = 0; i < 4 * kWords; i += 4) {
      words[i / 4] = low_bytes(value(i), value(i + 1), value(i + 2), value(i + 3));
    }
    const int offset = row_ * layout.chunk + byte;
    *reinterpret_cast<Vector<uint32_t, kWords>*>(
        params_.prepared + layout.step_at(merged_group_, step) +
        (kKind == Kind::kDepthwise ? offset : swizzle(offset, layout.chunk))) = words;
  }

  // A second limb lies `gap` steps after the first.
  template <int kWords, typename Value>
  __device__ void write_limbs(int step, int gap, int byte, Value value) const {
    const auto first = [&](int i) { return clamp(value(i), -128, 127); };
    write<kWords>(step, byte, first);
    if (params_.layout.limbs == 1) return;
    write<kWords>(step + gap, byte, [&](int i) { return value(i) - first(i); });
  }

  // Neighbouring threads take neighbouring taps, which the usual layout keeps together.
  __device__ void write_dense(WeightSums& sums) const {
    const Layout& layout = params_.layout;
    const Filter& filter = params_.filter;
    const TypedImages& weights = params_.weight;
    const int group_start = params_.group_outputs.divide(place_).quotient * filter.inputs;
    const int vectors = layout.chunk_of(layout.passes) * layout.chunk / kVectorBytes;
    const unsigned inputs = exists_ ? filter.inputs : 0;
    const bool has_origin = input_origin() != 0;
    for (int item = threadIdx.x; item < vectors * filter.taps(); item += blockDim.x) {
      const auto [vector, tap] = params_.taps.divide(item);
      const auto [y, x] = params_.width.divide(tap);
      const int first = vector * kVectorBytes - group_start;
      const std::byte* source = weights.data + weights.index(channel_, first, y, x);
      int bytes[kVectorBytes];
      if (kIsUsual || filter.inputs == weights.channels) {
#pragma unroll
        for (int i = 0; i < kVectorBytes; ++i, source += weights.channel_stride) {
          bytes[i] = first + i < inputs ? static_cast<int>(*source) : zero_point_ ^ flip_;
        }
      } else {
#pragma unroll
        for (int i = 0; i < kVectorBytes; ++i) bytes[i] = byte_at(first + i, y, x);
      }
      if (sums_as_it_writes() && has_origin) {
        int sum = 0;
#pragma unroll
        for (const int byte : bytes) sum += centered(byte);
        atomicAdd(&sums.taps[tap], sum);
      }
      const int chunk = vector * kVectorBytes >> (__ffs(layout.chunk) - 1);
      const int byte = vector * kVectorBytes - chunk * layout.chunk;
      const int step = (y * layout.passes + chunk * layout.limbs) * filter.size.x + x;
      if (kIsUsual || layout.limbs == 1) {
        write<4>(step, byte, [&](int i) { return bytes[i] ^ flip_; });
        continue;
      }
      write_limbs<4>(step, filter.size.x, byte, [&](int i) { return centered(bytes[i]); });
    }
  }

  __device__ void write_stem() const {
    const int quads = ceil_div(params_.filter.size.x, 4);
    const int steps = static_cast<int>(params_.layout.steps) / params_.layout.limbs;
    for (int word = threadIdx.x; word < steps * 8; word += blockDim.x) {
      const int y = word / 4 / quads, x = word % (4 * quads);
      write_limbs<1>(word / 8, steps, word % 8 * 4, [&](int i) { return weight(i, y, x); });
    }
  }

  __device__ void write_depthwise() const {
    const int words = ceil_div(params_.filter.size.x, 4);
    const int step = threadIdx.x;
    if (step >= params_.layout.steps) return;
    write<1>(step, 0, [&](int i) { return weight(0, step / words, step % words * 4 + i); });
  }

  // A tap's correction is the zero point times the sum of its weights. Returns their total.
  __device__ uint32_t write_corrections(uint32_t zero_point, WeightSums& sums) const {
    const Layout& layout = params_.layout;
    auto* corrections =
        reinterpret_cast<uint32_t*>(params_.prepared + layout.corrections_at) + entry_;
    const auto add = [&](int tap, uint32_t sum) {
      atomicAdd(&sums.total, zero_point * sum);
      if (kKind == Kind::kDense) corrections[int64_t{tap} * layout.all_rows()] = zero_point * sum;
    };
    const int taps = params_.filter.taps(), lane = threadIdx.x % kWarpSize;
    if (sums_as_it_writes()) {
      __syncthreads();
      if (threadIdx.x < taps) add(threadIdx.x, sums.taps[threadIdx.x]);
    } else if (params_.filter.inputs <= kStemChannels) {
      for (int tap = threadIdx.x; tap < taps; tap += blockDim.x) {
        const auto [y, x] = params_.width.divide(tap);
        uint32_t sum = 0;
#pragma unroll
        for (int i = 0; i < kStemChannels; ++i) sum += weight(i, y, x);
        add(tap, sum);
      }
    } else {
      for (int tap = threadIdx.x / kWarpSize; tap < taps; tap += blockDim.x / kWarpSize) {
        const auto [y, x] = params_.width.divide(tap);
        uint32_t sum = 0;
#pragma unroll 4
        for (int i = lane; i < params_.filter.inputs; i += kWarpSize) sum += weight(i, y, x);
        for (int gap = kWarpSize / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
        if (lane == 0) add(tap, sum);
      }
    }
    __syncthreads();
    return sums.total;
  }

  const Params& params_;
  int merged_group_, row_, entry_;
  int place_, channel_;  // in its merged group, and among all
  bool exists_;
  int flip_ = 0, zero_point_ = 0, sign_ = 1;
};

__device__ bool is_scale(float value) { return value > 0 && value <= FLT_MAX; }

__device__ bool is_zero_point(int64_t value, Element type) {
  return is_byte(type) ? value >= lowest(type) && value <= highest(type) : value == 0;
}

// An assertion's message is a literal, so only a macro can put a name in it.
#define HIGHWAY_CHECK_SCALE(name, channel)                                                 \
  HIGHWAY_DEVICE_CHECK(is_scale(q.name.at(channel)), #name " must be positive and finite", \
                       #name "[%d] is %g\n", channel, q.name.at(channel))
#define HIGHWAY_CHECK_ZERO_POINT(owner, channel)                                               \
  HIGHWAY_DEVICE_CHECK(is_zero_point(q.owner##_zero_point.unchecked(channel), q.owner##_type), \
                       #owner "_zero_point must fit the type of an 8-bit " #owner              \
                              ", and otherwise be 0",                                          \
                       #owner "_zero_point[%d] is %lld\n", channel,                            \
                       static_cast<long long>(q.owner##_zero_point.unchecked(channel)))

__device__ void check_shared_values(const Quantization& q) {
  HIGHWAY_CHECK_SCALE(input_scale, 0);
  HIGHWAY_CHECK_SCALE(output_scale, 0);
  HIGHWAY_CHECK_SCALE(residual_scale, 0);
  HIGHWAY_CHECK_ZERO_POINT(input, 0);
  HIGHWAY_CHECK_ZERO_POINT(output, 0);
  HIGHWAY_CHECK_ZERO_POINT(residual, 0);
}

__device__ void write_header(const Params& params) {
  const Quantization& q = params.quantization;
  Constants constants = constants_of(q);
  bool wraps = false;
  const int biases = params.bias.values ? params.filter.outputs : 0;
#pragma unroll 8
  for (int channel = threadIdx.x; channel < biases; channel += blockDim.x) {
    wraps |= may_wrap(params, channel);
  }
  constants.sums_may_wrap = __syncthreads_or(wraps);
  if (threadIdx.x != 0) return;
  *reinterpret_cast<Header*>(params.prepared) = {constants,
                                                 in_every_byte(constants.input_zero_point), -1};
  check_shared_values(q);
}

__device__ void check_channel(const Quantization& q, int channel) {
  HIGHWAY_CHECK_SCALE(weight_scale, channel);
  HIGHWAY_CHECK_ZERO_POINT(weight, channel);
  if (!q.curved()) return;
  HIGHWAY_CHECK_SCALE(curve_gain, channel);
  HIGHWAY_DEVICE_CHECK(isfinite(q.negative_slope.at(channel)), "negative_slope must be finite",
                       "negative_slope[%d] is %g\n", channel, q.negative_slope.at(channel));
}

#undef HIGHWAY_CHECK_SCALE
#undef HIGHWAY_CHECK_ZERO_POINT

template <Kind kKind, bool kIsUsual = false>
__global__ void __launch_bounds__(kMostThreads, 2)
    prepare_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  __shared__ WeightSums sums;
  static_assert(kMostSummedTaps <= 2 * kWarpSize, "a block has at least two warps");
  if (threadIdx.x < kMostSummedTaps) sums.taps[threadIdx.x] = 0;
  if (threadIdx.x == 0) sums.total = 0;
  __syncthreads();
  ptx::griddepcontrol_launch_and_wait();
  if (blockIdx.x == 0) return write_header(params);
  const Row<kKind, kIsUsual> row(params, blockIdx.x - 1);
  row.write_weights(sums);
  row.write_entries(sums);
  if (threadIdx.x == blockDim.x - 1 && row.exists()) {
    check_channel(params.quantization, row.channel());
  }
}

__global__ void check_sums_kernel(const Header* header) {
  ptx::griddepcontrol_launch_and_wait();
  HIGHWAY_DEVICE_CHECK(header->overflowed < 0, "bias must leave every sum within int32",
                       "bias[%d] takes a sum out of int32\n", header->overflowed);
}

}  // namespace

void prepare(const PrepareArgs& given, const CudaContext& context) {
  PrepareArgs args = given;
  const Filter& filter = args.filter = folded(given.filter);
  const Layout layout = layout_of(filter);
  const int64_t items =
      layout.steps * layout.chunk / (layout.kind == Kind::kDense ? kVectorBytes * layout.limbs : 4);
  const auto threads =
      static_cast<int>(std::min<int64_t>(round_up(items, kWarpSize) + kWarpSize, kMostThreads));
  const bool is_usual =
      layout.limbs == 1 && filter.inputs == given.filter.inputs && filter.taps() <= kMostSummedTaps;
  const auto kernel = layout.kind == Kind::kStem        ? prepare_kernel<Kind::kStem>
                      : layout.kind == Kind::kDepthwise ? prepare_kernel<Kind::kDepthwise>
                      : is_usual                        ? prepare_kernel<Kind::kDense, true>
                                                        : prepare_kernel<Kind::kDense>;
  Launch(1 + layout.all_rows(), threads, context.stream)
      .with_dependent_launch()
      .run(kernel, Params{args, layout, Divisor(layout.rows), Divisor(filter.taps()),
                          Divisor(filter.size.x), Divisor(filter.outputs / filter.groups),
                          Divisor(given.filter.inputs)});
}

void check_sums(const std::byte* prepared, const Context& context) {
  Launch(1, 1, context.stream)
      .with_dependent_launch()
      .run(check_sums_kernel, reinterpret_cast<const Header*>(prepared));
}

}  // namespace highway_ext::int8::cuda
