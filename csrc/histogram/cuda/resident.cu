// The binned mode for contiguous rows of floating samples that stay in shared memory through all
// four steps, so that they are read once.
//
// A short row has one block. A long one is cut into *pieces* for a *team* of blocks, which pool
// their extremes and then their counts in global memory. Each word there shows by itself whether it
// is complete, so a block waits for it with no fence. Every block then makes the row's ramps for
// itself. The launch is cooperative, so no block waits for one that has not started, and a team
// takes one row after another.
//
// A thread reads back only the vectors that it has kept, where NaN stands for what lies outside the
// row. It takes the sure ones through short loops with no calls, and marks the rest for later.
#include "histogram/cuda/lanes.cuh"

namespace highway_ext::histogram::cuda::dense {
namespace {

constexpr int kInFlight = 5;
constexpr int kMostThreads = 2 * kSlotThreads;  // for a short row

// A multiprocessor holds this many teams' blocks, so that one works while another waits.
constexpr int kTeamBlocks = 2;
// With less shared memory than this, a block's tables would take most of its share.
constexpr int kLeastSharedBytes = 160 << 10;
constexpr int kShortestPiece = 1024;  // vectors

// Both tables start as zeros.
struct Teams {
  int size;                      // blocks in each
  int piece;                     // vectors for each block
  unsigned long long* extremes;  // [rows, size]: a block's low key, and above it its high one
  unsigned long long* counts;    // [rows, slots]: a count, and above it how many blocks have added
};

// A bit for each of a thread's vectors.
using Marks = uint32_t;
constexpr int kMostVectors = 32;

// A misaligned row starts up to three elements into its first vector.
int64_t vectors_in_row(const Samples& samples) { return (samples.count + 2 * kLanes - 2) / kLanes; }

HIGHWAY_INLINE int table_bytes(const Job& job) {
  return own_bytes(job) + round_up<int>(head_bytes(job), sizeof(Floats));
}

int vector_bytes(const Job& job) { return kLanes * bytes_in(job.args.input.values.type); }

int64_t bytes_for(const Job& job, int64_t piece) {
  return table_bytes(job) + piece * vector_bytes(job);
}

// A block's vectors of a row. Offsets count elements, as those of `Vectors` do.
template <typename T>
class Piece {
  using Lanes = Vector<T, kLanes>;

 public:
  __device__ Piece(const Job& job, int64_t row, int member, int vectors)
      : count_(job.args.input.count),
        start_(job.args.input.values.rows(job.args.input.first_row + row)),
        input_(job.args.input.values.data, start_, count_),
        begin_(input_.first() + member * vectors * kLanes),
        end_(min(begin_ + vectors * kLanes, count_)),
        kept_(dynamic_shared<T>(table_bytes(job)) - begin_) {}

  __device__ __forceinline__ Extremes<float> read(float nodata) const {
    const int step = blockDim.x * kLanes, whole_end = min(end_, count_ - (kLanes - 1));
    Extremes<float> extremes;
    int at = begin_ + threadIdx.x * kLanes;
    const auto keep = [&](const Lanes& lanes) {
      kept(at) = lanes, at += step;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) extremes.include({value_of(lanes[i]), value_of(lanes[i])});
    };
    if (at < 0) keep(input_.load_part(at));
#pragma unroll 1
    while (at < whole_end) {
      const Lanes* from = &input_.whole(at);
      Lanes loaded[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * step < whole_end) loaded[i] = from[i * blockDim.x];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at < whole_end) keep(loaded[i]);
      }
    }
    if (at < end_) keep(input_.load_part(at));
    if (is_finite(extremes.high - extremes.low) && nodata != nodata) return extremes;
    extremes = {};
    each([&](int, const Lanes& lanes, Marks) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) include_sample(extremes, value_of(lanes[i]), nodata);
    });
    return extremes;
  }

  // Calls visit(offset, lanes, mark) for this thread's vectors.
  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    Marks mark = 1;
#pragma unroll 1
    for (int at = begin_ + threadIdx.x * kLanes; at < end_; at += blockDim.x * kLanes, mark *= 2) {
      visit(at, kept(at), mark);
    }
  }

  // Calls visit(offset, lanes) for those that are marked.
  template <typename Visit>
  __device__ __forceinline__ void each_of(Marks marks, Visit visit) const {
#pragma unroll 1
    for (; marks != 0; marks &= marks - 1) {
      const int at = begin_ + ((__ffs(marks) - 1) * blockDim.x + threadIdx.x) * kLanes;
      if (at >= end_) break;
      visit(at, Lanes(kept(at)));
    }
  }

  __device__ Vectors<T, int> in_output(const Job& job) const {
    return {job.args.output.data, start_, count_};
  }

 private:
  __device__ Lanes& kept(int at) const { return *reinterpret_cast<Lanes*>(kept_ + at); }

  const int count_;
  const int64_t start_;
  const Vectors<T, int> input_;
  const int begin_, end_;
  T* const kept_;
};

