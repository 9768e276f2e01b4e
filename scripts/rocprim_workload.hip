// Instantiates five rocPRIM algorithms, to give the benchmark template-heavy bitcode.
#include <hip/hip_runtime.h>
#include <rocprim/rocprim.hpp>

template <class Key, class Value>
void run_all(void *scratch, size_t &scratch_size, Key *keys, Key *sorted_keys, Value *values,
             Value *sorted_values, unsigned *unique_count, size_t count) {
  rocprim::radix_sort_pairs(scratch, scratch_size, keys, sorted_keys, values, sorted_values, count);
  rocprim::inclusive_scan(scratch, scratch_size, keys, sorted_keys, count, rocprim::plus<Key>());
  rocprim::reduce(scratch, scratch_size, keys, sorted_keys, count, rocprim::maximum<Key>());
  rocprim::merge_sort(scratch, scratch_size, keys, sorted_keys, values, sorted_values, count);
  rocprim::unique(scratch, scratch_size, keys, sorted_keys, unique_count, count);
}

template void run_all(void *, size_t &, int *, int *, int *, int *, unsigned *, size_t);
template void run_all(void *, size_t &, float *, float *, int *, int *, unsigned *, size_t);
template void run_all(void *, size_t &, double *, double *, long *, long *, unsigned *, size_t);
