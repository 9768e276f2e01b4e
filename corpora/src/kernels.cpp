// The sample's CPU library.
#include "kernels.h"

template <class T> static void blur(const T *grid, const T *weights, T *out, int width, int height) {
  for (int y = 0; y < height; ++y)
    for (int x = 0; x < width; ++x) out[y * width + x] = stencil_at<T, 2>(grid, weights, x, y, width, height);
}

template <class T> static void multiply(const T *left, const T *right, T *product, int size) {
  for (int row = 0; row < size; row += 4)
    for (int column = 0; column < size; column += 4) multiply_tile<T, 4>(left, right, product, row, column, size);
}

extern "C" {
void blur_float(const float *grid, const float *weights, float *out, int width, int height) {
  blur(grid, weights, out, width, height);
}
void blur_double(const double *grid, const double *weights, double *out, int width, int height) {
  blur(grid, weights, out, width, height);
}
void multiply_float(const float *left, const float *right, float *product, int size) {
  multiply(left, right, product, size);
}
void multiply_double(const double *left, const double *right, double *product, int size) {
  multiply(left, right, product, size);
}
void sparse_float(const int *starts, const int *columns, const float *values, const float *vector, float *out, int rows) {
  for (int row = 0; row < rows; ++row) out[row] = sparse_row(starts, columns, values, vector, row);
}
void random_fill(unsigned *out, unsigned key, int count) {
  for (int index = 0; index < count; ++index) out[index] = scramble<12>(index, key);
}
int fractal_steps(double real, double imaginary, int limit) { return escape_time(real, imaginary, limit); }

// Which x86-64 level this copy was built for.
int built_for_level() {
#if defined(__AVX512F__)
  return 4;
#elif defined(__AVX2__)
  return 3;
#else
  return 2;
#endif
}
}
