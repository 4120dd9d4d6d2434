/* Passes over all the rows of a CSV: what its columns hold, and their values. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "data/rounding.h"
#include "tensor/tensor.h"

enum { LONGEST_QUOTE = 40, NO_CODE = -1 };

typedef ddprt_status (*row_visitor)(void *context, const char *text, const ddprt_csv_cell *cells, size_t row);

static ddprt_status expect_width(const ddprt_csv_cell *cells, size_t count, size_t filled, size_t width) {
    if (count >= width && filled <= width)
        return DDPRT_OK;
    size_t found = count < width ? count : filled;
    return ddprt_fail(DDPRT_EINVAL, "line %" PRId64 " has %zu cell%s, but the table has %zu columns", cells[0].line,
                      found, found == 1 ? "" : "s", width);
}

static ddprt_status visit_rows(size_t *rows, ddprt_csv_cursor *cursor, size_t width, size_t most, row_visitor visit,
                               void *context) {
    if (width == 0)
        return ddprt_fail(DDPRT_EINVAL, "the table has no columns");
    ddprt_csv_cell *cells = calloc(width, sizeof *cells);
    ddprt_status status = ddprt_expect_memory(cells);
    for (*rows = 0; status == DDPRT_OK && *rows < most; ++*rows) {
        size_t count, filled;
        status = ddprt_csv_row(cells, &count, &filled, cursor, width);
        if (status != DDPRT_OK || filled == 0)
            break;
        status = expect_width(cells, count, filled, width);
        if (status == DDPRT_OK)
            status = visit(context, cursor->text, cells, *rows);
    }
    free(cells);
    return status;
}

/* Visits a row for each entry of the first dimension of `result`. */
static ddprt_status fill(void **data, ddprt_tensor *result, ddprt_csv_cursor *cursor, size_t width, row_visitor visit,
                         void *context) {
    size_t rows;
    if (!result->device->backend.is_host)
        return ddprt_fail(DDPRT_EINVAL, "the result must be on the CPU");
    DDPRT_TRY(ddprt_tensor_claim(result, true));
    DDPRT_TRY(ddprt_tensor_data(data, result));
    DDPRT_TRY(visit_rows(&rows, cursor, width, result->shape.sizes[0], visit, context));
    if (rows < (size_t)result->shape.sizes[0])
        return ddprt_fail(DDPRT_EINVAL, "its %zu rows do not fill shape %s", rows, DDPRT_SHAPE_OF(result));
    return DDPRT_OK;
}

typedef struct {
    ddprt_csv_column *columns;
    size_t width;
    const ddprt_csv_cursor *cursor;
    ddprt_csv_cell *line; /* a buffer for one row */
} survey;

static bool is_number(const char *text, ddprt_csv_cell cell) {
    ddprt_cell_kind kind = ddprt_cell_classify(text + cell.offset, cell.nbytes);
    return kind != DDPRT_CELL_MISSING && kind != DDPRT_CELL_TEXT;
}

/* Whether the next line has `count` cells, with no word where `cells` has a number. */
static bool is_line_like(const survey *s, ddprt_csv_cursor *cursor, const ddprt_csv_cell *cells, size_t count) {
    size_t found, filled;
    if (ddprt_csv_row(s->line, &found, &filled, cursor, count) != DDPRT_OK || filled == 0 || found < count ||
        filled > count)
        return false;
    for (size_t i = 0; i < count; i++)
        if (is_number(cursor->text, cells[i]) &&
            ddprt_cell_classify(cursor->text + s->line[i].offset, s->line[i].nbytes) == DDPRT_CELL_TEXT)
            return false;
    return true;
}

/* Two stray quotes, such as ditto marks, make one cell of all between them. This fails if the cell's first line
 * completes the current row, and its second line is a whole row. */
static ddprt_status expect_no_rows_inside(const survey *s, const ddprt_csv_cell *cells, size_t column) {
    ddprt_csv_cursor plain = *s->cursor;
    size_t closing = cells[column].offset + cells[column].nbytes;
    plain.offset = cells[column].offset - 1, plain.ignores_quotes = true;
    while (plain.text[plain.offset] != '"') /* a cell is trimmed */
        plain.offset--;
    while (plain.text[closing] != '"')
        closing++;
    const char *inside = plain.text + plain.offset;
    bool has_break = memchr(inside, '\n', closing - plain.offset) || memchr(inside, '\r', closing - plain.offset);
    if (has_break && is_line_like(s, &plain, cells + column, s->width - column) &&
        is_line_like(s, &plain, cells, s->width))
        return ddprt_fail(DDPRT_EINVAL,
                          "line %" PRId64
                          " opens a quote in column %zu that takes in the rows below: remove the stray quotes",
                          cells[column].line, column + 1);
    return DDPRT_OK;
}

