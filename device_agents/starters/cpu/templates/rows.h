// A row is `runs` runs of `length` floats, and `value(run, j, part)` gives a vector of it. Every lane gets the result.
template <typename Fold, int64_t runs, int64_t length>
KF_INLINE vec fold_row(auto value) {
    constexpr int64_t block = 256 * lanes;  // summed apart, so that rounding does not grow with the row
    vec total = splat(Fold::none);
    for (int64_t r = 0; r < runs; r++)
        for (int64_t start = 0; start < length; start += block) {
            const int64_t end = std::min(start + block, length);
            vec sums[4] = {splat(Fold::none), splat(Fold::none), splat(Fold::none), splat(Fold::none)};
            int64_t j = start;
            for (; j + 4 * lanes <= end; j += 4 * lanes) {
                #pragma GCC unroll 4
                for (int i = 0; i < 4; i++) sums[i] = Fold::of(sums[i], value(r, j + i * lanes, Whole{}));
            }
            if constexpr (length >= 4 * lanes)
                sums[0] = Fold::of(Fold::of(sums[0], sums[1]), Fold::of(sums[2], sums[3]));
            if constexpr (length % (4 * lanes))
                each_vector(end - j, [&](int64_t i, auto part) KF_LAMBDA {
                    sums[0] = Fold::of(sums[0], part.only(value(r, j + i, part), Fold::none));
                });
            total = runs == 1 && length <= block ? sums[0] : Fold::of(total, sums[0]);
        }
    return splat(detail::across(total, [](vec a, vec b) KF_LAMBDA { return Fold::of(a, b); }));
}
