/* What a CSV's cell holds: numbers as spreadsheets of any locale write them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "internal/data.h"

enum { MOST_DIGITS = 19, EXACT_POWERS = 22, LARGEST_EXPONENT = 9999 };

typedef struct {
    const char *at, *end;
} scanner;

static inline bool take(scanner *s, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(s->end - s->at) < length || memcmp(s->at, word, length) != 0)
        return false;
    s->at += length;
    return true;
}

static bool take_byte(scanner *s, char byte) {
    bool is_next = s->at < s->end && *s->at == byte;
    s->at += is_next;
    return is_next;
}

static bool is_at_digit(const scanner *s) {
    return s->at < s->end && *s->at >= '0' && *s->at <= '9';
}

/* Returns whether it is a minus. */
static bool take_sign(scanner *s) {
    return !take_byte(s, '+') && (take_byte(s, '-') || take(s, "\u2212"));
}

/* The value is `significand` times ten to the `exponent`. Digits past the 19th are below what a double keeps. */
typedef struct {
    uint64_t significand;
    int64_t exponent;
    int digits;
} decimal_number;

static size_t take_digits(decimal_number *number, scanner *s, bool is_fraction) {
    const char *first = s->at;
    for (; is_at_digit(s); s->at++) {
        bool is_kept = number->digits < MOST_DIGITS;
        if (is_kept)
            number->significand = number->significand * 10 + (*s->at - '0');
        number->digits += is_kept && number->significand > 0;
        number->exponent += !is_kept - is_fraction;
    }
    return s->at - first;
}

static bool take_group_separator(scanner *s, char decimal) {
    return s->at < s->end && (take_byte(s, decimal == '.' ? ',' : '.') || take_byte(s, ' ') || take_byte(s, '\'') ||
                              take(s, "\u00A0") || take(s, "\u202F") || take(s, "\u2019"));
}

static bool scan(decimal_number *number, scanner s, char decimal) {
    bool may_group = is_at_digit(&s) && *s.at != '0';
    size_t digits = take_digits(number, &s, false);
    while (may_group && digits <= 3 && take_group_separator(&s, decimal))
        if (take_digits(number, &s, false) != 3)
            return false;
    if (take_byte(&s, decimal))
        digits += take_digits(number, &s, true);
    if (digits > 0 && (take_byte(&s, 'e') || take_byte(&s, 'E'))) {
        bool is_negative = take_sign(&s);
        int exponent = 0;
        if (!is_at_digit(&s))
            return false;
        for (; is_at_digit(&s); s.at++)
            exponent = exponent < LARGEST_EXPONENT ? exponent * 10 + (*s.at - '0') : exponent;
        number->exponent += is_negative ? -exponent : exponent;
    }
    return digits > 0 && s.at == s.end;
}

static double value_of(decimal_number number) {
    static const double POWERS[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    double significand = (double)number.significand;
    if (number.significand < (uint64_t)1 << 53 && llabs(number.exponent) <= EXACT_POWERS)
        return number.exponent < 0 ? significand / POWERS[-number.exponent] : significand * POWERS[number.exponent];
    char text[48]; /* with no decimal mark, so that the locale does not matter */
    snprintf(text, sizeof text, "%llue%lld", (unsigned long long)number.significand, (long long)number.exponent);
    return strtod(text, NULL);
}

static bool is_word(const char *cell, size_t nbytes, const char *word) {
    return nbytes == strlen(word) && strncasecmp(cell, word, nbytes) == 0;
}

bool ddprt_cell_number(double *number, const char *cell, size_t nbytes, char decimal) {
    scanner s = {cell, cell + nbytes};
    decimal_number scanned = {0};
    bool is_negative = take_sign(&s);
    if (scan(&scanned, s, decimal)) {
        *number = is_negative ? -value_of(scanned) : value_of(scanned);
        return true;
    }
    *number = is_word(cell, nbytes, "true");
    return *number == 1 || is_word(cell, nbytes, "false");
}

ddprt_cell_kind ddprt_cell_classify(const char *cell, size_t nbytes) {
    static const char *const MISSING[] = {"", "NA", "N/A", "#N/A", "<NA>", "NaN", "null", "None", "\\N", "?", "-"};
    scanner s = {cell, cell + nbytes};
    take_sign(&s);
    scanner whole = s;
    while (is_at_digit(&whole))
        whole.at++;
    if (whole.at == whole.end && whole.at > s.at) /* as most cells of most large tables are */
        return DDPRT_CELL_NUMBER;
    bool with_point = scan(&(decimal_number){0}, s, '.'), with_comma = scan(&(decimal_number){0}, s, ',');
    if (with_point != with_comma)
        return with_point ? DDPRT_CELL_POINT : DDPRT_CELL_COMMA;
    if (with_point && memchr(cell, '.', nbytes))
        return DDPRT_CELL_POINT_OR_GROUP;
    if (with_point && memchr(cell, ',', nbytes))
        return DDPRT_CELL_COMMA_OR_GROUP;
    if (with_point || is_word(cell, nbytes, "true") || is_word(cell, nbytes, "false"))
        return DDPRT_CELL_NUMBER;
    for (size_t i = 0; i < sizeof MISSING / sizeof *MISSING; i++)
        if (is_word(cell, nbytes, MISSING[i]))
            return DDPRT_CELL_MISSING;
    return DDPRT_CELL_TEXT;
}
