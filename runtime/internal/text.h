/* For the bindings: turns a file's bytes into UTF-8, through ICU. This is in libddprt_text.so. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#pragma GCC visibility push(default)

typedef struct {
    const char *bom;          /* the encoding that a byte order mark names, or NULL */
    bool is_known, is_utf8;   /* whether ICU has the encoding, and whether that is UTF-8 */
    bool is_valid;            /* whether all the bytes are text in it */
    size_t read, utf8_nbytes; /* the bytes before the first invalid one, and their size as UTF-8 */
} ddprt_decoding;

/* Decodes by the byte order mark, which becomes the first three bytes of the result, or without one by `encoding`. If
 * that is NULL too, it does nothing. It writes at most `capacity` bytes, so a call with 0 only measures. */
void ddprt_text_decode(ddprt_decoding *result, char *utf8, size_t capacity, const char *bytes, size_t nbytes,
                       const char *encoding);

#pragma GCC visibility pop
