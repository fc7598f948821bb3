// Wrappers for PTX instructions that CUDA C++ cannot express cheaply, each named after its
// instruction. A wrapper needs Ampere or later unless its comment says otherwise.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/cuda/numeric.cuh"
#include "common/cuda/tier.cuh"

namespace highway_ext::ptx {

__device__ inline uint32_t cvta_to_shared(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Keeps a value in a register, by passing it through a shuffle that changes nothing. Otherwise the
// compiler may recompute it at each use, from special registers that are slow to read. The whole
// warp must call these. They run on any card.
__device__ inline uint32_t keep_in_register(uint32_t value) {
  return __shfl_xor_sync(~0u, value, 0);
}

template <typename T>
__device__ T* keep_in_register(T* global) {
  T* same = reinterpret_cast<T*>(__shfl_xor_sync(~0u, reinterpret_cast<uint64_t>(global), 0));
  __builtin_assume(__isGlobal(same));
  return same;
}

// The same for a value on which all lanes agree. The compiler then knows that it is warp-uniform.
__device__ inline uint32_t warp_uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

template <typename T>
__device__ T* cvta_from_shared(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Arithmetic

// The relative error is about 2^-11. It runs on any card.
__device__ inline float tanh_approx(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

// Rounds float32 to TF32, which a tensor core would otherwise truncate. Other types pass through.
template <typename T>
__device__ T cvt_rna_tf32(T value) {
  if constexpr (std::is_same_v<T, float>) {
    uint32_t bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
  } else {
    return value;
  }
}

// Computes sum (16 x 8) += a (16 x k) b (k x 8), where k values of T are 32 bytes. A float is
// multiplied as TF32.
template <typename T>
__device__ void mma_sync(float4& sum, const uint4& a, const uint2& b) {
#define HIGHWAY_MMA(variant)                                                               \
  asm("mma.sync.aligned." variant " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)                                 \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, __half>) {
    HIGHWAY_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    HIGHWAY_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    HIGHWAY_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
#undef HIGHWAY_MMA
}

// Global memory

// Returns base + index * stride, as one widening multiply-add. Written in C++, the compiler would
// regroup such sums into twice as many instructions. It runs on any card.
__device__ inline std::byte* mad_wide(const std::byte* base, uint32_t index, uint32_t stride) {
  std::byte* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride), "l"(base));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Loads one element into a word of its own. It runs on any card.
template <typename T>
__device__ Word<T> ld_global(const std::byte* address) {
  if constexpr (sizeof(T) == 2) {
    uint32_t word;
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(address));
    return word;
  } else {
    return *reinterpret_cast<const T*>(address);
  }
}

// A predicated load, which leaves `word` unchanged unless `wanted`. It runs on any card.
__device__ inline void ld_global_if(bool wanted, uint32_t& word, const void* global) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.b32 %0, [%2];}"
               : "+r"(word)
               : "r"(uint32_t{wanted}), "l"(__cvta_generic_to_global(global)));
}

// A predicated store. An `if` in C++ would become a branch around the code that computes the value.
// It runs on any card.
__device__ inline void st_global_if(bool wanted, Vector<uint32_t, 4>& global,
                                    const Vector<uint32_t, 4>& value) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2,%3,%4,%5};}" ::"r"(
          uint32_t{wanted}),
      "l"(__cvta_generic_to_global(&global)), "r"(value[0]), "r"(value[1]), "r"(value[2]),
      "r"(value[3]));
}

// It runs on any card.
__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// It runs on any card.
__device__ inline void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Copies 16 bytes. It bypasses L1, so it sees what other blocks have written.
__device__ inline void cp_async(uint4* shared, const uint4* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(cvta_to_shared(shared)),
               "l"(global)
               : "memory");
}

// The same, and also prefetches the surrounding 256 bytes into L2.
__device__ inline void cp_async_l2_256b(uint4* shared, const uint4* global) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(cvta_to_shared(shared)),
               "l"(global)
               : "memory");
}

__device__ inline void cp_async(uint32_t* shared, const uint32_t* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cvta_to_shared(shared)), "l"(global)
               : "memory");
}

