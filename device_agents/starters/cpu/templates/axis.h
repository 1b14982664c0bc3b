// A window along depth, height or width. Tap k of output o reads input o * stride + k * dilation - padding; if it is
// transposed, input and output change places.
struct Axis {
    int64_t in, out, kernel, stride, padding, dilation;
    bool transposed;

    constexpr int64_t input(int64_t o, int64_t k) const {  // or -1, if there is none
        const int64_t reach = transposed ? o + padding - k * dilation : o * stride + k * dilation - padding;
        const int64_t i = !transposed ? reach : reach % stride ? -1 : reach / stride;
        return i >= 0 && i < in ? i : -1;
    }
};

// to[u] = row[start + u * step], or zero outside the row, for u < count. It may write a vector past the end.
template <int step, int64_t width>
KF_INLINE void gather_row(const float* row, int64_t start, int64_t count, float* to) {
    const int64_t begin = row ? std::min(count, ceil_div(std::max<int64_t>(-start, 0), step)) : count;
    const int64_t end = std::clamp(ceil_div(width - start, step), begin, count);
    for (int64_t u = 0; u < begin; u += lanes) store(to + u, vec{});
    each_vector(end - begin, [&](int64_t u, auto part) KF_LAMBDA {
        store(to + begin + u, every<step>(row + start + (begin + u) * step, part.n));
    });
    for (int64_t u = end; u < count; u += lanes) store(to + u, vec{});
}
