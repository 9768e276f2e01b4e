// Instantiates twenty-two rocPRIM algorithms over many types, to give the benchmark a module of over 10 MB.
#include <hip/hip_runtime.h>
#include <rocprim/rocprim.hpp>

template <class Key, class Value>
void run_all(void *scratch, size_t &size, Key *keys, Key *keys_out, Value *values, Value *values_out,
             unsigned *counts, unsigned *offsets, bool *flags, unsigned count) {
  using namespace rocprim;
  radix_sort_pairs(scratch, size, keys, keys_out, values, values_out, count);
  radix_sort_keys_desc(scratch, size, keys, keys_out, count);
  segmented_radix_sort_pairs(scratch, size, keys, keys_out, values, values_out, count, 8, offsets, offsets + 1);
  radix_sort_pairs_desc(scratch, size, keys, keys_out, values, values_out, count);
  segmented_radix_sort_keys_desc(scratch, size, keys, keys_out, count, 8, offsets, offsets + 1);
  merge_sort(scratch, size, keys, keys_out, count, greater<Key>());
  merge_sort(scratch, size, keys, keys_out, values, values_out, count);
  merge(scratch, size, keys, keys + count, keys_out, values, values + count, values_out, count, count);
  inclusive_scan(scratch, size, keys, keys_out, count, plus<Key>());
  exclusive_scan(scratch, size, keys, keys_out, Key(), count, minimum<Key>());
  inclusive_scan_by_key(scratch, size, keys, values, values_out, count);
  exclusive_scan_by_key(scratch, size, keys, values, values_out, Value(), count);
  segmented_inclusive_scan(scratch, size, keys, keys_out, 8, offsets, offsets + 1);
  reduce(scratch, size, keys, keys_out, count, maximum<Key>());
  segmented_reduce(scratch, size, keys, keys_out, 8, offsets, offsets + 1);
  reduce_by_key(scratch, size, keys, values, count, keys_out, values_out, counts);
  run_length_encode(scratch, size, keys, count, keys_out, counts, offsets);
  unique(scratch, size, keys, keys_out, counts, count);
  rocprim::select(scratch, size, keys, flags, keys_out, counts, count);
  partition(scratch, size, keys, flags, keys_out, counts, count);
  binary_search(scratch, size, keys, keys_out, flags, count, count);
  lower_bound(scratch, size, keys, keys_out, counts, count, count);
}

#define INSTANTIATE(Key, Value)                                                                            \
  template void run_all(void *, size_t &, Key *, Key *, Value *, Value *, unsigned *, unsigned *, bool *, \
                        unsigned);

INSTANTIATE(int, int)
INSTANTIATE(float, short)
INSTANTIATE(double, long)
INSTANTIATE(unsigned char, float)
INSTANTIATE(signed char, long)
INSTANTIATE(short, double)
INSTANTIATE(unsigned short, unsigned char)
INSTANTIATE(unsigned, double)
INSTANTIATE(long, float)
INSTANTIATE(unsigned long, unsigned short)
