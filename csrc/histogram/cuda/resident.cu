// The binned mode for contiguous rows of floating samples that stay in shared memory through all
// four steps, so that they are read once.
//
// A short row has one block. A long one is cut into *pieces* for a *team* of blocks, which pool
// their extremes and then their counts in global memory, and wait for each other after each. Every
// block then makes the row's ramps for itself. The launch is cooperative, so a block never waits
// for one that has not started, and a team takes one row after another.
//
// A thread reads back only the vectors that it has kept, where NaN stands for what lies outside the
// row. The length of the code tells on the speed, so no loop over samples is unrolled but the one
// that waits for memory.
#include "histogram/cuda/lanes.cuh"

namespace highway_ext::histogram::cuda::dense {
namespace {

constexpr int kInFlight = 5;
constexpr int kResidentThreads = 4 * kSlotThreads;  // on a multiprocessor
constexpr int kMostThreads = kResidentThreads / 2;

// A multiprocessor holds this many teams' blocks, so that one works while another waits.
constexpr int kTeamBlocks = 3;
// With less shared memory than this, a block's tables would take most of its share.
constexpr int kLeastSharedBytes = 160 << 10;
constexpr int kShortestPiece = 1024;  // vectors

struct Teams {
  int size;   // blocks in each
  int piece;  // vectors for each block
  int ahead;
};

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
      for (int i = 0; i < kLanes; ++i) include_sample(extremes, value_of(lanes[i]), nodata);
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
    return extremes;
  }

  __device__ void prefetch() const {
    constexpr int kPerSector = 32 / sizeof(T);
#pragma unroll 1
    for (int at = max(begin_, 0) + threadIdx.x * kPerSector; at < end_;
         at += blockDim.x * kPerSector) {
      ptx::prefetch_l2(&input_.whole(at));
    }
  }

  // Calls visit(offset, lanes) for this thread's vectors.
  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll 1
    for (int at = begin_ + threadIdx.x * kLanes; at < end_; at += blockDim.x * kLanes) {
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

// One thread of each block calls this. Each then sees what the others saw before their calls.
__device__ void wait_for_team(uint32_t* arrivals, uint32_t expected) {
  __threadfence();
  atomicAdd(arrivals, 1u);
  while (*static_cast<volatile uint32_t*>(arrivals) < expected) {
  }
  __threadfence();
}

// Replaces a block's counts with its team's.
__device__ __forceinline__ void pool_counts(const Tables& tables, int64_t row, int slots,
                                            int team_size) {
  uint32_t* const pooled = tables.counts + row * slots;
  __syncthreads();
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    if (shared_counts()[slot] != 0) atomicAdd(pooled + slot, shared_counts()[slot]);
  }
  __syncthreads();
  if (threadIdx.x == 0) wait_for_team(tables.arrivals + row, 2 * team_size);
  __syncthreads();
  for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
    shared_counts()[slot] = __ldcg(pooled + slot);
  }
}

template <typename T>
__device__ __forceinline__ void write(const Job& job, const Piece<T>& piece, const Row* own) {
  const int slots = slot_count(job.rule);
  const Ramp* ramps = shared_ramps(slots);
  float2* heads = dynamic_shared<float2>(own_bytes(job));
#pragma unroll 1
  for (int slot = threadIdx.x; slot <= slots; slot += blockDim.x) {  // Each has made its own ramps.
    heads[slot] =
        slot < slots ? float2{ramps[slot].narrow.top, ramps[slot].narrow.upper} : float2{};
  }
  __syncthreads();
  const Placer<T, true> placer(job, own, [](int) { return 0; });
  const Vectors<T, int> output = piece.in_output(job);
  piece.each([&](int at, Vector<T, kLanes> lanes) {
    placer.match(
        job.args, heads, [&](int slot) -> auto& { return ramps[slot].narrow; }, lanes);
    if (output.is_whole(at)) {
      output.whole(at) = lanes;
    } else {
      output.store_part(at, lanes);
    }
  });
}