static ddprt_status note_kinds(void *context, const char *text, const ddprt_csv_cell *cells, size_t row) {
    const survey *s = context;
    for (size_t i = 0; i < s->width; i++) {
        ddprt_csv_cell *first = &s->columns[i].first[ddprt_cell_classify(text + cells[i].offset, cells[i].nbytes)];
        if (first->line == 0)
            *first = cells[i];
        if (cells[i].is_quoted)
            DDPRT_TRY(expect_no_rows_inside(s, cells, i));
    }
    return DDPRT_OK;
}

ddprt_status ddprt_csv_survey(ddprt_csv_column *columns, size_t *rows, ddprt_csv_cursor *cursor, size_t width) {
    memset(columns, 0, width * sizeof *columns);
    survey s = {columns, width, cursor, calloc(width + 1, sizeof *s.line)};
    DDPRT_TRY(ddprt_expect_memory(s.line));
    ddprt_status status = visit_rows(rows, cursor, width, SIZE_MAX, note_kinds, &s);
    free(s.line);
    return status;
}

typedef struct {
    void *numbers;
    ddprt_csv_pick *picks;
    size_t picked;
    char decimal;
} parsing;

static ddprt_status parse_row(void *context, const char *text, const ddprt_csv_cell *cells, size_t row) {
    const parsing *p = context;
    float *numbers = (float *)p->numbers + row * p->picked;
    for (size_t i = 0; i < p->picked; i++) {
        ddprt_csv_pick *pick = &p->picks[i];
        ddprt_csv_cell cell = cells[pick->column];
        double number;
        numbers[i] = ddprt_cell_number(&number, text + cell.offset, cell.nbytes, p->decimal)
                         ? ddprt_rounding_add(&pick->rounding, number, pick->origin)
                         : NAN;
        if (isinf(numbers[i]))
            return ddprt_fail(DDPRT_EINVAL, "line %" PRId64 " has '%.*s', which is too large for f32", cell.line,
                              cell.nbytes < LONGEST_QUOTE ? (int)cell.nbytes : LONGEST_QUOTE, text + cell.offset);
    }
    return DDPRT_OK;
}

static ddprt_status expect_column(size_t column, size_t width) {
    return column < width ? DDPRT_OK : ddprt_fail(DDPRT_EINVAL, "there is no column %zu among %zu", column, width);
}

ddprt_status ddprt_csv_numbers(ddprt_tensor *numbers, ddprt_csv_pick *picks, ddprt_csv_cursor *cursor, size_t width,
                               char decimal) {
    if (numbers->dtype != DDPRT_F32 || numbers->shape.ndim != 2)
        return ddprt_fail(DDPRT_EINVAL, "the numbers must be a matrix of f32");
    parsing p = {.picks = picks, .picked = numbers->shape.sizes[1], .decimal = decimal};
    for (size_t i = 0; i < p.picked; i++) {
        DDPRT_TRY(expect_column(picks[i].column, width));
        ddprt_rounding_clear(&picks[i].rounding, 1);
    }
    return fill(&p.numbers, numbers, cursor, width, parse_row, &p);
}

typedef struct {
    void *codes;
    ddprt_csv_cell *distinct;
    int32_t *slots; /* a hash table of codes, never more than half full */
    size_t distinct_count, slot_count, column;
} coding;

static ddprt_status code_row(void *context, const char *text, const ddprt_csv_cell *cells, size_t row) {
    coding *c = context;
    ddprt_csv_cell cell = cells[c->column];
    size_t slot = XXH3_64bits(text + cell.offset, cell.nbytes) % c->slot_count;
    for (; c->slots[slot] != NO_CODE; slot = (slot + 1) % c->slot_count) {
        ddprt_csv_cell known = c->distinct[c->slots[slot]];
        if (known.nbytes == cell.nbytes && memcmp(text + known.offset, text + cell.offset, cell.nbytes) == 0)
            break;
    }
    if (c->slots[slot] == NO_CODE) {
        c->slots[slot] = (int32_t)c->distinct_count;
        c->distinct[c->distinct_count++] = cell;
    }
    ((int32_t *)c->codes)[row] = c->slots[slot];
    return DDPRT_OK;
}

ddprt_status ddprt_csv_codes(ddprt_tensor *codes, ddprt_csv_cell *distinct, size_t *distinct_count,
                             ddprt_csv_cursor *cursor, size_t width, size_t column) {
    if (codes->dtype != DDPRT_I32 || codes->shape.ndim != 1 || codes->count > INT32_MAX)
        return ddprt_fail(DDPRT_EINVAL, "the codes must be a vector of i32, with under 2^31 entries");
    DDPRT_TRY(expect_column(column, width));
    coding c = {.distinct = distinct, .slot_count = 2 * codes->count + 1, .column = column};
    c.slots = malloc(c.slot_count * sizeof *c.slots);
    DDPRT_TRY(ddprt_expect_memory(c.slots));
    memset(c.slots, NO_CODE, c.slot_count * sizeof *c.slots);
    ddprt_status status = fill(&c.codes, codes, cursor, width, code_row, &c);
    *distinct_count = c.distinct_count;
    free(c.slots);
    return status;
}
