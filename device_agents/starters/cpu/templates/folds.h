struct Sum { static constexpr float none = 0; static KF_INLINE vec of(vec a, vec b) { return a + b; } };
struct Max { static constexpr float none = -INFINITY; static KF_INLINE vec of(vec a, vec b) { return kf::max(a, b); } };
struct Min { static constexpr float none = INFINITY; static KF_INLINE vec of(vec a, vec b) { return kf::min(a, b); } };
