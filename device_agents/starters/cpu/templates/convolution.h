// An axis as stride-1 convolutions. Output `out_step * t + phase` reads input `in_step * t + shift`, for the taps of
// that phase: a strided convolution splits its input into phases, and a transposed one its output.
struct Phases {
    Axis axis;
    int64_t in_step = axis.transposed ? 1 : axis.stride, out_step = axis.transposed ? axis.stride : 1;
    int64_t positions = ceil_div(axis.out, out_step);
    int64_t lowest = std::min(shift(0), shift(axis.kernel - 1));
    int64_t reach = std::max(shift(0), shift(axis.kernel - 1)) - lowest, halo = reach / in_step;
    int64_t gap = axis.transposed ? 1 : axis.dilation, shifts = reach / gap + 1;

    constexpr int64_t phase(int64_t k) const {
        return ((k * axis.dilation - axis.padding) % out_step + out_step) % out_step;
    }
    constexpr int64_t shift(int64_t k) const {
        const int64_t offset = k * axis.dilation - axis.padding;
        return axis.transposed ? (phase(k) - offset) / out_step : offset;
    }
};

struct Tap { int64_t input, weights; };

template <int vectors, int64_t channels, int64_t plane>
static void convolve_block(int64_t left, const float* x, const float* w, const Tap* tap, const Tap* end, float* out,
                           int64_t pitch) {
    if constexpr (vectors > 1)
        if (left <= (vectors - 1) * lanes)
            return convolve_block<vectors - 1, channels, plane>(left, x, w, tap, end, out, pitch);
    vec sums[CONV_ROWS][vectors] = {};
    for (; tap < end; tap++) {
        const float *weights = w + tap->weights, *input = x + tap->input;
        accumulate(sums, channels, [&](int64_t c, int i) KF_LAMBDA { return weights[c * CONV_ROWS + i]; },
                   [&](int64_t c) KF_LAMBDA { return input + c * plane; });
    }
    put(sums, out, pitch);
}

