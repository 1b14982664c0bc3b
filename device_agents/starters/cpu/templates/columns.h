// Folds `count` rows of a tile into `out`, reading along memory. `value(r, j, part)` gives a vector of row r.
template <typename Fold, int64_t count>
KF_INLINE void fold_columns(int64_t width, float* out, auto value) {
    constexpr int64_t block = 256;  // summed apart, so that rounding does not grow with the count
    alignas(64) float partial[count > block ? SWEEP_TILE : 1];
    for (int64_t start = 0; start < count; start += block) {
        float* sums = start ? partial : out;
        for (int64_t j = 0; j < width; j += lanes) store(sums + j, splat(Fold::none));
        const int64_t end = std::min(start + block, count);
        int64_t r = start;
        for (; r + SWEEP_ROWS <= end; r += SWEEP_ROWS)
            each_vector(width, [&](int64_t j, auto part) KF_LAMBDA {
                vec v = load(sums + j);
                #pragma GCC unroll 8
                for (int i = 0; i < SWEEP_ROWS; i++) v = Fold::of(v, value(r + i, j, part));
                store(sums + j, v);
            });
        for (; count % SWEEP_ROWS && r < end; r++)
            each_vector(width, [&](int64_t j, auto part) KF_LAMBDA {
                store(sums + j, Fold::of(load(sums + j), value(r, j, part)));
            });
        if constexpr (count > block)
            for (int64_t j = 0; start && j < width; j += lanes)
                store(out + j, Fold::of(load(out + j), load(partial + j)));
    }
}
