// A chunk is eight neighbouring elements: what a thread loads, converts and stores at once.
#pragma once

#include "common/rows.h"

namespace dsops::gpu {

constexpr int kChunk = 8;

// What is known of a chunk at compile time. Kernels are compiled for kWhole, which their launcher
// has checked, and for a kind that fits any width and pointer.
enum Fit {
  kWhole,  // eight elements, aligned
  kLoose,  // eight elements, anywhere
  kPart,   // up to eight, anywhere
  kOne,    // a single element
};

// Which of a chunk's elements exist. Nothing else is read or written.
template <Fit F>
struct Span {
  int count;  // for kPart

  DSOPS_DEVICE bool has(int j) const { return F == kPart ? j < count : F != kOne || j == 0; }

  template <class Body>
  DSOPS_DEVICE void each(Body body) const {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (has(j)) body(j);
    }
  }

  // For the pointer that a kLoose chunk was aligned to.
  DSOPS_DEVICE Span<F == kLoose ? kWhole : F> aligned() const { return {count}; }
};

template <Fit F>
DSOPS_DEVICE Span<F> leading(i64 count) {
  return {int(lesser<i64>(count, kChunk))};
}

// The bytes that hold these elements at four bits each.
template <Fit F>
DSOPS_DEVICE Span<F> nibble_bytes(Span<F> elements) {
  return {(elements.count + 1) / 2};
}

// A chunk as it lies in memory.
template <class T, int N = kChunk>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Raw {
  u32 word[N * sizeof(T) / 4];
};

struct Floats {
  float value[kChunk];

  DSOPS_DEVICE float& operator[](int j) { return value[j]; }
  DSOPS_DEVICE float operator[](int j) const { return value[j]; }
};

template <class F>
DSOPS_DEVICE void for_chunk(F f) {
#pragma unroll
  for (int j = 0; j < kChunk; ++j) f(j);
}

DSOPS_DEVICE Floats filled(float x) { return {{x, x, x, x, x, x, x, x}}; }

DSOPS_DEVICE u32 element_bits(u8 x) { return x; }
DSOPS_DEVICE u32 element_bits(fp16 x) { return x.bits; }
DSOPS_DEVICE u32 element_bits(bf16 x) { return x.bits; }
DSOPS_DEVICE u32 element_bits(float x) { return to_bits(x); }
DSOPS_DEVICE void set_element(u8& x, u32 bits) { x = u8(bits); }
DSOPS_DEVICE void set_element(fp16& x, u32 bits) { x.bits = u16(bits); }
DSOPS_DEVICE void set_element(bf16& x, u32 bits) { x.bits = u16(bits); }
DSOPS_DEVICE void set_element(float& x, u32 bits) { x = from_bits(bits); }

template <class T, int N>
DSOPS_DEVICE void insert(Raw<T, N>& raw, int j, T x) {
  raw.word[j * sizeof(T) / 4] |= element_bits(x) << (j * sizeof(T) % 4 * 8);
}

// Element j in the low bits; its neighbours may lie above it.
template <class T, int N>
DSOPS_DEVICE u32 extract(const Raw<T, N>& raw, int j) {
  return raw.word[j * sizeof(T) / 4] >> (j * sizeof(T) % 4 * 8);
}

// Missing elements are zero.
template <int N = kChunk, class T, Fit F>
DSOPS_DEVICE Raw<T, N> load(const T* p, Span<F> span) {
  constexpr int kWords = N * sizeof(T) / 4;
  Raw<T, N> raw{};
  if (F == kWhole || (span.has(N - 1) && u64(p) % alignof(Raw<T, N>) == 0)) {
    raw = *reinterpret_cast<const Raw<T, N>*>(p);
  } else if (span.has(N - 1) && (sizeof(T) == 4 || u64(p) % 4 == 0)) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) raw.word[i] = reinterpret_cast<const u32*>(p)[i];
  } else if (span.has(N - 1) && sizeof(T) == 2) {  // half a word, whole words, and half a word
    u32 before = element_bits(p[0]) << 16;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const u32 next =
          i + 1 < kWords ? reinterpret_cast<const u32*>(p + 1)[i] : element_bits(p[N - 1]);
      raw.word[i] = before >> 16 | next << 16;
      before = next;
    }
  } else {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (span.has(j)) insert(raw, j, p[j]);
    }
  }
  return raw;
}

