// Winograd's minimal filtering: 6 points give 4 outputs of 3 taps. The points are 0, +-A, +-B and infinity, which round
// less than the usual 1 and 2. An axis with a single tap has a single point.
constexpr float A = 0.625f, B = 1.5f;

KF_INLINE void to_points(const vec (&d)[1], vec (&p)[1]) { p[0] = d[0]; }
KF_INLINE void to_points(const vec (&d)[6], vec (&p)[6]) {
    const vec even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
    const vec even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
    p[0] = even_a - A * A * (d[2] - B * B * d[0]);
    p[1] = even_a + A * odd_a, p[2] = even_a - A * odd_a, p[3] = even_b + B * odd_b, p[4] = even_b - B * odd_b;
    p[5] = d[5] - B * B * d[3] - A * A * odd_a;
}

KF_INLINE void from_points(const vec (&p)[1], vec (&y)[1]) { y[0] = p[0]; }
KF_INLINE void from_points(const vec (&p)[6], vec (&y)[4]) {
    const vec sum_a = p[1] + p[2], gap_a = p[1] - p[2], sum_b = p[3] + p[4], gap_b = p[3] - p[4];
    y[0] = p[0] + sum_a + sum_b, y[1] = A * gap_a + B * gap_b;
    y[2] = A * A * sum_a + B * B * sum_b, y[3] = p[5] + A * A * A * gap_a + B * B * B * gap_b;
}

