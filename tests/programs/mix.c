/* Rounds of arithmetic in a few functions, and in one that calls 200 small ones.
 *
 *     mix ROUNDS [PARSE [LEAVES]]    of every 1000 parts, `parse` has 100 and the leaves 200, unless given
 *
 * With -DSCALE=N everything takes N times as long, and with -DRENDER=N only `render` does.
 */
#include "burn.h"

#ifndef SCALE
#define SCALE 1
#endif
#ifndef RENDER
#define RENDER 1
#endif

#define WORK(name, mark)                                     \
    FRAME static void name(long parts) {                     \
        unsigned long state = mark;                          \
        for (long step = parts * 997 * SCALE; step > 0; step--) { \
            state = state * 6364136223846793005UL + 1;       \
            __asm__ volatile("" : "+r"(state));              \
        }                                                    \
    }
#define TEN(each, n) each(n##0) each(n##1) each(n##2) each(n##3) each(n##4) each(n##5) each(n##6) each(n##7) each(n##8) each(n##9)
#define HUNDRED(each, n) \
    TEN(each, n##0) TEN(each, n##1) TEN(each, n##2) TEN(each, n##3) TEN(each, n##4) \
    TEN(each, n##5) TEN(each, n##6) TEN(each, n##7) TEN(each, n##8) TEN(each, n##9)
#define DEFINE(n) WORK(leaf_##n, n)
#define CALL(n) leaf_##n(1);

WORK(parse, 1)
WORK(render, 2)
WORK(lookup, 3)
WORK(encode, 4)
HUNDRED(DEFINE, 1)
HUNDRED(DEFINE, 2)

FRAME static void parent(void) {
    HUNDRED(CALL, 1)
    HUNDRED(CALL, 2)
    __asm__ volatile("");
}

int main(int count, char **arguments) {
    if (count < 2) {
        return 2;
    }
    long parts = count > 2 ? atol(arguments[2]) : 100, leaves = count > 3 ? atol(arguments[3]) : 200, due = 0;
    for (long round = atol(arguments[1]); round > 0; round--) {
        parse(parts);
        render(200 * RENDER);
        lookup(400 - parts);
        encode(200);
        for (due += leaves; due >= 200; due -= 200) {
            parent();
        }
    }
    return 0;
}
