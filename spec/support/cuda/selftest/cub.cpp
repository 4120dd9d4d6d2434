// The stand-ins for CUB's sort and scan.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "selftest.h"

using cub::DeviceRadixSort;
using cub::DeviceScan;
using Numbers = std::vector<unsigned>;

CASE(sorts_stably_by_the_given_bits) {
    cub::DoubleBuffer<unsigned> keys(upload(Numbers{0x300, 0x101, 0x100, 0x001, 0x200}), fresh<unsigned>(5));
    cub::DoubleBuffer<unsigned> values(upload(Numbers{0, 1, 2, 3, 4}), fresh<unsigned>(5));
    size_t nbytes = 0;
    OK(DeviceRadixSort::SortPairs(nullptr, nbytes, keys, values, 5, 0, 9));
    EXPECT(ddprt_emulation_count("launches") == 0);
    OK(DeviceRadixSort::SortPairs(fresh<char>(nbytes), nbytes, keys, values, 5, 0, 9));
    EXPECT(download(keys.Current(), 5) == Numbers{0x200, 0x001, 0x300, 0x100, 0x101});
    EXPECT(download(values.Current(), 5) == Numbers{4, 3, 0, 2, 1});
}

CASE(scans_in_stream_order) {
    unsigned *terms = upload(Numbers{3, 0, 5}), *sums = upload(Numbers{9, 9, 9});
    size_t nbytes = 0;
    cudaStream_t stream = new_stream();
    OK(DeviceScan::ExclusiveSum(nullptr, nbytes, terms, sums, 3, stream));
    OK(DeviceScan::ExclusiveSum(fresh<char>(nbytes), nbytes, terms, sums, 3, stream));
    EXPECT(download(sums, 3) == (is_reverse_order() ? Numbers{0, 3, 3} : Numbers{9, 9, 9}));
    EXPECT(download(sums, 3, stream) == Numbers{0, 3, 3});
}

CASE(refuses_too_little_storage_for_cub) {
    unsigned *terms = upload(Numbers{1}), *sums = fresh<unsigned>(1);
    size_t nbytes = 0;
    OK(DeviceScan::ExclusiveSum(nullptr, nbytes, terms, sums, 1));
    size_t fewer = nbytes - 1;
    EXPECT(DeviceScan::ExclusiveSum(fresh<char>(fewer), fewer, terms, sums, 1) == cudaErrorInvalidValue);
    OK(DeviceScan::ExclusiveSum(fresh<char>(fewer), nbytes, terms, sums, 1));
    EXPECT(cudaDeviceSynchronize() == cudaErrorIllegalAddress);
}

CASE(refuses_a_scan_past_the_end) {
    unsigned *terms = upload(Numbers{1, 2}), *sums = fresh<unsigned>(3);
    size_t nbytes = 0;
    OK(DeviceScan::ExclusiveSum(nullptr, nbytes, terms, sums, 3));
    OK(DeviceScan::ExclusiveSum(fresh<char>(nbytes), nbytes, terms, sums, 3));
    EXPECT(cudaDeviceSynchronize() == cudaErrorIllegalAddress);
}