// Returns a word that other blocks write, once `is_complete` holds for it.
template <typename IsComplete>
__device__ __forceinline__ uint64_t wait_for(const unsigned long long* word,
                                             IsComplete is_complete) {
  uint64_t seen;
  do {
    seen = *static_cast<const volatile unsigned long long*>(word);
  } while (!is_complete(seen));
  return seen;
}

// Replaces a block's extremes with its team's. One warp calls this. No number's key is zero.
__device__ __forceinline__ void pool_extremes(const Teams& teams, int64_t row,
                                              Extremes<float>& extremes) {
  unsigned long long* const words = teams.extremes + row * teams.size;
  if (threadIdx.x == 0) {
    atomicExch(words + blockIdx.x,
               uint64_t{ordered_bits(extremes.high)} << 32 | ordered_bits(extremes.low));
  }
#pragma unroll 1
  for (int member = threadIdx.x; member < teams.size; member += kWarpSize) {
    const uint64_t keys = wait_for(words + member, [](uint64_t seen) { return seen != 0; });
    extremes.include({from_ordered_bits<float>(keys), from_ordered_bits<float>(keys >> 32)});
  }
  merge_in_warp(extremes);
}

// Replaces a block's counts with its team's. It synchronises first.
__device__ __forceinline__ void pool_counts(const Teams& teams, int64_t row, int slots) {
  unsigned long long* const words = teams.counts + row * slots;
  __syncthreads();
#pragma unroll 1
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    atomicAdd(words + slot, 1ull << 32 | shared_counts()[slot]);
  }
#pragma unroll 1
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    shared_counts()[slot] =
        wait_for(words + slot, [&](uint64_t seen) { return seen >> 32 == teams.size; });
  }
}

// Returns the marks of the vectors that were not sure.
template <typename T>
__device__ __forceinline__ Marks count(const Job& job, const Piece<T>& piece, const Row* own) {
  const Placer<T, false> placer(job, own, [](int) { return 0; });
  Marks unsure = ~Marks{0};
  if (!placer.may_stray() && !(job.matching() && (job.args.adjusts || own->keeps))) {
    unsure = 0;
    piece.each(
        [&](int, auto& lanes, Marks mark) { unsure |= placer.count_if_sure(lanes) ? 0 : mark; });
  }
  piece.each_of(unsure, [&](int, const auto& lanes) { placer.count(lanes); });
  return unsure;
}

template <typename T>
__device__ __forceinline__ void write(const Job& job, const Piece<T>& piece, const Row* own,
                                      const float2* heads, Marks unsure) {
  const Ramp* ramps = shared_ramps(slot_count(job.rule));
  const auto ramp_at = [&](int slot) -> auto& { return ramps[slot].narrow; };
  const Placer<T, true> placer(job, own, [](int) { return 0; });
  const Vectors<T, int> output = piece.in_output(job);
  if (unsure != ~Marks{0}) {
    piece.each([&](int at, Vector<T, kLanes> lanes, Marks mark) {
      if ((unsure & mark) != 0) return;
      placer.match_sure(heads, ramp_at, lanes);
      output.whole(at) = lanes;  // NaN is never sure, so all its lanes are in the row.
    });
  }
  piece.each_of(unsure, [&](int at, Vector<T, kLanes> lanes) {
    placer.match(job.args, heads, ramp_at, lanes);
    if (output.is_whole(at)) {
      output.whole(at) = lanes;
    } else {
      output.store_part(at, lanes);
    }
  });
}

