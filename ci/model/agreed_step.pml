/*
 * How the ranks agree on the step before which a call runs (turns/agenda.py), store call by store
 * call. Nothing holds the ranks together here, so a host may be any number of forwards ahead.
 *
 *   -DN=3 -DSTEPS=2    ranks, and the steps that each may take
 *   -D<RULE>=0|1       HIGHEST, LOOK_AFTER_RENEWAL, FIRST_FULL_SET
 */

#define NONE 255

/* What a reader of the log would find. */
byte posted[N] = NONE, agreed = NONE
byte step[N], stopped_at = NONE
hidden byte i, best, posts

inline post() {
    atomic {
        posted[r] = offer; best = offer; posts = 0
        for (i : 0 .. N - 1) {
            posts = posts + (posted[i] != NONE)
            best = (HIGHEST && posted[i] > best -> posted[i] : best)
        }
        if :: posts == N && (agreed == NONE || !FIRST_FULL_SET) -> agreed = best :: else fi
    }
}

proctype Rank(byte r) {
    byte offer = NONE, known = NONE
    do
    :: step[r] == STEPS -> break
    :: else ->
        /* The call reaches each rank at a step of its own, or never. */
        if
        :: offer == NONE -> if :: offer = step[r] :: offer = step[r] + 1 fi; post()
        :: true
        fi
        if
        :: known == NONE && offer == step[r] ->
            if :: known = agreed :: true fi
            if
            :: known == NONE ->
                if :: offer = step[r] + 1 :: offer = step[r] + 2 fi
                post()
                if :: LOOK_AFTER_RENEWAL -> known = agreed :: else fi
            :: else
            fi
        :: else
        fi
        if
        :: known == step[r] ->
            atomic { assert(stopped_at == NONE || stopped_at == known); stopped_at = known }
            break
        :: else -> step[r]++
        fi
    od
}

init {
    byte r
    atomic { for (r : 0 .. N - 1) { run Rank(r) } }
    _nr_pr == 1
    /* No rank has launched a forward that a stopped peer will not join. */
    for (r : 0 .. N - 1) { assert(stopped_at == NONE || step[r] == stopped_at) }
}
