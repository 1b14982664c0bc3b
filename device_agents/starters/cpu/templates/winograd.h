// Winograd's minimal filtering on 6x6 patches, which give 4x4 outputs of a 3x3 window, or 2x2 of a 5x5 one. The points
// are 0, +-A, +-B and infinity: these round less than the usual 1 and 2.
constexpr float A = 0.625f, B = 1.5f;

KF_INLINE void to_points(const vec (&d)[6], vec (&p)[6]) {
    const vec even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
    const vec even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
    p[0] = even_a - A * A * (d[2] - B * B * d[0]);
    p[1] = even_a + A * odd_a, p[2] = even_a - A * odd_a, p[3] = even_b + B * odd_b, p[4] = even_b - B * odd_b;
    p[5] = d[5] - B * B * d[3] - A * A * odd_a;
}

template <int size>
KF_INLINE void from_points(const vec (&p)[6], vec (&y)[size]) {
    const vec sum_a = p[1] + p[2], gap_a = p[1] - p[2], sum_b = p[3] + p[4], gap_b = p[3] - p[4];
    y[0] = p[0] + sum_a + sum_b;
    if constexpr (size == 2) y[1] = p[5] + A * gap_a + B * gap_b;
    else y[1] = A * gap_a + B * gap_b, y[2] = A * A * sum_a + B * B * sum_b, y[3] = p[5] + A * A * A * gap_a + B * B * B * gap_b;
}

template <int vectors, int64_t pitch>
static void winograd_block(int64_t left, const float* w, const float* points, int64_t depth, float* out) {
    if constexpr (vectors > 1)
        if (left <= (vectors - 1) * lanes) return winograd_block<vectors - 1, pitch>(left, w, points, depth, out);
    vec sums[CONV_ROWS][vectors] = {};
    accumulate(sums, depth, [&](int64_t c, int i) KF_LAMBDA { return w[c * CONV_ROWS + i]; },
               [&](int64_t c) KF_LAMBDA { return points + c * pitch; });
    put(sums, out, pitch);
}