// A longer or a strided window is a sum of parts, each of 3 taps that lie one stride apart.
constexpr int64_t first_tap(Axis axis, int64_t part) {
    return part / axis.stride * 3 * axis.stride + part % axis.stride;
}
constexpr int64_t parts_of(Axis axis, int64_t n = 0) {
    return first_tap(axis, n) < axis.kernel ? parts_of(axis, n + 1) : n;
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

// Vectors run along the patches of a band. Parts, and taps in depth, count as more channels: the weights are
// w[out / CONV_ROWS][point][depth tap][part][in][CONV_ROWS]. `finish(plane, j, part, v)` takes the results.
template <int64_t in, int64_t out, Axis D, Axis H, Axis W>
static void winograd(const float* x, const float* w, int64_t first, int64_t last, auto finish) {
    constexpr int tall = H.kernel > 1 ? 4 : 1, PH = H.kernel > 1 ? 6 : 1;  // a patch's rows of outputs, and of points
    constexpr int64_t down = ceil_div(H.out, tall);
    constexpr int64_t spans = ceil_div(W.out, 4) > 2 * WINOGRAD_PATCHES ? ceil_div(W.out, 4 * WINOGRAD_PATCHES) : 1;
    constexpr int64_t across = spans > 1 ? WINOGRAD_PATCHES : ceil_div(W.out, 4), blocks = ceil_div(out, CONV_ROWS);
    constexpr int64_t band = std::clamp<int64_t>(WINOGRAD_PATCHES / across, 1, down), bands = ceil_div(down, band);
    constexpr int64_t parts_across = parts_of(W), layer = parts_of(H) * parts_across * in, deep = D.kernel * layer;
    constexpr int64_t pitch = round_up(band * across, lanes), row_pitch = 4 * round_up(across, lanes) + 2 * lanes;
    constexpr int64_t half_pitch = pitch + round_up(across, lanes) + lanes;
    constexpr int64_t point_pitch = deep * pitch + 16, sum_pitch = CONV_ROWS * pitch + 16;  // 16 parts their cache sets
    const int64_t threads = omp_in_parallel() ? 1 : omp_get_max_threads();
    const int64_t places = (last - first) * D.out * bands * spans;
    const int64_t portion = ceil_div(blocks, ceil_div(threads, places)), portions = ceil_div(blocks, portion);
    share(places * portions, [=](int64_t unit) KF_LAMBDA {
        const int64_t place = unit / portions, left = place % spans * across * 4;
        const int64_t top = place / spans % bands * band * tall;
        const int64_t depth = place / spans / bands % D.out, n = first + place / spans / bands / D.out;
        const int64_t height = std::min(band * tall, H.out - top), rows = round_up(height, tall) + PH - tall;
        const int64_t width = spans > 1 ? std::min(4 * across, W.out - left) : W.out;
        const int64_t count = spans > 1 ? ceil_div(width, 4) : ceil_div(height, tall) * across;
        float *copy = scratch<0>((band * tall + 2) * row_pitch), *half = scratch<1>(tall * 6 * half_pitch);
        float *points = scratch<2>(PH * 6 * point_pitch), *sums = scratch<3>(PH * 6 * sum_pitch);
        float* line = scratch<4>(tall * pitch * 4 + lanes);
        int64_t begin = 0, end = D.kernel;
        while (begin < end && D.input(depth, begin) < 0) begin++;
        while (begin < end && D.input(depth, end - 1) < 0) end--;
        for (int64_t c = begin * layer; c < end * layer; c++) {
            const float* plane = x + ((n * in + c % in) * D.in + D.input(depth, c / layer)) * H.in * W.in;
            const int64_t part = c % layer / in;
            const int64_t start = left * W.stride + first_tap(W, part % parts_across) - W.padding;
            for (int64_t r = 0; r < rows; r++) {
                const int64_t h = (top + r) * H.stride + first_tap(H, part / parts_across) - H.padding;
                gather_row<W.stride, W.in>(h >= 0 && h < H.in ? plane + h * W.in : nullptr, start, 4 * across + 2,
                                           copy + r * row_pitch);
            }
            for (int64_t r = 0; r < rows; r++)  // along the width, once for the patches that share a row
                for (int64_t t = 0; t < across; t += lanes) {
                    vec near[4], far[4], p[6];
                    for (int i = 0; i < 4; i++) near[i] = load(copy + r * row_pitch + 4 * t + i * lanes);
                    for (int i = 0; i < 4; i++) far[i] = load(copy + r * row_pitch + 4 * t + i * lanes + 4);
                    unzip(near), unzip(far);
                    to_points({near[0], near[1], near[2], near[3], far[0], far[1]}, p);
                    for (int j = 0; j < 6; j++)
                        store(half + (r % tall * 6 + j) * half_pitch + r / tall * across + t, p[j]);
                }
            for (int64_t t = 0; t < count; t += lanes)
                for (int j = 0; j < 6; j++) {
                    vec d[PH], p[PH];
                    for (int i = 0; i < PH; i++)
                        d[i] = load(half + (i % tall * 6 + j) * half_pitch + i / tall * across + t);
                    to_points(d, p);
                    for (int i = 0; i < PH; i++) store(points + (i * 6 + j) * point_pitch + c * pitch + t, p[i]);
                }
        }
        const int64_t first_block = unit % portions * portion;
        for (int64_t block = first_block; block < std::min(first_block + portion, blocks); block++) {
            const float* weights = w + (block * PH * 6 * deep + begin * layer) * CONV_ROWS;
            for (int64_t p = 0; p < PH * 6; p++)
                for (int64_t t = 0; t < count; t += CONV_VECTORS * lanes)
                    winograd_block<CONV_VECTORS, pitch>(count - t, weights + p * deep * CONV_ROWS,
                                                        points + p * point_pitch + begin * layer * pitch + t,
                                                        (end - begin) * layer, sums + p * sum_pitch + t);
            for (int64_t c = 0; c < std::min<int64_t>(CONV_ROWS, out - block * CONV_ROWS); c++) {
                for (int64_t t = 0; t < count; t += lanes) {
                    vec partly[tall][6];
                    #pragma GCC unroll 6
                    for (int j = 0; j < 6; j++) {
                        vec p[PH], y[tall];
                        for (int i = 0; i < PH; i++) p[i] = load(sums + (i * 6 + j) * sum_pitch + c * pitch + t);
                        from_points(p, y);
                        for (int i = 0; i < tall; i++) partly[i][j] = y[i];
                    }
                    #pragma GCC unroll 4
                    for (int i = 0; i < tall; i++) {
                        vec y[4];
                        from_points(partly[i], y);
                        zip(y);
                        for (int j = 0; j < 4; j++) store(line + (i * pitch + t) * 4 + j * lanes, y[j]);
                    }
                }
                for (int64_t r = 0; r < height; r++)
                    each_vector(width, [&](int64_t j, auto part) KF_LAMBDA {
                        const vec v = load(line + (r % tall * pitch + r / tall * across) * 4 + j);
                        finish(n * out + block * CONV_ROWS + c, (depth * H.out + top + r) * W.out + left + j, part, v);
                    });
            }
        }
    });
}