template <typename T, bool kInTeam>
__device__ __forceinline__ void do_row(const Job& job, int64_t row, const Teams& teams) {
  const int slots = slot_count(job.rule), member = kInTeam ? blockIdx.x : 0;
  const Piece<T> piece(job, row, member, teams.piece);
  Row* const own = shared_rows<1>();

  if (job.matching()) prefetch_table(job.args, row);
  Extremes<float> extremes = piece.read(job.args.input.nodata);
#pragma unroll 1
  for (int slot = threadIdx.x; slot <= slots; slot += blockDim.x) shared_counts()[slot] = 0;
  merge_in_block(extremes, /*warps=*/1);  // Its barrier also ends the writing of the row before.
  // A block has at least three warps, and each of these takes one.
  if (threadIdx.x < kWarpSize) {
    if (kInTeam) pool_extremes(teams, row, extremes);
    if (threadIdx.x == 0) own->bins = {job.rule, extremes.low, extremes.high};
  } else if (is_in_last_warp() && job.matching()) {
    stage_reference(job, row);
  } else if (threadIdx.x == kWarpSize && job.matching()) {
    own->prepare_to_write(job, row);
  }
  __syncthreads();

  const Marks unsure = count(job, piece, own);
  if (kInTeam) pool_counts(teams, row, slots);
  float2* const heads = dynamic_shared<float2>(own_bytes(job));
  tabulate_row(job, row, own->bins, [&](int slot, const NarrowRamp& ramp) {
    heads[slot] = {ramp.top, ramp.upper};
    if (slot == kFirstBinSlot + job.rule.bins - 1) heads[slots] = {ramp.top, 0};
  });
  if (!job.matching()) return;
  __syncthreads();
  write(job, piece, own, heads, unsure);
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads, 2)
    histogram_short_rows(const HIGHWAY_GRID_CONSTANT Job job, int vectors) {
  do_row<T, /*kInTeam=*/false>(job, blockIdx.x, {/*size=*/1, vectors});
}

// A team lies along the grid's x.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    histogram_team_rows(const HIGHWAY_GRID_CONSTANT Job job, Teams teams) {
#pragma unroll 1
  for (int row = blockIdx.y; row < job.args.input.rows; row += gridDim.y) {
    do_row<T, /*kInTeam=*/true>(job, row, teams);
  }
}

}  // namespace

bool fits_in_block(const Job& job, const Context& context) {
  return bytes_for(job, vectors_in_row(job.args.input)) <=
         context.device.shared_bytes - kFixedSharedBytes;
}

void run_short_rows(const Job& job, const Context& context) {
  // With rows to spare, smaller blocks let one row's waits overlap another's work.
  const Samples& input = job.args.input;
  const bool are_many = input.rows > 8 * context.device.multiprocessors;
  const int threads = input.count > 12288               ? kMostThreads
                      : input.count > 4096 || !are_many ? kSlotThreads
                      : input.count > 1536              ? 5 * kWarpSize
                                                        : 3 * kWarpSize;
  const int vectors = vectors_in_row(input);
  dispatch_type(job, [&](auto element) {
    Launch(input.rows, threads, context.stream)
        .with_shared(bytes_for(job, vectors))
        .run(histogram_short_rows<decltype(element)>, job, vectors);
  });
}

bool match_in_teams(const Job& job, const Context& context) {
  const Device& device = context.device;
  const int64_t rows = job.args.input.rows, vectors = vectors_in_row(job.args.input);
  const int room = device.shared_bytes / kTeamBlocks - kFixedSharedBytes - table_bytes(job);
  const int threads = kMaxThreads / kTeamBlocks;
  const int longest = std::min(room / vector_bytes(job), kMostVectors * threads);
  const int blocks = kTeamBlocks * device.multiprocessors;
  if (!device.cooperative || device.shared_bytes < kLeastSharedBytes || room < table_bytes(job) ||
      vectors > int64_t{longest} * blocks) {
    return false;
  }
  // The fewest rounds, then the fewest teams that need no more, and then the largest teams.
  const int rounds = ceil_div(rows, blocks / ceil_div(vectors, longest));
  const int count = ceil_div(rows, rounds);
  const int size =
      std::min<int>(blocks / count, ceil_div(vectors, std::min(kShortestPiece, longest)));
  const int64_t words = rows * (size + slot_count(job.rule));
  const auto pooled = context.allocate<unsigned long long>(words);
  check_cuda(cudaMemsetAsync(pooled.get(), 0, words * sizeof(uint64_t), context.stream),
             "clearing the counts");
  const Teams teams{size, static_cast<int>(ceil_div(vectors, size)), pooled.get(),
                    pooled.get() + rows * size};
  try {
    dispatch_type(job, [&](auto element) {
      Launch(dim3(size, count), threads, context.stream)
          .with_shared(bytes_for(job, teams.piece))
          .cooperatively()
          .run(histogram_team_rows<decltype(element)>, job, teams);
    });
  } catch (const OutOfResources&) {
    return false;
  }
  return true;
}

}  // namespace highway_ext::histogram::cuda::dense