// A convolution of stride 1 in height and width. Vectors run along the patches of a band, and taps in depth count as more
// channels. The weights are w[out / CONV_ROWS][36][depth tap][in][CONV_ROWS]. `finish(plane, j, part, v)` takes the results.
template <int64_t in, int64_t out, Axis D, Axis H, Axis W>
static void winograd(const float* x, const float* w, int64_t first, int64_t last, auto finish) {
    constexpr int TH = 7 - H.kernel, TW = 7 - W.kernel;
    constexpr int64_t down = ceil_div(H.out, TH), across = ceil_div(W.out, TW), blocks = ceil_div(out, CONV_ROWS);
    constexpr int64_t band = std::clamp<int64_t>(WINOGRAD_PATCHES / across, 1, down), bands = ceil_div(down, band);
    constexpr int64_t pitch = round_up(band * across, lanes), deep = D.kernel * in;
    constexpr int64_t row_pitch = round_up(across, lanes) * TW + lanes, half_pitch = pitch + round_up(3 * across, lanes) + lanes;
    constexpr int64_t point_pitch = deep * pitch + 16, sum_pitch = CONV_ROWS * pitch + 16;  // 16 keeps apart their cache sets
    const int64_t threads = omp_in_parallel() ? 1 : omp_get_max_threads(), places = (last - first) * D.out * bands;
    const int64_t share = ceil_div(blocks, ceil_div(threads, places)), shares = ceil_div(blocks, share);
    #pragma omp parallel for schedule(dynamic)
    for (int64_t unit = 0; unit < places * shares; unit++) {
        const int64_t place = unit / shares, top = place % bands * band, depth = place / bands % D.out;
        const int64_t n = first + place / bands / D.out, rows = std::min(band, down - top), count = rows * across;
        float *copy = scratch<0>((band * TH + 6) * row_pitch), *half = scratch<1>(TH * 6 * half_pitch);
        float *points = scratch<2>(36 * point_pitch), *sums = scratch<3>(36 * sum_pitch), *line = scratch<4>(TH * pitch * TW + lanes);
        int64_t begin = 0, end = D.kernel;
        while (begin < end && D.input(depth, begin) < 0) begin++;
        while (begin < end && D.input(depth, end - 1) < 0) end--;
        for (int64_t c = begin * in; c < end * in; c++) {
            const float* plane = x + ((n * in + c % in) * D.in + D.input(depth, c / in)) * H.in * W.in;
            for (int64_t r = 0, h = top * TH - H.padding; r < rows * TH + 6 - TH; r++, h++)
                gather_row<1, W.in>(h >= 0 && h < H.in ? plane + h * W.in : nullptr, -W.padding, across * TW + 6 - TW,
                                    copy + r * row_pitch);
            for (int64_t r = 0; r < rows * TH + 6 - TH; r++)  // along the width, once for the patches that share a row
                for (int64_t t = 0; t < across; t += lanes) {
                    vec d[6], p[6];
                    #pragma GCC unroll 3
                    for (int j = 0; j < 6; j += TW) {
                        vec v[TW];
                        for (int i = 0; i < TW; i++) v[i] = load(copy + r * row_pitch + t * TW + j + i * lanes);
                        unzip(v);
                        for (int i = 0; i < TW && j + i < 6; i++) d[j + i] = v[i];
                    }
                    to_points(d, p);
                    for (int j = 0; j < 6; j++) store(half + (r % TH * 6 + j) * half_pitch + r / TH * across + t, p[j]);
                }
            for (int64_t t = 0; t < count; t += lanes)
                for (int j = 0; j < 6; j++) {
                    vec d[6], p[6];
                    for (int i = 0; i < 6; i++) d[i] = load(half + (i % TH * 6 + j) * half_pitch + i / TH * across + t);
                    to_points(d, p);
                    for (int i = 0; i < 6; i++) store(points + (i * 6 + j) * point_pitch + c * pitch + t, p[i]);
                }
        }
        const int64_t height = std::min(rows * TH, H.out - top * TH), start = (depth * H.out + top * TH) * W.out;
        for (int64_t block = unit % shares * share; block < std::min((unit % shares + 1) * share, blocks); block++) {
            for (int64_t p = 0; p < 36; p++)
                for (int64_t t = 0; t < count; t += CONV_VECTORS * lanes)
                    winograd_block<CONV_VECTORS, pitch>(count - t, w + ((block * 36 + p) * deep + begin * in) * CONV_ROWS,
                                                        points + p * point_pitch + begin * in * pitch + t, (end - begin) * in,
                                                        sums + p * sum_pitch + t);
            for (int64_t c = 0; c < std::min<int64_t>(CONV_ROWS, out - block * CONV_ROWS); c++) {
                for (int64_t t = 0; t < count; t += lanes) {
                    vec partly[TH][6];
                    #pragma GCC unroll 6
                    for (int j = 0; j < 6; j++) {
                        vec p[6], y[TH];
                        for (int i = 0; i < 6; i++) p[i] = load(sums + (i * 6 + j) * sum_pitch + c * pitch + t);
                        from_points(p, y);
                        for (int i = 0; i < TH; i++) partly[i][j] = y[i];
                    }
                    #pragma GCC unroll 4
                    for (int i = 0; i < TH; i++) {
                        vec y[TW];
                        from_points(partly[i], y);
                        zip(y);
                        for (int j = 0; j < TW; j++) store(line + (i * pitch + t) * TW + j * lanes, y[j]);
                    }
                }
                for (int64_t r = 0; r < height; r++)
                    each_vector(W.out, [&](int64_t j, auto part) KF_LAMBDA {
                        const vec v = load(line + (r % TH * pitch + r / TH * across) * TW + j);
                        finish(n * out + block * CONV_ROWS + c, start + r * W.out + j, part, v);
                    });
            }
        }
    }
}
