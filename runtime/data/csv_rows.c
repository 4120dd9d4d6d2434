/* Cuts CSV text into rows and cells: RFC 4180, with any line ends, and with spaces allowed around quotes. */
#include <inttypes.h>

#include "error.h"
#include "internal/data.h"

static bool is_line_end(char byte) {
    return byte == '\n' || byte == '\r';
}

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\t';
}

static bool separates(const ddprt_csv_cursor *cursor, char byte) {
    return byte == cursor->separator || (cursor->separator == ' ' && byte == '\t');
}

static bool is_at_row_end(const ddprt_csv_cursor *cursor) {
    return cursor->offset == cursor->nbytes || is_line_end(cursor->text[cursor->offset]);
}

static bool is_at_cell_end(const ddprt_csv_cursor *cursor) {
    return is_at_row_end(cursor) || separates(cursor, cursor->text[cursor->offset]);
}

static void skip_blanks(ddprt_csv_cursor *cursor) {
    while (!is_at_row_end(cursor) && is_blank(cursor->text[cursor->offset]) &&
           (cursor->separator == ' ' || cursor->text[cursor->offset] != cursor->separator))
        cursor->offset++;
}

/* A carriage return counts as a line only where no line feed follows. */
static void advance(ddprt_csv_cursor *cursor) {
    char byte = cursor->text[cursor->offset++];
    cursor->line +=
        byte == '\n' || (byte == '\r' && (cursor->offset == cursor->nbytes || cursor->text[cursor->offset] != '\n'));
}

static bool is_no_break_space(const char *text) {
    return text[0] == '\xC2' && text[1] == '\xA0';
}

static void trim(ddprt_csv_cell *cell, const char *text) {
    while (cell->nbytes > 0) {
        const char *first = text + cell->offset, *last = first + cell->nbytes - 1;
        size_t front = is_blank(*first) || is_line_end(*first) ? 1 : last > first && is_no_break_space(first) ? 2 : 0;
        size_t back = is_blank(*last) || is_line_end(*last) ? 1 : last > first && is_no_break_space(last - 1) ? 2 : 0;
        if (!front && !back)
            return;
        cell->offset += front;
        cell->nbytes -= front ? front : back;
    }
}

/* From an opening quote. If more text follows the closing one, the cell is left to be taken as it stands. */
static ddprt_status take_quoted(ddprt_csv_cell *cell, ddprt_csv_cursor *cursor) {
    for (cursor->offset++; cursor->offset < cursor->nbytes; advance(cursor)) {
        if (cursor->text[cursor->offset] != '"')
            continue;
        size_t closing = cursor->offset++;
        if (cursor->offset < cursor->nbytes && cursor->text[cursor->offset] == '"')
            continue;
        if (cursor->separator != ' ')
            skip_blanks(cursor);
        if (is_at_cell_end(cursor))
            *cell = (ddprt_csv_cell){cell->offset + 1, closing - cell->offset - 1, cell->line, true};
        if (cell->is_quoted || cursor->line == cell->line)
            return DDPRT_OK;
        break;
    }
    return ddprt_fail(DDPRT_EINVAL, "line %" PRId64 " opens a quote that is not closed", cell->line);
}

/* Stops at the separator or the line's end. */
static ddprt_status take_cell(ddprt_csv_cell *cell, ddprt_csv_cursor *cursor) {
    skip_blanks(cursor);
    *cell = (ddprt_csv_cell){.offset = cursor->offset, .line = cursor->line};
    if (!is_at_row_end(cursor) && cursor->text[cursor->offset] == '"' && !cursor->ignores_quotes)
        DDPRT_TRY(take_quoted(cell, cursor));
    if (!cell->is_quoted) {
        while (!is_at_cell_end(cursor))
            cursor->offset++;
        cell->nbytes = cursor->offset - cell->offset;
    }
    trim(cell, cursor->text);
    return DDPRT_OK;
}

/* Flattened, so that the cursor's copy and the cell stay in registers. */
__attribute__((flatten)) ddprt_status ddprt_csv_row(ddprt_csv_cell *cells, size_t *count, size_t *filled,
                                                    ddprt_csv_cursor *cursor, size_t capacity) {
    ddprt_csv_cursor here = *cursor;
    size_t taken = 0, taken_to_last_filled = 0;
    while (taken_to_last_filled == 0 && here.offset < here.nbytes) {
        taken = 0;
        for (bool is_last = false; !is_last; taken++) {
            ddprt_csv_cell cell;
            DDPRT_TRY(take_cell(&cell, &here));
            if (taken < capacity)
                cells[taken] = cell;
            if (cell.nbytes > 0)
                taken_to_last_filled = taken + 1;
            is_last = is_at_row_end(&here);
            if (here.offset < here.nbytes)
                advance(&here);
        }
    }
    *count = taken;
    *filled = taken_to_last_filled;
    *cursor = here;
    return DDPRT_OK;
}
