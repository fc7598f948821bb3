// Dense convolution without TMA, as an implicit GEMM. From Ampere on it uses mma.sync with a
// pipeline of cp.async stages. On older cards it uses dp4a with two stages of plain loads.
//
// A block owns kPixels output pixels by one or two panels, and a warp owns 32 pixels of one panel.
// A stage holds the next kDepth bytes of every pixel's window and of every row of weights. Each
// thread loads the same 16 bytes of several of those, so it computes only one tap for each stage.
// One barrier for each stage says both that this stage is loaded and that the one before is free.
#include "common/cuda/launch.cuh"
#include "int8/cuda/launchers.h"
#include "int8/cuda/warp_product.cuh"

namespace highway_ext::int8::cuda {
namespace {

constexpr int kPixels = 128;
constexpr int kDepth = 64;
constexpr int kVectors = kDepth / kVectorBytes;
constexpr int kWarpPixels = kWarpFragments * kFragmentPixels;

template <Tier kTierOfKernel, int kPanels>
struct Config {
  static constexpr Tier kTier = kTierOfKernel;
  static constexpr int kColumns = kPanels * kPanel;
  static constexpr int kThreads = kPixels / kWarpPixels * kPanels * kWarpSize;
  static constexpr int kStages = kTier == Tier::kAmpere ? 4 : 2;
  static constexpr int kStageBytes = (kPixels + kColumns) * kDepth;
  static constexpr int kLinesAtOnce = kThreads / kVectors;  // pixels or rows
};

struct Params {
  Problem problem;
  Divisor tiles, merged_tiles, filter_width, passes;
  int stages;
};

__device__ void fill_vector(std::byte* shared, uint32_t word) {
  *reinterpret_cast<uint4*>(shared) = {word, word, word, word};
}

// One thread's share of the loads.
template <typename C>
class Loader {
 public:
  __device__ Loader(const Params& params, int merged_group, int first_row, int first_pixel)
      : params_(params),
        merged_group_(merged_group),
        first_row_(first_row),
        padding_(params.problem.header().padding) {
    const Problem& problem = params.problem;
#pragma unroll
    for (int i = 0; i < kWindows; ++i) {
      const Pixel pixel = Pixel::numbered(first_pixel + line(i), problem);
      windows_[i] = {min(pixel.image, problem.input.batch - 1),
                     pixel.y * problem.filter.stride.y - problem.padding.y,
                     pixel.x * problem.filter.stride.x - problem.padding.x};
    }
  }

  __device__ void load(int stage, std::byte* memory) const {
    const Problem& problem = params_.problem;
    const Layout& layout = problem.layout;
    const TypedImages& input = problem.input;
    const unsigned depth = stage * kDepth + threadIdx.x % kVectors * kVectorBytes;
    const int step = depth >> (__ffs(layout.chunk) - 1), byte = depth & (layout.chunk - 1);
    const auto [run, tap_x] = params_.filter_width.divide(step);
    const auto [tap_y, pass] = params_.passes.divide(run);
    const int channel =
        merged_group_ * layout.merged_inputs + layout.chunk_of(pass) * layout.chunk + byte;
#pragma unroll
    for (int i = 0; i < kWindows; ++i) {
      const unsigned y = windows_[i].y + tap_y * problem.filter.dilation.y;
      const unsigned x = windows_[i].x + tap_x * problem.filter.dilation.x;
      if (y < input.height && x < input.width && channel < input.channels) {
        copy_vector<C::kTier>(place(memory, i),
                              input.data + input.index(windows_[i].image, 0, y, x) + channel);
      } else {
        fill_vector(place(memory, i), padding_);
      }
    }
    const std::byte* weights = problem.prepared + layout.step_at(merged_group_, step);
#pragma unroll
    for (int i = 0; i < C::kColumns / C::kLinesAtOnce; ++i) {
      const int row = first_row_ + line(i);
      if (step < layout.steps && row < layout.rows) {
        copy_vector<C::kTier>(place(memory, kWindows + i),
                              weights + swizzle<unsigned>(row * layout.chunk + byte, layout.chunk));
      } else {
        fill_vector(place(memory, kWindows + i), 0);
      }
    }
  }

 private:
  static constexpr int kWindows = kPixels / C::kLinesAtOnce;

  __device__ static int line(int i) { return threadIdx.x / kVectors + i * C::kLinesAtOnce; }
  __device__ static std::byte* place(std::byte* memory, int i) {
    return memory + swizzle(threadIdx.x * kVectorBytes, kDepth) + i * C::kThreads * kVectorBytes;
  }

