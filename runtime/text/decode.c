#include <string.h>
#include <unicode/ucnv.h>

#include "internal/text.h"

/* ICU takes at most 2^31 bytes in a call. */
enum { PIECE_NBYTES = 1 << 14, PIVOT_LENGTH = 1 << 10 };

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

static void convert(ddprt_decoding *result, char *utf8, size_t capacity, const char *bytes, size_t nbytes,
                    UConverter *target, UConverter *source) {
    UChar pivot[PIVOT_LENGTH], *pivot_from = pivot, *pivot_to = pivot;
    const char *from = bytes, *end = bytes + nbytes;
    UErrorCode error;
    do {
        char piece[PIECE_NBYTES], *to = piece;
        const char *limit = from + least(end - from, PIECE_NBYTES);
        error = U_ZERO_ERROR;
        ucnv_convertEx(target, source, &to, piece + sizeof piece, &from, limit, pivot, &pivot_from, &pivot_to,
                       pivot + PIVOT_LENGTH, false, limit == end, &error);
        if (result->utf8_nbytes < capacity)
            memcpy(utf8 + result->utf8_nbytes, piece, least(to - piece, capacity - result->utf8_nbytes));
        result->utf8_nbytes += to - piece;
    } while (error == U_BUFFER_OVERFLOW_ERROR || (U_SUCCESS(error) && from < end));
    result->is_valid = U_SUCCESS(error);

    char invalid[32];
    int8_t invalid_nbytes = sizeof invalid;
    error = U_ZERO_ERROR;
    ucnv_getInvalidChars(source, invalid, &invalid_nbytes, &error);
    result->read = from - bytes - (result->is_valid ? 0 : invalid_nbytes);
}

void ddprt_text_decode(ddprt_decoding *result, char *utf8, size_t capacity, const char *bytes, size_t nbytes,
                       const char *encoding) {
    UErrorCode error = U_ZERO_ERROR;
    bytes = nbytes ? bytes : "";
    *result = (ddprt_decoding){.bom = ucnv_detectUnicodeSignature(bytes, (int32_t)least(nbytes, 8), NULL, &error)};
    if (!result->bom && !encoding)
        return;
    UConverter *source = ucnv_open(result->bom ? result->bom : encoding, &error), *target = ucnv_open("UTF-8", &error);
    ucnv_setToUCallBack(source, UCNV_TO_U_CALLBACK_STOP, NULL, NULL, NULL, &error);
    result->is_known = U_SUCCESS(error);
    if (result->is_known) {
        result->is_utf8 = ucnv_getType(source) == UCNV_UTF8;
        convert(result, utf8, capacity, bytes, nbytes, target, source);
    }
    ucnv_close(source);
    ucnv_close(target);
}
