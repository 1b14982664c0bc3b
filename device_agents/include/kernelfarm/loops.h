// #include <kernelfarm/loops.h>, after simd.h: loops with a partial last vector, shuffles and scratch. In namespace kf.
//   each_vector(n, [&](int64_t j, auto part) KF_LAMBDA { ... })    covers 0 <= j < n, a vector at a time
//   part.load(p), part.store(p, v), part.stream(p, v)    touch part.n floats: all lanes, or fewer at the end
//   part.only(v, fill)           v, with the float `fill` in the lanes past the end; part is a kf::Whole or a kf::Part
//   every<step>(p, n = lanes)    p[0], p[step], ... p[(n - 1) * step]; reads nothing past the last
//   unzip(v), zip(v)             on vec v[2^k]: consecutive floats to one vector for each phase, and back
//   transpose(from, from_pitch, rows, columns, to, to_pitch)    to[c][r] = from[r][c]
//   scratch<slot>(n)             n floats of this thread's own, aligned, and kept between calls
//   huge_pages(p, n)             before n new floats are first written, asks for large pages, which fault far less often
//   ceil_div(a, b), round_up(a, b), log1p(v), expm1(v)
#ifndef KERNELFARM_LOOPS_H
#define KERNELFARM_LOOPS_H

#include <algorithm>
#include <cstdlib>
#include <utility>
#include <sys/mman.h>

#define KF_LAMBDA __attribute__((always_inline))

namespace kf {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

namespace detail {
KF_INLINE vec from_bools(const bool* p, int64_t n) {
    uint8_t bytes[lanes] = {};
    std::memcpy(bytes, p, n);
    ints wide;
    for (int i = 0; i < lanes; i++) wide[i] = bytes[i];
    return __builtin_convertvector(wide, vec);
}

// Lane i of the result is lane `source(i)` of a followed by b.
template <typename Source>
KF_INLINE vec pick(vec a, vec b, Source source) {
    return [&]<int... i>(std::integer_sequence<int, i...>) KF_LAMBDA {
#if defined(__clang__)
        return __builtin_shufflevector(a, b, Source{}(i)...);
#else
        return __builtin_shuffle(a, b, ints{source(i)...});
#endif
    }(std::make_integer_sequence<int, lanes>{});
}
}  // namespace detail

struct Whole {
    static constexpr int64_t n = lanes;
    KF_INLINE vec load(const float* p) const { return kf::load(p); }
    KF_INLINE vec load(const bool* p) const { return detail::from_bools(p, n); }
    KF_INLINE void store(float* p, vec v) const { kf::store(p, v); }
    KF_INLINE void stream(float* p, vec v) const { kf::stream(p, v); }
    KF_INLINE vec only(vec v, float) const { return v; }
};

struct Part {
    int64_t n;
    KF_INLINE vec load(const float* p) const { return kf::load(p, n); }
    KF_INLINE vec load(const bool* p) const { return detail::from_bools(p, n); }
    KF_INLINE void store(float* p, vec v) const { kf::store(p, v, n); }
    KF_INLINE void stream(float* p, vec v) const { kf::store(p, v, n); }
    KF_INLINE vec only(vec v, float fill) const { return first(n, v, splat(fill)); }
};

template <typename Body>
KF_INLINE void each_vector(int64_t n, Body body) {
    int64_t j = 0;
    for (; j + lanes <= n; j += lanes) body(j, Whole{});
    if (j < n) body(j, Part{n - j});
}

template <int count>
KF_INLINE void unzip(vec (&v)[count]) {
    static_assert((count & (count - 1)) == 0, "the count must be a power of two");
    #pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctz(count); round++) {
        vec next[count];
        #pragma GCC unroll 8
        for (int k = 0; k < count / 2; k++) {
            next[k] = detail::pick(v[2 * k], v[2 * k + 1], [](int i) { return 2 * i; });
            next[k + count / 2] = detail::pick(v[2 * k], v[2 * k + 1], [](int i) { return 2 * i + 1; });
        }
        #pragma GCC unroll 16
        for (int k = 0; k < count; k++) v[k] = next[k];
    }
}