  const Params& params_;
  int merged_group_, first_row_;
  uint32_t padding_;
  Pixel windows_[kWindows];  // the first tap of each
};

template <typename C, bool kSigned>
__device__ void multiply(const Params& params, const Loader<C>& loader, int warp_pixel,
                         int warp_row, WarpSums& sums) {
  extern __shared__ __align__(128) std::byte memory[];
  const auto slot = [&](unsigned stage) { return memory + stage % C::kStages * C::kStageBytes; };
  const auto request = [&](int stage) {
    if (stage < params.stages) loader.load(stage, slot(stage));
    if constexpr (HIGHWAY_HAS_AMPERE && C::kTier == Tier::kAmpere) ptx::cp_async_commit_group();
  };
#pragma unroll 1
  for (int stage = 0; stage < C::kStages - 1; ++stage) request(stage);
#pragma unroll 1
  for (int stage = 0; stage < params.stages; ++stage) {
    if constexpr (HIGHWAY_HAS_AMPERE && C::kTier == Tier::kAmpere) {
      ptx::cp_async_wait_group<C::kStages - 2>();
    }
    __syncthreads();
    request(stage + C::kStages - 1);
#pragma unroll
    for (int byte = 0; byte < kDepth; byte += kProductDepth) {
      WarpInput input;
#pragma unroll
      for (int fragment = 0; fragment < kWarpFragments; ++fragment) {
        input[fragment] = load_fragment<C::kTier>([&](int pixel, int vector) {
          const int line = warp_pixel + fragment * kFragmentPixels + pixel;
          return slot(stage) +
                 swizzle<unsigned>(line * kDepth + byte + vector * kVectorBytes, kDepth);
        });
      }
      multiply_in_warp<C::kTier, kSigned, kDepth>(
          sums, input, slot(stage) + (kPixels + warp_row) * kDepth, byte);
    }
  }
}

template <typename C, bool kPacked>
__global__ void __launch_bounds__(C::kThreads, 512 / C::kThreads)
    gathered_kernel(const HIGHWAY_GRID_CONSTANT Params params) {
  const Problem& problem = params.problem;
  const TypedImages& output = problem.output;
  const auto [group, tile] = params.tiles.divide(blockIdx.x);
  const auto [merged_group, place] = params.merged_tiles.divide(tile);
  const int first_pixel = group * kPixels, first_row = place * C::kColumns;
  const int warp_pixel = threadIdx.x / kWarpSize * kWarpPixels % kPixels;
  const int warp_row = threadIdx.x / kWarpSize * kWarpPixels / kPixels * kPanel;

  WarpSums sums{};
  const Loader<C> loader(params, merged_group, first_row, first_pixel);
  dispatch_flag(problem.has_signed_input(), [&](auto is_signed) {
    multiply<C, decltype(is_signed)::value>(params, loader, warp_pixel, warp_row, sums);
  });

  const int row = first_row + warp_row;
  if (row >= problem.layout.rows) return;
  int pixels[2 * kWarpFragments];
#pragma unroll
  for (int line = 0; line < 2 * kWarpFragments; ++line) {
    const int pixel = first_pixel + warp_pixel + 8 * line + lane_pixel();
    pixels[line] = pixel < output.batch * output.height * output.width ? pixel : kNoPixel;
  }
  store_fragments<kPacked, kWarpFragments>(problem, problem.constants(), sums, pixels,
                                           {problem, merged_group, row});
}

template <typename C>
void launch(const ConvolveArgs& args, const Layout& layout, const int32_t* window_sums,
            cudaStream_t stream) {
  const int merged_tiles = ceil_div(layout.rows, C::kColumns);
  const int tiles = layout.merged_groups * merged_tiles;
  const int groups = ceil_div(args.output.batch * args.output.height * args.output.width, kPixels);
  const Problem problem(args, layout, kLaneChannels, window_sums);
  Launch(groups * tiles, C::kThreads, stream)
      .with_shared(C::kStages * C::kStageBytes)
      .run(problem.packed && !window_sums ? gathered_kernel<C, true> : gathered_kernel<C, false>,
           Params{problem, Divisor(tiles), Divisor(merged_tiles), Divisor(args.filter.size.x),
                  Divisor(layout.passes),
                  static_cast<int>(ceil_div(layout.steps * layout.chunk, kDepth))});
}

}  // namespace

void convolve_gathered(const ConvolveArgs& args, const Layout& layout, Tier tier,
                       const int32_t* window_sums, const Context& context) {
  if (tier == Tier::kBasic)
    return launch<Config<Tier::kBasic, 1>>(args, layout, window_sums, context.stream);
  // Two panels share their input, if there are still blocks enough to fill the card.
  const int64_t pixels = int64_t{args.output.batch} * args.output.height * args.output.width;
  const int64_t wide_blocks = pixels / kPixels * layout.all_rows() / (2 * kPanel);
  if (layout.rows % (2 * kPanel) == 0 && wide_blocks >= context.device.multiprocessors) {
    return launch<Config<Tier::kAmpere, 2>>(args, layout, window_sums, context.stream);
  }
  launch<Config<Tier::kAmpere, 1>>(args, layout, window_sums, context.stream);
}

}  // namespace highway_ext::int8::cuda
