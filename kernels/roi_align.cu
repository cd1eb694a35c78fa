// RoiAlign, with one thread per output element.

constexpr float MOST_SAMPLES = 1 << 24;  // per output element

struct Between {
    int low, high;
    float fraction;  // the weight of `high`
};

__device__ inline Between locate(float position, int size) {
    if (!(position > 0)) position = 0;
    const int low = (int)position;
    if (low >= size - 1) return Between{size - 1, size - 1, 0.0f};
    return Between{low, low + 1, position - low};
}

extern "C" __global__ void roi_align(
    const float* features, const float* regions, const i64* batch_indices, i64 size, int batches,
    int channels, int height, int width, int bins_y, int bins_x, int sampling, float scale,
    int half_pixel, int maximum, float* pooled) {
    const i64 index = thread_number();
    if (index >= size) return;
    const int bin_x = index % bins_x, bin_y = index / bins_x % bins_y;
    const int channel = index / bins_x / bins_y % channels;
    const i64 region = index / bins_x / bins_y / channels, batch = batch_indices[region];
    const float* corners = regions + region * 4;
    const float shift = half_pixel ? 0.5f : 0.0f;
    const float left = corners[0] * scale - shift, top = corners[1] * scale - shift;
    float extent_x = corners[2] * scale - shift - left, extent_y = corners[3] * scale - shift - top;
    if (!half_pixel) {
        extent_x = fmaxf(extent_x, 1.0f);
        extent_y = fmaxf(extent_y, 1.0f);
    }
    const float step_x = extent_x / bins_x, step_y = extent_y / bins_y;
    // ONNX Runtime raises an error for these, or runs out of memory. A queued kernel can only say NaN.
    const bool finite = corners[0] * 0 + corners[1] * 0 + corners[2] * 0 + corners[3] * 0 == 0;
    const bool endless = sampling <= 0 && !(fmaxf(step_x, 1.0f) * fmaxf(step_y, 1.0f) <= MOST_SAMPLES);
    if (batch < 0 || batch >= batches || !finite || endless) {
        pooled[index] = __int_as_float(0x7fc00000);
        return;
    }
    const float* plane = features + (batch * channels + channel) * height * width;
    const int samples_x = sampling > 0 ? sampling : (int)ceilf(step_x);
    const int samples_y = sampling > 0 ? sampling : (int)ceilf(step_y);

    float result = 0;
    for (int row = 0; row < samples_y; ++row) {
        const float y = top + bin_y * step_y + (row + 0.5f) * step_y / samples_y;
        for (int column = 0; column < samples_x; ++column) {
            const float x = left + bin_x * step_x + (column + 0.5f) * step_x / samples_x;
            float value = 0;
            if (y >= -1 && y <= height && x >= -1 && x <= width) {
                const Between v = locate(y, height), h = locate(x, width);
                const float a = (1 - v.fraction) * (1 - h.fraction) * plane[(i64)v.low * width + h.low];
                const float b = (1 - v.fraction) * h.fraction * plane[(i64)v.low * width + h.high];
                const float c = v.fraction * (1 - h.fraction) * plane[(i64)v.high * width + h.low];
                const float d = v.fraction * h.fraction * plane[(i64)v.high * width + h.high];
                // ONNX takes the maximum over the weighted corners, not over interpolated values.
                value = maximum ? fmaxf(fmaxf(a, b), fmaxf(c, d)) : a + b + c + d;
            }
            result = !maximum ? result + value : row + column == 0 ? value : fmaxf(result, value);
        }
    }
    const bool averaged = !maximum && samples_x > 0 && samples_y > 0;
    pooled[index] = averaged ? result / ((float)samples_x * samples_y) : result;
}
