/*
 * The ballot of `fast-pause`, for Spin. protocol.pml lets a wave vote after any step, as long as
 * all ranks vote after the same one. This model shows that they do, store call by store call.
 *
 *   -DN=2           ranks
 *   -DSTEPS=4       how many steps they take
 *   -DAHEAD=0       forwards by which a host may run ahead of its peers: 0 is synchronous, 1 or 2
 *                   is async scheduling or a pipeline, and STEPS is a group that sleeps
 *   -D<RULE>=0|1    ONE_CHOICE, LOOK_AGAIN, CLEAR_AFTER_VOTE
 *
 * Before each step a rank may or may not want to stop. That covers a pause that arrives late, a
 * `wait` that still has work, and a resume that comes midway. Its grace may end at any moment.
 */

#define INTERVAL 2

mtype = { SKIP, FORWARD, VOTE, GO_ON }

/* The store's two keys for each step. */
byte count[STEPS + 1]
mtype choice[STEPS + 1]

byte launched[N], step[N], wanted[STEPS + 1], in_vote, votes, finished

inline compare_set(expected, desired) {
    d_step {
        if
        :: choice[step[me]] == expected -> choice[step[me]] = desired
        :: else
        fi
        outcome = (ONE_CHOICE -> choice[step[me]] : desired)
    }
}

inline clear() {
    do
    :: opened == 0 -> break
    :: else ->
        d_step {
            do :: (opened >> i) & 1 -> break :: else -> i++ od
            count[i] = 0
        }
        d_step { choice[i] = 0; opened = opened & ~(1 << i); i = 0 }
    od
    i = 0
}

/* An all-reduce. It pairs well only after the same step, and the same number of forwards. */
inline vote() {
    atomic {
        seen = votes
        in_vote++
        if
        :: in_vote == N ->
            for (i : 1 .. N - 1) { assert(step[i] == step[0] && launched[i] == launched[0]) }
            i = 0; in_vote = 0; votes++
        :: else
        fi
    }
    atomic { votes != seen; seen = 0 }
}

#define near(r) (launched[r] + AHEAD >= launched[me])

active [N] proctype rank() {
    byte me = _pid, opened, seen, i
    bit posted, all_in
    mtype outcome

    do
    :: step[me] == STEPS -> break
    :: else ->
        step[me]++
        if
        :: d_step {
               posted = 1; wanted[step[me]]++; count[step[me]]++
               all_in = (count[step[me]] == N)
               opened = opened | ((count[step[me]] == 1) << step[me])
           }
           all_in = (all_in || count[step[me]] == N)
           compare_set(0, (all_in -> SKIP : FORWARD))
        :: skip
        fi
        if
        :: outcome != SKIP ->
            launched[me]++
            near(0) && near(1) && near(N - 1)
            if
            :: posted && LOOK_AGAIN ->
                all_in = (all_in || count[step[me]] == N)
                compare_set(FORWARD, (all_in -> VOTE : GO_ON))
            :: else
            fi
        :: else
        fi
        /* Speed: where a forward is a barrier, a wish of all ranks costs at most that forward. */
        assert(AHEAD || wanted[step[me]] < N || outcome == SKIP || outcome == VOTE)
        if
        :: outcome == SKIP || outcome == VOTE || step[me] % INTERVAL == 0 -> vote(); clear()
        :: else -> if :: !CLEAR_AFTER_VOTE -> clear() :: else fi
        fi
        d_step { posted = 0; all_in = 0; outcome = 0 }
    od
    i = 0

    /* Nothing piles up. */
    atomic {
        finished++
        for (i : 1 .. STEPS) { assert(finished < N || !count[i] && !choice[i]) }
    }
}
