// a[batch][m][k] times b[batch][k][n], or times one matrix that is `packed` already. Only the diagonals from `lowest`
// to `highest` are wanted, and the rest are zero. A unit of work is a band of rows by a strip of columns, whose panels
// stay in L2. `finish(row, column, part, v)` takes the results, with rows counted through the batch.
template <int64_t batch, int64_t m, int64_t n, int64_t k, bool packed, int64_t lowest = -m, int64_t highest = n>
static void matmul(const float* a, const float* b, auto finish) {
    constexpr int64_t depth = ceil_div(k, ceil_div(k, GEMM_DEPTH));
    constexpr int64_t strip = std::clamp(GEMM_STRIP_KB * 256 / depth / PANEL * PANEL, PANEL, round_up(n, PANEL));
    constexpr int64_t strips = ceil_div(n, strip), pitch = strip + 16;
    constexpr bool triangular = lowest > -m || highest < n;
    const int64_t threads = omp_get_max_threads();
    const int64_t wanted = std::max(ceil_div(m, GEMM_BAND), ceil_div(2 * threads, batch * strips));
    const int64_t band = round_up(ceil_div(m, wanted), GEMM_ROWS), bands = ceil_div(m, band);
    share(batch * strips * bands, [=](int64_t unit) KF_LAMBDA {
        const int64_t sample = unit / bands / strips, left = unit % strips * strip, top = unit / strips % bands * band;
        const int64_t width = std::min(strip, n - left), bottom = std::min(top + band, m);
        float* sums = scratch<0>((depth < k ? band : GEMM_ROWS) * pitch);
        for (int64_t done = 0; done < k; done += depth) {
            const int64_t deep = std::min(depth, k - done);
            const float* panels = b + left * k + done * PANEL;
            if constexpr (!packed) {
                float* own = scratch<1>(depth * strip);
                pack_panels(b + (sample * k + done) * n + left, n, deep, width, own);
                panels = own;
            }
            for (int64_t i = top, turn = 0; i < bottom; i += GEMM_ROWS, turn++) {
                float* out = sums + (depth < k ? i - top : 0) * pitch;
                for (int64_t j = 0; j < width; j += PANEL) {
                    if (left + j + PANEL <= i + lowest || left + j >= i + GEMM_ROWS + highest) continue;
                    const float *panel = panels + j * (packed ? k : deep), *upcoming = panel;
                    // The first few blocks of rows share the fetching of the weights that come next.
                    if (packed && turn < PANEL / 16)
                        upcoming += (done + deep < k ? deep * PANEL : strip * k - done * PANEL) + turn * 16 * deep;
                    multiply_panel<m, n, k>(i, left + j, a + (sample * m + i) * k + done, panel, deep, out + j, pitch,
                                            done > 0, upcoming);
                }
                if (done + deep < k) continue;
                for (int64_t row = i; row < std::min<int64_t>(i + GEMM_ROWS, m); row++)
                    each_vector(width, [&](int64_t j, auto part) KF_LAMBDA {
                        vec v = load(out + (row - i) * pitch + j);
                        if constexpr (triangular) {
                            v = first(std::clamp<int64_t>(row + lowest - left - j, 0, lanes), vec{}, v);
                            v = first(std::clamp<int64_t>(row + highest + 1 - left - j, 0, lanes), v, vec{});
                        }
                        finish(sample * m + row, left + j, part, v);
                    });
            }
        }
    });
}
