// The arithmetic of the sample's kernels. It compiles as HIP, as CUDA and as plain C++.
#pragma once

#ifndef DEVICE
#define DEVICE static inline
#endif

template <class T> DEVICE T clamp_to(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

template <class T, int Radius>
DEVICE T stencil_at(const T *grid, const T *weights, int x, int y, int width, int height) {
  T sum = 0;
#pragma unroll
  for (int dy = -Radius; dy <= Radius; ++dy)
#pragma unroll
    for (int dx = -Radius; dx <= Radius; ++dx)
      sum += weights[(dy + Radius) * (2 * Radius + 1) + dx + Radius] *
             grid[clamp_to(y + dy, 0, height - 1) * width + clamp_to(x + dx, 0, width - 1)];
  return sum;
}

template <class T, int Tile>
DEVICE void multiply_tile(const T *left, const T *right, T *product, int row, int column, int size) {
  T sums[Tile][Tile] = {};
  for (int k = 0; k < size; ++k)
#pragma unroll
    for (int i = 0; i < Tile; ++i)
#pragma unroll
      for (int j = 0; j < Tile; ++j) sums[i][j] += left[(row + i) * size + k] * right[k * size + column + j];
#pragma unroll
  for (int i = 0; i < Tile; ++i)
#pragma unroll
    for (int j = 0; j < Tile; ++j) product[(row + i) * size + column + j] = sums[i][j];
}

template <class T>
DEVICE T sparse_row(const int *starts, const int *columns, const T *values, const T *vector, int row) {
  T sum = 0;
  for (int entry = starts[row]; entry < starts[row + 1]; ++entry) sum += values[entry] * vector[columns[entry]];
  return sum;
}

template <int Rounds> DEVICE unsigned scramble(unsigned value, unsigned key) {
#pragma unroll
  for (int round = 0; round < Rounds; ++round) {
    value = (value ^ key) * 0x2c1b3c6du;
    value ^= value >> (11 + round % 7);
    key = (key << 5 | key >> 27) + value;
  }
  return value;
}

template <class T> DEVICE int escape_time(T real, T imaginary, int limit) {
  T x = 0, y = 0;
  int steps = 0;
  for (; steps < limit && x * x + y * y < 4; ++steps) {
    T next = x * x - y * y + real;
    y = 2 * x * y + imaginary;
    x = next;
  }
  return steps;
}
