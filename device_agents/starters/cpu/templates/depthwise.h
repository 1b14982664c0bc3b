// Each of `out` channels filters one of `in`. A block of output rows shares the loads of its input rows, which are read
// in place unless they need padding. `finish(plane, j, part, v)` takes the results.
template <int64_t in, int64_t out, Axis H, Axis W>
static void depthwise(const float* x, const float* w, int64_t first, int64_t last, auto finish) {
    constexpr int rows = std::min<int64_t>(DEPTHWISE_ROWS, H.out), reach = (H.kernel - 1) * H.dilation + 1;
    constexpr int64_t height = (H.out - 1) * H.stride + reach;
    constexpr int64_t width = (W.out - 1) * W.stride + (W.kernel - 1) * W.dilation + 1;
    constexpr bool padded = H.padding || W.padding || height > H.in || width > W.in;
    constexpr int64_t pitch = padded ? round_up(width, lanes) : W.in;
    share((last - first) * out, [=](int64_t unit) KF_LAMBDA {
        const int64_t plane = first * out + unit;
        const float *source = x + plane / (out / in) * H.in * W.in, *input = source;
        if constexpr (padded) {
            float* copy = scratch<0>(height * pitch + lanes);
            for (int64_t r = 0, h = -H.padding; r < height; r++, h++)
                gather_row<1, W.in>(h >= 0 && h < H.in ? source + h * W.in : nullptr, -W.padding, width,
                                    copy + r * pitch);
            input = copy;
        }
        vec weights[H.kernel][W.kernel];
        for (int t = 0; t < H.kernel * W.kernel; t++)
            weights[t / W.kernel][t % W.kernel] = splat(w[plane % out * H.kernel * W.kernel + t]);
        for (int64_t next = 0; next < H.out; next += rows) {
            const int64_t top = std::min(next, H.out - rows);  // the last block overlaps the one before
            each_vector(W.out, [&](int64_t j, auto part) KF_LAMBDA {
                vec sums[rows] = {};
                #pragma GCC unroll 64
                for (int r = 0; r < (rows - 1) * H.stride + reach; r++) {
                    #pragma GCC unroll 16
                    for (int kw = 0; kw < W.kernel; kw++) {
                        const float* window = input + (top * H.stride + r) * pitch + j * W.stride;
                        const vec v = every<W.stride>(window + kw * W.dilation, part.n);
                        #pragma GCC unroll 16
                        for (int i = 0; i < rows; i++) {
                            const int offset = r - i * H.stride;
                            if (offset >= 0 && offset < reach && offset % H.dilation == 0)
                                sums[i] = kf::fma(weights[offset / H.dilation][kw], v, sums[i]);
                        }
                    }
                }
                #pragma GCC unroll 16
                for (int i = 0; i < rows; i++) {
                    if (DEPTHWISE_PREFETCH)
                        __builtin_prefetch(source + (H.in + (top + i) * H.stride) * W.in + j * W.stride, 0, 2);
                    finish(plane, (top + i) * W.out + j, part, sums[i]);
                }
            });
        }
    });
}
