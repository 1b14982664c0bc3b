// softmax(scale * q k^T) v for each head. A few queries at a time meet all the keys, so their scores stay in L1.
template <int64_t heads, int64_t queries, int64_t keys, int64_t depth, int64_t width, bool causal>
static void attention(const float* q, const float* k, const float* v, float scale, auto finish) {
    constexpr int64_t pitch = round_up(keys, PANEL) + 16, out_pitch = round_up(width, PANEL);
    const int64_t wanted = ceil_div(4 * omp_get_max_threads(), heads);
    const int64_t band = round_up(ceil_div(queries, wanted), GEMM_ROWS), bands = ceil_div(queries, band);
    share(heads * bands, [=](int64_t unit) KF_LAMBDA {
        const int64_t head = unit / bands, top = unit % bands * band;
        float *key_panels = scratch<0>(pitch * depth), *value_panels = scratch<1>(keys * out_pitch);
        float *scores = scratch<2>(GEMM_ROWS * pitch), *out = scratch<3>(GEMM_ROWS * out_pitch);
        for (int64_t j = 0; j < keys; j += PANEL)
            transpose(k + (head * keys + j) * depth, depth, std::min(PANEL, keys - j), depth,
                      key_panels + j * depth, PANEL);
        pack_panels(v + head * keys * width, width, keys, width, value_panels);
        for (int64_t i = top; i < std::min(top + band, queries); i += GEMM_ROWS) {
            const int64_t rows = std::min<int64_t>(GEMM_ROWS, queries - i);
            const int64_t seen = causal ? std::min(i + rows, keys) : keys;
            // Meanwhile the next head's keys and values are fetched, a part with each block of queries.
            const int64_t next = (head + 1) * keys + i * keys / queries;
            for (int64_t j = 0; j < seen; j += PANEL)
                multiply_panel<queries, keys, depth>(i, j, q + (head * queries + i) * depth, key_panels + j * depth,
                                                     depth, scores + j, pitch, false, k + next * depth);
            vec peaks[GEMM_ROWS], totals[GEMM_ROWS];
            for (int64_t r = 0; r < rows; r++) {
                vec peak = splat(-INFINITY);
                each_vector(causal ? std::min(i + r + 1, keys) : keys, [&](int64_t j, auto part) KF_LAMBDA {
                    const vec scaled = load(scores + r * pitch + j) * scale;
                    store(scores + r * pitch + j, scaled);
                    peak = kf::max(peak, part.only(scaled, -INFINITY));
                });
                peaks[r] = splat(reduce_max(peak));
            }
            for (int64_t r = 0; r < rows; r++) {
                const int64_t count = causal ? std::min(i + r + 1, keys) : keys;
                vec total{};
                each_vector(count, [&](int64_t j, auto part) KF_LAMBDA {
                    const vec weight = part.only(kf::exp(load(scores + r * pitch + j) - peaks[r]), 0);
                    store(scores + r * pitch + j, weight);
                    total += weight;
                });
                for (int64_t j = round_up(count, lanes); j < seen; j += lanes) store(scores + r * pitch + j, vec{});
                totals[r] = total;
            }
            for (int64_t j = 0; j < width; j += PANEL)
                multiply_panel<queries, width, pitch>(i, j, scores, value_panels + j * keys, seen, out + j, out_pitch,
                                                      false, v + next * width);
            for (int64_t r = 0; r < rows; r++) {
                const float scaling = 1 / reduce_sum(totals[r]);
                each_vector(width, [&](int64_t j, auto part) KF_LAMBDA {
                    finish(head * queries + i + r, j, part, load(out + r * out_pitch + j) * scaling);
                });
            }
        }
    });
}
