// Runs of elements to and from fp32, for each instruction set.
#pragma once

#include <cstring>

#include "common/rows.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace dsops::cpu {

// Tags for the instruction set that a kernel is being compiled for.
struct Baseline {};
struct Avx2 : Baseline {};
struct Avx512 : Avx2 {};

inline float to_float(bf16 x) { return from_bits(u32(x.bits) << 16); }

inline float to_float(fp16 x) { return fp16_value(x.bits); }

inline void from_float(float x, bf16& out) { out.bits = u16(round_to_bf16(x)); }

inline void from_float(float x, fp16& out) { out.bits = u16(round_to_fp16(x)); }

// Returns where the floats are: `buffer`, or `from` itself if that is fp32.
template <class T>
const float* widen(Baseline, const T* from, float* buffer, i64 n) {
#pragma omp simd
  for (i64 i = 0; i < n; ++i) buffer[i] = to_float(from[i]);
  return buffer;
}

inline const float* widen(Baseline, const float* from, float*, i64) { return from; }

template <class T>
void narrow(Baseline, const float* from, T* to, i64 n) {
#pragma omp simd
  for (i64 i = 0; i < n; ++i) from_float(from[i], to[i]);
}

inline void narrow(Baseline, const float* from, float* to, i64 n) {
  if (from != to) std::memcpy(to, from, n * sizeof(float));
}

#if defined(__x86_64__)
[[gnu::target("avx,f16c")]] inline const float* widen(Avx2, const fp16* from, float* buffer,
                                                      i64 n) {
  i64 i = 0;
  for (; i + 8 <= n; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
    _mm256_storeu_ps(buffer + i, _mm256_cvtph_ps(halves));
  }
  for (; i < n; ++i) buffer[i] = _cvtsh_ss(from[i].bits);
  return buffer;
}

[[gnu::target("avx,f16c")]] inline void narrow(Avx2, const float* from, fp16* to, i64 n) {
  i64 i = 0;
  for (; i + 8 <= n; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
  }
  for (; i < n; ++i) to[i].bits = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
}
#endif

// Where to compute floats that `narrow` will then write to `to`.
inline float* staging(float* to, float*) { return to; }
inline float* staging(const void*, float* buffer) { return buffer; }

// to[i] = f(i) for i < n.
template <class Isa, class T, class F>
void write(Isa isa, T* to, float* buffer, i64 n, F f) {
  float* out = staging(to, buffer);
#pragma omp simd
  for (i64 i = 0; i < n; ++i) out[i] = f(i);
  narrow(isa, out, to, n);
}

template <class T, class Isa>
const float* widen_table(Isa isa, const Table& table, i64 index, float* buffer, i64 n) {
  if (table.is_fp32) return static_cast<const float*>(table.data) + index;
  return widen(isa, static_cast<const T*>(table.data) + index, buffer, n);
}

// An optional input: `absent` in every element when it is null.
template <class T, class Isa>
const float* widen_or(Isa isa, const Table& table, float* buffer, i64 n, float absent) {
  if (table.data) return widen_table<T>(isa, table, 0, buffer, n);
  for (i64 i = 0; i < n; ++i) buffer[i] = absent;
  return buffer;
}

}  // namespace dsops::cpu
