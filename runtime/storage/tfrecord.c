/* TFRecord: a length, its checksum, the data, and its checksum; all little-endian, as every host of ours is. */
#include <pthread.h>
#include <string.h>

#include "internal/storage.h"

static const uint32_t CASTAGNOLI = 0x82f63b78, MASK = 0xa282ead8;

static uint32_t remainders[256];

static void fill_remainders(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = (crc >> 1) ^ (crc & 1 ? CASTAGNOLI : 0);
        remainders[byte] = crc;
    }
}

/* Copies the bytes, follows them with their masked CRC32C, and returns the end. */
static uint8_t *put_checked(uint8_t *to, const uint8_t *bytes, size_t nbytes) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < nbytes; i++)
        crc = remainders[(crc ^ bytes[i]) & 0xff] ^ (crc >> 8);
    crc = ~crc;
    crc = ((crc >> 15) | (crc << 17)) + MASK;
    memcpy(to, bytes, nbytes);
    memcpy(to + nbytes, &crc, sizeof crc);
    return to + nbytes + sizeof crc;
}

void ddprt_tfrecord_frame(void *record, const void *data, size_t nbytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_remainders);
    uint64_t length = nbytes;
    put_checked(put_checked(record, (const uint8_t *)&length, sizeof length), data, nbytes);
}