// Direct convolution, with `in` and `out` channels in each group. A unit of work copies a band of the input, padded,
// and treats its rows as one line, so that each tap is an offset. Vectors run along that line, and no layout changes.
// Where a copy costs CONV_UNFOLD multiply-adds and so pays, each column of taps has its own, and no lane is wasted.
// The weights are w[group][out / CONV_ROWS][tap][in][CONV_ROWS]. `finish(plane, j, part, v)` takes the results.
template <int64_t groups, int64_t in, int64_t out, Axis D, Axis H, Axis W>
static void convolution(const float* x, const float* w, int64_t first, int64_t last, auto finish) {
    static constexpr Phases Y{H}, X{W};
    constexpr int64_t phases = Y.out_step * X.out_step;
    constexpr int64_t room = std::max<int64_t>(CONV_POSITIONS / X.out_step, 4 * lanes);
    constexpr int64_t span = X.positions > 2 * room ? room : X.positions;
    constexpr bool unfold = X.halo * out * H.kernel * W.kernel > CONV_UNFOLD * span * phases * (X.shifts - X.in_step);
    constexpr int64_t halo = unfold ? 0 : X.halo, pitch = span + halo, columns = unfold ? X.shifts : X.in_step;
    constexpr int64_t band = ceil_div(Y.positions, ceil_div(Y.positions, std::max<int64_t>(room / pitch, 1)));
    constexpr int64_t bands = ceil_div(Y.positions, band), spans = ceil_div(X.positions, span);
    constexpr int64_t sheet = (band + Y.halo) * pitch, plane = round_up(Y.in_step * columns * sheet + lanes, 32) + 16;
    constexpr int64_t length = round_up(band * pitch + lanes, 32) + 16, taps = D.kernel * H.kernel * W.kernel;
    constexpr int64_t blocks = ceil_div(out, CONV_ROWS);
    const int64_t threads = omp_in_parallel() ? 1 : omp_get_max_threads();
    const int64_t places = (last - first) * groups * D.out * bands * spans;
    const int64_t portion = ceil_div(blocks, threads > 1 ? ceil_div(2 * threads, places) : 1);
    const int64_t portions = ceil_div(blocks, portion);
    share(places * portions, [=](int64_t unit) KF_LAMBDA {
        const int64_t place = unit / portions, left = place % spans * span, top = place / spans % bands * band;
        const int64_t depth = place / spans / bands % D.out, image = first * groups + place / spans / bands / D.out;
        const int64_t rows = std::min(band, Y.positions - top), count = rows * pitch - halo;
        float *copy = scratch<0>(D.kernel * in * plane + 2 * lanes), *sums = scratch<1>(phases * CONV_ROWS * length);
        float* line = scratch<2>(phases * (length + lanes));
        for (int64_t kd = 0; kd < D.kernel; kd++)
            for (int64_t c = 0, d = D.input(depth, kd); c < in && d >= 0; c++)
                for (int64_t p = 0; p < Y.in_step * columns; p++)
                    for (int64_t r = 0; r < rows + Y.halo; r++) {
                        const int64_t h = (top + r) * Y.in_step + p / columns + Y.lowest;
                        const int64_t at = (((image * in + c) * D.in + d) * H.in + h) * W.in;
                        const int64_t start = left * X.in_step + p % columns * (unfold ? X.gap : 1) + X.lowest;
                        gather_row<X.in_step, W.in>(h >= 0 && h < H.in ? x + at : nullptr, start, pitch,
                                                    copy + (kd * in + c) * plane + p * sheet + r * pitch);
                    }
        Tap list[taps], *starts[phases + 1] = {list};
        for (int64_t p = 0; p < phases; p++) {
            starts[p + 1] = starts[p];
            for (int64_t t = 0; t < taps; t++) {
                const int64_t kd = t / W.kernel / H.kernel, kh = t / W.kernel % H.kernel, kw = t % W.kernel;
                if (Y.phase(kh) * X.out_step + X.phase(kw) != p || D.input(depth, kd) < 0) continue;
                const int64_t dy = Y.shift(kh) - Y.lowest, dx = X.shift(kw) - X.lowest;
                const int64_t within = dy % Y.in_step * columns * sheet + dy / Y.in_step * pitch;
                const int64_t across = unfold ? dx / X.gap * sheet : dx % X.in_step * sheet + dx / X.in_step;
                *starts[p + 1]++ = {kd * in * plane + within + across, t * in * CONV_ROWS};
            }
        }
        const int64_t height = std::min(rows * Y.out_step, H.out - top * Y.out_step);
        const int64_t width = spans == 1 ? W.out : std::min(span * X.out_step, W.out - left * X.out_step);
        const int64_t first_block = unit % portions * portion;
        for (int64_t block = first_block; block < std::min(first_block + portion, blocks); block++) {
            const float* weights = w + (image % groups * blocks + block) * taps * in * CONV_ROWS;
            for (int64_t j = 0; j < count; j += CONV_VECTORS * lanes)
                for (int64_t p = 0; p < phases; p++)
                    convolve_block<CONV_VECTORS, in, plane>(count - j, copy + j, weights, starts[p], starts[p + 1],
                                                            sums + p * CONV_ROWS * length + j, length);
            for (int64_t i = 0; i < std::min<int64_t>(CONV_ROWS, out - block * CONV_ROWS); i++) {
                for (int64_t r = 0; r < height; r++) {  // drop the halo, and weave the phases together
                    const int64_t phase = r % Y.out_step * X.out_step;
                    const float* from = sums + (phase * CONV_ROWS + i) * length + r / Y.out_step * pitch;
                    if constexpr (X.out_step == 1 || X.out_step == 2 || X.out_step == 4) {
                        for (int64_t t = 0; t < span; t += lanes) {
                            vec v[X.out_step];
                            for (int p = 0; p < X.out_step; p++) v[p] = load(from + p * CONV_ROWS * length + t);
                            zip(v);
                            for (int p = 0; p < X.out_step; p++)
                                store(line + r * width + t * X.out_step + p * lanes, v[p]);
                        }
                    } else {
                        for (int64_t t = 0; t < span; t++)
                            for (int p = 0; p < X.out_step; p++)
                                line[r * width + t * X.out_step + p] = from[p * CONV_ROWS * length + t];
                    }
                }
                const int64_t start = (depth * H.out + top * Y.out_step) * W.out + left * X.out_step;
                for (int64_t r = 0; r < (spans == 1 ? 1 : height); r++)
                    each_vector(spans == 1 ? height * width : width, [&](int64_t j, auto part) KF_LAMBDA {
                        const vec v = load(line + r * width + j);
                        finish(image * out + block * CONV_ROWS + i, start + r * W.out + j, part, v);
                    });
            }
        }
    });
}
