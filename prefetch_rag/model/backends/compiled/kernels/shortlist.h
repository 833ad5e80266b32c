// Scoring the vocabulary with a 4-bit copy of the output layer, and its best tokens again in full.
#pragma once
#include "linear.h"

#define SHORTLIST 48
// A token that is left off the list must be behind by this many times the copy's typical error.
#define MARGIN 8

// Leaves the indices of the highest scores in `best`, with the lowest of them last.
static void find_best(const float *scores, int count, int *best) {
    float lowest = -INFINITY;
    for (int at = 0, found = 0; at < count; at++) {
        while (found == SHORTLIST && at + LANES < count && largest(load(scores + at)) <= lowest)
            at += LANES;
        if (found == SHORTLIST && !(scores[at] > lowest)) continue;
        int place = found < SHORTLIST ? found++ : SHORTLIST - 1;
        for (; place && scores[best[place - 1]] < scores[at]; place--)
            best[place] = best[place - 1];
        best[place] = at;
        lowest = scores[best[found - 1]];
    }
}

// Replaces the best of one row's coarse `scores` by the `head`'s own. If another token might still
// win, it replaces all of them. `packed` has room for one tile of rows.
static void rescore(const Matrix *head, const Norm *norm, const float *values, float *packed,
                    float *scores) {
    Thread alone = {&(Team){0}, 0, 1};
    Inputs inputs = {packed, 1, 0};
    pack_rows(&alone, head, norm, values, inputs);
    int best[SHORTLIST];
    find_best(scores, head->outputs, best);
    float left_off = scores[best[SHORTLIST - 1]], highest = -INFINITY, squares = 0;
    for (int at = 0; at < SHORTLIST; at++) {
        long token = best[at];
        Matrix one = {head->weights + 2 * token * head->inputs,
                      head->scales + token,
                      head->bias ? head->bias + token : NULL,
                      1,
                      head->inputs,
                      head->format};
        float coarse = scores[token];
        multiply(&alone, &one, inputs, scores + token, 0);
        squares += (scores[token] - coarse) * (scores[token] - coarse);
        highest = MAX(highest, scores[token]);
    }
    if (!(highest - left_off > MARGIN * sqrtf(squares / SHORTLIST)))
        multiply(&alone, head, inputs, scores, 0);
}