template <class T, int N, Fit F>
DSOPS_DEVICE void store(T* p, Span<F> span, const Raw<T, N>& raw) {
  constexpr int kWords = N * sizeof(T) / 4;
  if (F == kWhole || (span.has(N - 1) && u64(p) % alignof(Raw<T, N>) == 0)) {
    if constexpr (kWords < 4) {
      *reinterpret_cast<Raw<T, N>*>(p) = raw;
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4)
        vendor::store_four(reinterpret_cast<u32*>(p) + i, raw.word + i);
    }
  } else if (span.has(N - 1)) {  // the bytes before an aligned word, whole words, and the rest
    const int head = sizeof(T) == 4 ? 0 : int(-u64(p) & (4 - sizeof(T)));
    u8 *const start = reinterpret_cast<u8*>(p), *const end = start + 4 * kWords;
    u32* const words = reinterpret_cast<u32*>(start + head);
    const u32 first = raw.word[0], last = raw.word[kWords - 1];
    if (head & 1) start[0] = u8(first);
    if (head & 2) reinterpret_cast<u16*>(words)[-1] = u16(first >> (head & 1) * 8);
#pragma unroll
    for (int i = 0; i + 1 < kWords; ++i) {
      words[i] = u32((u64(raw.word[i + 1]) << 32 | raw.word[i]) >> head * 8);
    }
    if (head == 0) words[kWords - 1] = last;
    if (head == 1 || head == 2) *reinterpret_cast<u16*>(words + kWords - 1) = u16(last >> head * 8);
    if (head & 1) end[-1] = u8(last >> 24);
  } else {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (span.has(j)) set_element(p[j], extract(raw, j));
    }
  }
}

// The same words, cut short or followed by zeros.
template <int M, class T, int N>
DSOPS_DEVICE Raw<T, M> resized(const Raw<T, N>& raw) {
  Raw<T, M> result{};
#pragma unroll
  for (int i = 0; i < (M < N ? M : N) * sizeof(T) / 4; ++i) result.word[i] = raw.word[i];
  return result;
}

// The same words, but the compiler may not reuse what it has made of them. Unpacking them again
// is cheaper than the registers for keeping the floats.
template <class T>
DSOPS_DEVICE Raw<T> afresh(Raw<T> raw) {
#pragma unroll
  for (u32& word : raw.word) vendor::forget(word);
  return raw;
}

template <class T, Fit F>
DSOPS_DEVICE Raw<T> afresh(const Raw<T>& raw, Span<F>) {
  return F == kOne ? raw : afresh(raw);  // which would keep seven elements that do not exist
}

DSOPS_DEVICE void unpack_pair(const Raw<float>& raw, int i, float& low, float& high) {
  low = from_bits(raw.word[2 * i]);
  high = from_bits(raw.word[2 * i + 1]);
}
DSOPS_DEVICE void unpack_pair(const Raw<fp16>& raw, int i, float& low, float& high) {
  vendor::unpack_fp16(raw.word[i], low, high);
}
DSOPS_DEVICE void unpack_pair(const Raw<bf16>& raw, int i, float& low, float& high) {
  low = from_bits(raw.word[i] << 16);
  high = from_bits(raw.word[i] & 0xffff0000u);
}

DSOPS_DEVICE void pack_pair(Raw<float>& raw, int i, float low, float high) {
  raw.word[2 * i] = to_bits(low);
  raw.word[2 * i + 1] = to_bits(high);
}
DSOPS_DEVICE void pack_pair(Raw<fp16>& raw, int i, float low, float high) {
  raw.word[i] = vendor::pack_fp16(low, high);
}
DSOPS_DEVICE void pack_pair(Raw<bf16>& raw, int i, float low, float high) {
#if defined(DSOPS_HAS_PACK_BF16)
  raw.word[i] = vendor::pack_bf16(low, high);
#else
  raw.word[i] = round_to_bf16(low) | round_to_bf16(high) << 16;
#endif
}

template <class T>
DSOPS_DEVICE Floats unpack(const Raw<T>& raw) {
  Floats v;
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) unpack_pair(raw, i, v[2 * i], v[2 * i + 1]);
  return v;
}

template <class T>
DSOPS_DEVICE Raw<T> pack(const Floats& v) {
  Raw<T> raw;
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) pack_pair(raw, i, v[2 * i], v[2 * i + 1]);
  return raw;
}

template <class T>
DSOPS_DEVICE float to_float(T x) {
  return unpack(Raw<T>{{element_bits(x)}})[0];
}

template <class T>
DSOPS_DEVICE void store_one(T* p, float x) {
  store(p, Span<kOne>{}, pack<T>(filled(x)));
}

template <class T, Fit F>
DSOPS_DEVICE Floats load_table(const Table& table, i64 index, Span<F> span) {
  if (sizeof(T) == sizeof(float) || table.is_fp32) {
    return unpack(load(static_cast<const float*>(table.data) + index, span));
  }
  return unpack(load(static_cast<const T*>(table.data) + index, span));
}

// An optional input: `absent` in every element when it is null.
template <class T, Fit F>
DSOPS_DEVICE Floats load_or(const Table& table, i64 index, Span<F> span, float absent) {
  return table.data ? load_table<T>(table, index, span) : filled(absent);
}

}  // namespace dsops::gpu