template <typename T, bool kInTeam>
__device__ __forceinline__ void do_row(const Job& job, int64_t row, const Teams& teams,
                                       const Tables& tables) {
  const int slots = slot_count(job.rule), member = kInTeam ? blockIdx.x : 0;
  const Piece<T> piece(job, row, member, teams.piece);
  Row* const own = shared_rows<1>();
  const auto prefetch = [&](int when) {
    if (kInTeam && teams.ahead == when && row + gridDim.y < job.args.input.rows) {
      Piece<T>(job, row + gridDim.y, member, teams.piece).prefetch();
    }
  };

  if (job.matching()) prefetch_table(job.args, row);
  Extremes<float> extremes = piece.read(job.args.input.nodata);
#pragma unroll 1
  for (int slot = threadIdx.x; slot <= slots; slot += blockDim.x) shared_counts()[slot] = 0;
  merge_in_block(extremes, /*warps=*/1);  // Its barrier also ends the writing of the row before.
  if (threadIdx.x == 0 && kInTeam) {
    tables.include(row, extremes.low, extremes.high);
    wait_for_team(tables.arrivals + row, teams.size);
    own->bins = tables.bins_of(job.rule, row);
  } else if (threadIdx.x == 0) {
    own->bins = {job.rule, extremes.low, extremes.high};
  } else if (is_in_last_warp() && job.matching()) {
    stage_reference(job, row);
    if (threadIdx.x == blockDim.x - 1) own->prepare_to_write(job, row);
  }
  __syncthreads();
  prefetch(1);

  const Placer<T, false> placer(job, own, [](int) { return 0; });
  piece.each([&](int, const Vector<T, kLanes>& lanes) { placer.count(lanes); });
  if (kInTeam) pool_counts(tables, row, slots, teams.size);
  prefetch(2);
  tabulate_row(job, row, own->bins);
  if (job.matching()) write(job, piece, own);
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads, 2)
    histogram_short_rows(const HIGHWAY_GRID_CONSTANT Job job, int vectors) {
  do_row<T, /*kInTeam=*/false>(job, blockIdx.x, {1, vectors}, {});
}

// A team lies along the grid's x.
template <typename T>
__global__ void __launch_bounds__(kMostThreads, 2)
    histogram_team_rows(const HIGHWAY_GRID_CONSTANT Job job, Teams teams, Tables tables) {
#pragma unroll 1
  for (int row = blockIdx.y; row < job.args.input.rows; row += gridDim.y) {
    do_row<T, /*kInTeam=*/true>(job, row, teams, tables);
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
  const int threads = tune("ST", input.count > 12288               ? kMostThreads
                                 : input.count > 4096 || !are_many ? kSlotThreads
                                 : input.count > 1536              ? 5 * kWarpSize
                                                                   : 3 * kWarpSize);
  const int vectors = vectors_in_row(input);
  dispatch_type(job, [&](auto element) {
    Launch(input.rows, threads, context.stream)
        .with_shared(bytes_for(job, vectors))
        .run(histogram_short_rows<decltype(element)>, job, vectors);
  });
}

bool match_in_teams(const Job& job, const Tables& tables, const Context& context) {
  const Device& device = context.device;
  const int kTeamBlocks = tune("TEAM", dense::kTeamBlocks);
  if (kTeamBlocks == 0) return false;
  const int64_t rows = job.args.input.rows, vectors = vectors_in_row(job.args.input);
  const int room = device.shared_bytes / kTeamBlocks - kFixedSharedBytes - table_bytes(job);
  const int longest = room / vector_bytes(job), blocks = kTeamBlocks * device.multiprocessors;
  if (!device.cooperative || device.shared_bytes < kLeastSharedBytes || room < table_bytes(job) ||
      vectors > int64_t{longest} * blocks) {
    return false;
  }
  // The fewest rounds, then the fewest teams that need no more, and then the largest teams.
  const int rounds = ceil_div(rows, blocks / ceil_div(vectors, longest));
  const int count = ceil_div(rows, rounds);
  const int size =
      std::min<int>(blocks / count, ceil_div(vectors, std::min(kShortestPiece, longest)));
  const Teams teams{size, static_cast<int>(ceil_div(vectors, size)), tune("AHEAD", 1)};
  try {
    dispatch_type(job, [&](auto element) {
      Launch(dim3(size, count), kResidentThreads / kTeamBlocks, context.stream)
          .with_shared(bytes_for(job, teams.piece))
          .cooperatively()
          .run(histogram_team_rows<decltype(element)>, job, teams, tables);
    });
  } catch (const OutOfResources&) {
    if (tune("LOUD", 0)) throw;
    return false;
  }
  return true;
}

}  // namespace highway_ext::histogram::cuda::dense
