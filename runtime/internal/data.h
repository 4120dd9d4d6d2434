/* For the bindings: arrays, tokens and CSV from files, gzipped or not, which become tensors on the CPU; and
 * augmentation. */
#pragma once

#include "options.h"

#pragma GCC visibility push(default)

typedef struct ddprt_reader ddprt_reader;

ddprt_status ddprt_reader_open(ddprt_reader **reader, const char *path);
/* `*got` is short of `nbytes` only at the end of the file. */
ddprt_status ddprt_reader_read(size_t *got, void *data, ddprt_reader *reader, size_t nbytes);
void ddprt_reader_free(ddprt_reader *reader);

/* How many bytes can be read from a file. A gzipped one is inflated to count them, in constant memory, unless the
 * length in its trailer equals `expected`. Pass 0 if no length is expected. */
ddprt_status ddprt_content_nbytes(uint64_t *nbytes, const char *path, uint64_t expected);

/* The least and the greatest finite number of a column, and the largest error of rounding one to f32. */
typedef struct {
    double least, greatest, error;
} ddprt_rounding;

/* Whether the error is over a thousandth of the range, as it is for Unix times that span an hour. */
bool ddprt_rounding_is_lossy(const ddprt_rounding *column);

/* ---- Arrays ---- */

typedef enum {
    DDPRT_STORED_FLOAT,
    DDPRT_STORED_BFLOAT,
    DDPRT_STORED_SIGNED,
    DDPRT_STORED_UNSIGNED,
    DDPRT_STORED_BOOL
} ddprt_stored_kind;

/* Where an array lies in a file's content, and in which form. */
typedef struct {
    uint64_t offset;
    ddprt_shape shape;
    ddprt_stored_kind kind;
    int element_nbytes;
    bool is_big_endian;
    bool is_fortran; /* `shape` is then the array's own, reversed */
} ddprt_stored_array;

/* A read-only tensor of the smallest dtype that holds the values, or of f32 for doubles, unless that is lossy for a
 * column. A large array that needs no conversion is mapped. Reading a part of it that the file has since lost ends the
 * process, with a message. */
ddprt_status ddprt_array_read(ddprt_tensor **array, const char *path, const ddprt_stored_array *stored);
/* Fails if the tensor is a view of a mapped file that has been written to since. */
ddprt_status ddprt_array_expect_unchanged(const ddprt_tensor *array);

/* ---- Tokens ---- */

typedef struct ddprt_matches ddprt_matches;

/* The paths that match a pattern, with numbers in their order: part_2 comes before part_10. */
ddprt_status ddprt_matches_find(ddprt_matches **matches, const char *pattern);
/* NULL after the last. */
const char *ddprt_matches_path(const ddprt_matches *matches, size_t index);
void ddprt_matches_free(ddprt_matches *matches);

typedef struct ddprt_tokens ddprt_tokens;

/* A stream of tokens, with room for `capacity` files. */
ddprt_status ddprt_tokens_new(ddprt_tokens **tokens, size_t capacity);
/* Maps a file of integers, and puts them at the stream's end. */
ddprt_status ddprt_tokens_add(ddprt_tokens *tokens, const char *path, const ddprt_stored_array *stored);
/* Fills each row of a contiguous i32 matrix on the CPU from its entry of `starts`. Fails for a file that has changed,
 * and for a token outside the vocabulary, which is at most 2^31. */
ddprt_status ddprt_tokens_read(ddprt_tensor *windows, int32_t *greatest, ddprt_tokens *tokens, const int64_t *starts,
                               uint32_t vocabulary);
void ddprt_tokens_free(ddprt_tokens *tokens);

/* Fills a contiguous i32 vector on the CPU with the entries from `first` on of a random permutation of `population`
 * values. The rest of the permutation is never computed. */
ddprt_status ddprt_permutation_slice(ddprt_tensor *x, int64_t first, int64_t population, uint64_t key, uint64_t draw);

/* ---- CSV ---- */

/* A position in UTF-8 text. Calls that read rows advance it, and skip rows whose cells are all empty. */
typedef struct {
    const char *text;
    size_t nbytes, offset;
    int64_t line;   /* from 1 */
    char separator; /* a space stands for any run of spaces and tabs */
    bool ignores_quotes;
} ddprt_csv_cursor;

/* Without the spaces and quotes around it. If `is_quoted`, the quotes inside are still doubled. */
typedef struct {
    size_t offset, nbytes;
    int64_t line;
    bool is_quoted;
} ddprt_csv_cell;

typedef enum {
    DDPRT_CELL_MISSING,        /* empty, or NA and its kin */
    DDPRT_CELL_NUMBER,         /* 12, 1e3 or true, whichever the decimal mark is */
    DDPRT_CELL_POINT,          /* 1.5 or 1,234.5 */
    DDPRT_CELL_COMMA,          /* 1,5 or 1.234,5 */
    DDPRT_CELL_POINT_OR_GROUP, /* 1.234 */
    DDPRT_CELL_COMMA_OR_GROUP, /* 1,234 */
    DDPRT_CELL_TEXT,
    DDPRT_CELL_KINDS
} ddprt_cell_kind;

ddprt_cell_kind ddprt_cell_classify(const char *cell, size_t nbytes);
/* Whether the cell is a number with this decimal mark. */
bool ddprt_cell_number(double *number, const char *cell, size_t nbytes, char decimal);

/* Gives the first `capacity` cells of the next row. It has `*count`, of which those after the first `*filled` are
 * empty. At the end of the text, `*filled` is 0. */
ddprt_status ddprt_csv_row(ddprt_csv_cell *cells, size_t *count, size_t *filled, ddprt_csv_cursor *cursor,
                           size_t capacity);

/* A column's first cell of each kind. One that was not seen has line 0. */
typedef struct {
    ddprt_csv_cell first[DDPRT_CELL_KINDS];
} ddprt_csv_column;

/* Counts the rows that are left, and fails if stray quotes have made one cell of several rows. Here and below, each row
 * must have `width` cells, apart from empty ones after those. */
ddprt_status ddprt_csv_survey(ddprt_csv_column *columns, size_t *rows, ddprt_csv_cursor *cursor, size_t width);

/* A column to read as numbers. The caller gives the first two fields. */
typedef struct {
    size_t column;
    double origin; /* subtracted before rounding */
    ddprt_rounding rounding;
} ddprt_csv_pick;

/* Fills f32 [rows, picked] from the picked columns, with NaN for what is no number. */
ddprt_status ddprt_csv_numbers(ddprt_tensor *numbers, ddprt_csv_pick *picks, ddprt_csv_cursor *cursor, size_t width,
                               char decimal);
/* Numbers the distinct cells of a column in order of first appearance. `codes` is i32 [rows], and `distinct` holds
 * as many entries. */
ddprt_status ddprt_csv_codes(ddprt_tensor *codes, ddprt_csv_cell *distinct, size_t *distinct_count,
                             ddprt_csv_cursor *cursor, size_t width, size_t column);

/* ---- Augmentation ---- */

/* Makes new images of the same shape, [samples, height, width] or [samples, channels, height, width], and any dtype.
 * An image's crop and flip depend only on the key, the draw and its entry of `positions`. */
ddprt_status ddprt_crop_and_flip(ddprt_tensor **result, const ddprt_tensor *images, const ddprt_tensor *positions,
                                 const ddprt_augmentation *augmentation);

#pragma GCC visibility pop
