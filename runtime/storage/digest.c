#include <xxhash.h>

#include "storage/pieces.h"

static void format_hex(char *digits, uint64_t hash) {
    for (int digit = DDPRT_CHECKSUM_DIGITS - 1; digit >= 0; digit--, hash >>= 4)
        digits[digit] = "0123456789abcdef"[hash & 15];
}

static void format_hex_wide(char *digits, XXH128_hash_t hash) {
    format_hex(digits, hash.high64);
    format_hex(digits + DDPRT_CHECKSUM_DIGITS, hash.low64);
}

void ddprt_checksum(char *digits, const void *data, size_t nbytes) {
    format_hex(digits, XXH3_64bits(data, nbytes));
}

void ddprt_digest(char *digits, const void *data, size_t nbytes) {
    format_hex_wide(digits, XXH3_128bits(data, nbytes));
}

static ddprt_status add_piece(void *state, const ddprt_piece *piece) {
    XXH3_128bits_update(state, piece->host, piece->nbytes);
    return DDPRT_OK;
}

ddprt_status ddprt_tensor_digest(char *digits, const ddprt_tensor *tensor) {
    XXH3_state_t *state = XXH3_createState();
    DDPRT_TRY(ddprt_expect_memory(state));
    XXH3_128bits_reset(state);
    ddprt_status status = ddprt_tensor_each_piece(tensor, false, add_piece, state);
    format_hex_wide(digits, XXH3_128bits_digest(state));
    XXH3_freeState(state);
    return status;
}