// Copies one float if it `exists`. Otherwise it reads nothing, and writes zero.
__device__ inline void cp_async_zfill(float* shared, const float* global, bool exists) {
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, "
      "absent;}" ::"r"(cvta_to_shared(shared)),
      "l"(global), "r"(uint32_t{exists})
      : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of this thread's copies.
__device__ inline void cp_async_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the latest kPending groups.
template <int kPending>
__device__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void red_release_add_one(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// It needs Hopper.
__device__ inline void red_add(Vector<float, 4>& global, const Vector<float, 4>& terms) {
  asm volatile(
      "red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(&global)),
      "f"(terms[0]), "f"(terms[1]), "f"(terms[2]), "f"(terms[3])
      : "memory");
}

__device__ inline uint32_t ld_acquire(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// The store is atomic: another block sees all 16 bytes or none of them.
__device__ inline void st_relaxed_b128(uint4* global, const uint4& value) {
  asm volatile(
      "{.reg .b64 low, high; .reg .b128 whole; mov.b64 low, {%1,%2}; mov.b64 high, {%3,%4};"
      " mov.b128 whole, {low, high}; st.relaxed.gpu.global.b128 [%0], whole;}" ::"l"(global),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
      : "memory");
}

__device__ inline uint4 ld_relaxed_b128(const uint4* global) {
  uint4 value;
  asm volatile(
      "{.reg .b64 low, high; .reg .b128 whole; ld.relaxed.gpu.global.b128 whole, [%4];"
      " mov.b128 {low, high}, whole; mov.b64 {%0,%1}, low; mov.b64 {%2,%3}, high;}"
      : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
      : "l"(global)
      : "memory");
  return value;
}

// For a kernel that is launched with Launch::with_dependent_launch. It lets the next kernel start,
// and waits until the previous one has ended. Before Hopper it does nothing.
__device__ inline void griddepcontrol_launch_and_wait() {
#if HIGHWAY_HAS_HOPPER
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// A named barrier for some of a block's warps. __syncthreads uses barrier 0. It runs on any card.
__device__ inline void bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// An mbarrier in shared memory. A phase ends when all its arrivals and expected bytes are in.
class Mbarrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(cvta_to_shared(this)), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(cvta_to_shared(this)) : "memory");
  }

  // It needs Hopper.
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(cvta_to_shared(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Returns once phase number `phase` has ended. The phase after it must not end meanwhile.
  __device__ void wait(int phase) {
#if __CUDA_ARCH__ >= 900
#define HIGHWAY_WAIT "try_wait"
#else
#define HIGHWAY_WAIT "test_wait"
#endif
    asm volatile(
        "{.reg .pred over; AGAIN: mbarrier." HIGHWAY_WAIT
        ".parity.shared.b64 over, [%0], %1; @!over bra AGAIN;}" ::"r"(cvta_to_shared(this)),
        "r"(phase & 1)
        : "memory");
#undef HIGHWAY_WAIT
  }

 private:
  uint64_t state_;
};

// Clusters and register budgets, which need Hopper

__device__ inline void barrier_cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Stores 16 bytes at `place` in the shared memory of block `peer`, and counts them on that block's
// `barrier`. It is predicated on peer < peers, since an `if` in C++ would cost a branch.
__device__ inline void st_async(int peer, int peers, const void* place, const uint4& value,
                                const Mbarrier& barrier) {
  asm volatile(
      "{.reg .u32 place, barrier; .reg .pred exists;"
      " setp.lt.s32 exists, %2, %7;"
      " mapa.shared::cluster.u32 place, %0, %2;"
      " mapa.shared::cluster.u32 barrier, %1, %2;"
      " @exists st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [place], {%3,%4,%5,%6}, [barrier];}" ::"r"(cvta_to_shared(place)),
      "r"(cvta_to_shared(&barrier)), "r"(peer), "r"(value.x), "r"(value.y), "r"(value.z),
      "r"(value.w), "r"(peers)
      : "memory");
}

// All four warps of a warpgroup must call these together.
template <int kRegisters>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace highway_ext::ptx