template <int count>
KF_INLINE void zip(vec (&v)[count]) {
    static_assert((count & (count - 1)) == 0, "the count must be a power of two");
    #pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctz(count); round++) {
        vec next[count];
        #pragma GCC unroll 8
        for (int k = 0; k < count / 2; k++) {
            const vec a = v[k], b = v[k + count / 2];
            next[2 * k] = detail::pick(a, b, [](int i) { return i / 2 + i % 2 * lanes; });
            next[2 * k + 1] = detail::pick(a, b, [](int i) { return (lanes + i) / 2 + i % 2 * lanes; });
        }
        #pragma GCC unroll 16
        for (int k = 0; k < count; k++) v[k] = next[k];
    }
}

template <int step>
KF_INLINE vec every(const float* p, int64_t n = lanes) {
    if constexpr (step == 1 || step == 2 || step == 4) {
        vec v[step];
        #pragma GCC unroll 4
        for (int k = 0; k < step; k++) {
            const int64_t left = (n - 1) * step + 1 - k * lanes;
            v[k] = left >= lanes ? load(p + k * lanes) : load(p + k * lanes, std::max<int64_t>(left, 0));
        }
        unzip(v);
        return v[0];
    } else {
        vec v{};
        #pragma GCC unroll 16
        for (int i = 0; i < lanes; i++) v[i] = i < n ? p[i * step] : 0.0f;
        return v;
    }
}

inline void transpose(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float* to, int64_t to_pitch) {
    for (int64_t r = 0; r < rows; r += lanes) {
        for (int64_t c = 0; c < columns; c += lanes) {
            const int64_t height = rows - r, width = columns - c;
            if (height >= lanes && width >= lanes) {
                vec v[lanes];
                #pragma GCC unroll 16
                for (int i = 0; i < lanes; i++) v[i] = load(from + (r + i) * from_pitch + c);
                zip(v);
                #pragma GCC unroll 16
                for (int i = 0; i < lanes; i++) store(to + (c + i) * to_pitch + r, v[i]);
                continue;
            }
            for (int64_t i = r; i < std::min(r + lanes, rows); i++)
                for (int64_t j = c; j < std::min(c + lanes, columns); j++) to[j * to_pitch + i] = from[i * from_pitch + j];
        }
    }
}

constexpr size_t huge_page = 2 << 20;

inline void huge_pages(float* p, int64_t n) {
    const uintptr_t begin = round_up(uintptr_t(p), huge_page), end = uintptr_t(p + n) / huge_page * huge_page;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only advice, so it may fail
}

namespace {  // or every library in the process would share one set of slots
struct Slot {
    float* data = nullptr;
    int64_t size = 0;
    ~Slot() { std::free(data); }
};

template <int slot>
__attribute__((noinline)) float* scratch(int64_t n) {
    thread_local Slot mine;
    if (n > mine.size) {
        std::free(mine.data);
        const size_t unit = n * sizeof(float) >= huge_page / 4 ? huge_page : 64, bytes = round_up(n * sizeof(float), unit);
        if (!(mine.data = static_cast<float*>(std::aligned_alloc(unit, bytes)))) std::abort();
        huge_pages(mine.data, bytes / sizeof(float));
        std::memset(mine.data, 0, bytes);  // lanes that are computed and dropped must not hold slow subnormals
        mine.size = n;
    }
    return mine.data;
}
}  // namespace

KF_INLINE vec log1p(vec x) {
    const vec u = 1.0f + x;  // the quotient takes back the rounding of this sum
    return u == 1.0f || u == INFINITY ? x : log(u) * (x / (u - 1.0f));
}

KF_INLINE vec expm1(vec x) {
    const vec series = x * detail::polynomial(x, 1.0f, 1 / 2.0f, 1 / 6.0f, 1 / 24.0f, 1 / 120.0f, 1 / 720.0f, 1 / 5040.0f);
    return abs(x) < 0.35f ? series : exp(x) - 1.0f;
}

}  // namespace kf

#endif
