// The window is separable: for a band of outputs it is folded down the rows first, and then along them.
// `finish(plane, j, part, v)` takes the results.
template <typename Fold, int64_t channels, Axis D, Axis H, Axis W>
static void pool(const float* x, int64_t first, int64_t last, auto finish) {
    constexpr int64_t reach = round_up(W.out, lanes) * W.stride + (W.kernel - 1) * W.dilation;
    constexpr int64_t margin = round_up(W.padding, lanes), pitch = margin + round_up(std::max(reach, W.in), lanes);
    constexpr int64_t band = std::clamp<int64_t>(POOL_FLOATS / pitch, 1, H.out), taps = D.kernel * H.kernel;
    constexpr int64_t bands = ceil_div(H.out, band);
    share_ranges((last - first) * channels * D.out * bands, [=](int64_t begin, int64_t end) KF_LAMBDA {
        float *folded = scratch<0>((band + 1) * pitch), *nothing = folded + band * pitch;
        float* line = scratch<1>(band * W.out + lanes);
        std::fill_n(folded, (band + 1) * pitch, Fold::none);
        for (int64_t unit = begin; unit < end; unit++) {
            const int64_t plane = first * channels + unit / bands / D.out, depth = unit / bands % D.out;
            const int64_t top = unit % bands * band, rows = std::min(band, H.out - top);
            for (int64_t r = 0; r < rows; r++) {
                const float* sources[taps];
                #pragma GCC unroll 16
                for (int t = 0; t < taps; t++) {
                    const int64_t d = D.input(depth, t / H.kernel), h = H.input(top + r, t % H.kernel);
                    sources[t] = d < 0 || h < 0 ? nothing : x + ((plane * D.in + d) * H.in + h) * W.in;
                }
                each_vector(W.in, [&](int64_t j, auto part) KF_LAMBDA {
                    vec v = part.load(sources[0] + j);
                    #pragma GCC unroll 16
                    for (int t = 1; t < taps; t++) v = Fold::of(v, part.load(sources[t] + j));
                    store(folded + r * pitch + margin + j, part.only(v, Fold::none));
                });
            }
            for (int64_t r = 0; r < rows; r++)
                for (int64_t j = 0; j < W.out; j += lanes) {
                    const float* window = folded + r * pitch + margin - W.padding + j * W.stride;
                    vec v = every<W.stride>(window);
                    #pragma GCC unroll 16
                    for (int t = 1; t < W.kernel; t++) v = Fold::of(v, every<W.stride>(window + t * W.dilation));
                    store(line + r * W.out + j, v);
                }
            each_vector(rows * W.out, [&](int64_t j, auto part) KF_LAMBDA {
                finish(plane, (depth * H.out + top) * W.out + j, part, load(line + j));
            });
        }
    });
}
