struct Moments { vec mean, variance; };

// Both in one pass. Each block is summed about the mean so far, which keeps the squares from cancelling.
template <int64_t runs, int64_t length>
KF_INLINE Moments row_moments(auto value) {
    constexpr int64_t block = 128 * lanes, opening = std::min<int64_t>(length, 8 * lanes);
    double mean = fold_row<Sum, 1, opening>(value)[0] / opening, squares = 0, seen = 0;
    for (int64_t r = 0; r < runs; r++)
        for (int64_t start = 0; start < length; start += block) {
            const int64_t count = std::min(block, length - start);
            const float shift = mean;
            vec sums[4] = {}, powers[4] = {};
            auto add = [&](int i, int64_t j, auto part) KF_LAMBDA {
                const vec gap = part.only(value(r, start + j, part) - shift, 0);
                sums[i] += gap, powers[i] = kf::fma(gap, gap, powers[i]);
            };
            int64_t j = 0;
            for (; j + 4 * lanes <= count; j += 4 * lanes) {
                #pragma GCC unroll 4
                for (int i = 0; i < 4; i++) add(i, j + i * lanes, Whole{});
            }
            each_vector(count - j, [&](int64_t i, auto part) KF_LAMBDA { add(0, j + i, part); });
            const double sum = reduce_sum(sums[0] + sums[1] + (sums[2] + sums[3])), step = shift + sum / count - mean;
            squares += reduce_sum(powers[0] + powers[1] + (powers[2] + powers[3])) - sum * sum / count;
            squares += step * step * seen * count / (seen + count);
            seen += count, mean += step * (count / seen);
        }
    return {splat(mean), splat(std::max(squares, 0.0) / seen)};
}
