/*
 * vLLM's data-parallel control plane with rankstep's rules, for Spin. docs/protocol.md explains
 * the rules and what is left out; tests/test_protocol_model.py runs it.
 *
 *   -DN=2           ranks
 *   -DVOTE=1        0.21 and later, where a pause ends in a vote and a resume in a barrier
 *   -D<RULE>=0|1    each rule below
 *   -DSCRIPT=...    what the callers do
 *
 * A deadlock is an invalid end state. A forward on released memory is a failed assertion.
 */

#define EVERYONE ((1 << N) - 1)
#define MESSAGES 8
#define NONE 255
#define each(r) for (r : 0 .. N - 1)
#define only(i) (1 << (i))

mtype = { REQUEST, ABORT, PAUSE, RESUME, RPC, SLEEP, WAKE }
mtype = { LOOP, STEP, BARRIER, UPDATE }
mtype = { QUEUEING, MEETING, STOPPING, MEETING_STOPPED, IN_RPC, MEETING_DONE, FALLING_ASLEEP }

/* Messages are numbered as they are sent, and that number is also the ticket. */
mtype kind[MESSAGES]
byte sent, with_ticket, from_second_front_end
byte unread[N], queued[N], unanswered[N], answer_when_idle[N]

bit has_request[N], paused[N], running[N], asleep[N], sleep_when_idle[N]
bit wants_pause[N], voted[N], stopping[N], held[N]
byte wave[N], kept_start[N], rpc[N]
mtype place[N] = LOOP

chan reports[N] = [6] of { bit, byte }  /* starts or completes, and which wave */
chan starts[N] = [6] of { byte }
byte coordinator_wave
bit coordinator_running

/* A meeting has three names for each ticket, then three for each count of those without one. */
#define NAMES (3 * MESSAGES + 3 * 6)
byte present[NAMES], flagged, called_off
byte turn[N] = NONE, meeting[N], meetings_without_ticket[N]
mtype stage[N]
bit may_time_out_early = EARLY_TIMEOUT

hidden byte i, all_ask, any_work
hidden byte bit_set

#define unfinished(r) (has_request[r] && !paused[r])
#define has_work(r) (running[r] || unfinished(r))
#define ticketed(m) (with_ticket & only(m))
#define full(r) (present[meeting[r]] == EVERYONE)
#define enters_barrier(r) (VOTE && voted[r] && !asleep[r])

inline wake_ranks(excluded) {
    coordinator_running = 1
    each(i) { if :: i != excluded -> starts[i]!coordinator_wave :: else fi }
}

inline announce(r) { running[r] = 1; reports[r]!1, wave[r] }

inline obey_start(r, number) {
    if :: !voted[r] && number >= wave[r] -> wave[r] = number; running[r] = 1 :: else fi
}

/* What follows every message and every step. */
inline settle(r) {
    if :: ANNOUNCE && !running[r] && unfinished(r) && place[r] == LOOP -> announce(r) :: else fi
    if
    :: kept_start[r] && !asleep[r] -> obey_start(r, kept_start[r] - 1); kept_start[r] = 0
    :: else
    fi
    if
    :: !has_work(r) && place[r] == LOOP ->
        asleep[r] = asleep[r] | sleep_when_idle[r]
        unanswered[r] = unanswered[r] & ~answer_when_idle[r]
        sleep_when_idle[r] = 0; answer_when_idle[r] = 0; stopping[r] = 0
    :: else
    fi
}

/* Upstream's handlers, with the rules that wrap them. */

inline upstream_pause(r) {
    paused[r] = 1
    if
    :: VOTE && !(LOCAL_REPEAT && voted[r] && !wants_pause[r]) -> wants_pause[r] = 1; running[r] = 1
    :: else
    fi
    answer_when_idle[r] = answer_when_idle[r] | only(turn[r])
}

inline upstream_resume(r) {
    if
    :: SLEEP_GUARD && asleep[r]
    :: else ->
        if
        :: !VOTE ->
            paused[r] = 0
            if :: !ANNOUNCE && !running[r] && unfinished(r) -> reports[r]!1, wave[r] :: else fi
        :: VOTE && (running[r] || RESUME_GUARD && !voted[r])
        :: else -> paused[r] = 0; voted[r] = 0; place[r] = BARRIER
        fi
    fi
    answer_when_idle[r] = answer_when_idle[r] | (place[r] == BARRIER) << turn[r]
    unanswered[r] = unanswered[r] & ~((place[r] != BARRIER) << turn[r])
}

/* The sequencer. */

inline arrive(r, name, next) {
    meeting[r] = name; present[meeting[r]] = present[meeting[r]] | only(r); stage[r] = next
}

inline leave(r) { present[meeting[r]] = present[meeting[r]] & ~only(r) }

inline end_turn(r) { turn[r] = NONE; stage[r] = 0; meeting[r] = 0 }

inline fail_turn(r) { unanswered[r] = unanswered[r] & ~only(turn[r]); end_turn(r) }

#define nameless(r, purpose) 3 * MESSAGES + 3 * meetings_without_ticket[r] + purpose
/* Calls without a ticket go first, then the lowest ticket. */
#define favoured(r) ((queued[r] & ~with_ticket) -> (queued[r] & ~with_ticket) : queued[r])
#define overtaken(r) (OVERTAKE && ticketed(turn[r]) && queued[r] & (~with_ticket | only(turn[r]) - 1))

inline fall_asleep(r) {
    upstream_pause(r); sleep_when_idle[r] = 1; stopping[r] = ONE_AT_A_TIME; stage[r] = FALLING_ASLEEP
}

inline carry_out(r) {
    if
    :: kind[turn[r]] == PAUSE ->
        upstream_pause(r)
        stopping[r] = stopping[r] || ONE_AT_A_TIME && (VOTE || ticketed(turn[r]))
        end_turn(r)
    :: kind[turn[r]] == SLEEP && !VOTE && STOP_BEFORE_SLEEP -> paused[r] = 1; stage[r] = STOPPING
    :: kind[turn[r]] == SLEEP && (VOTE || !STOP_BEFORE_SLEEP) -> fall_asleep(r)
    :: kind[turn[r]] == RESUME -> upstream_resume(r); end_turn(r)
    :: kind[turn[r]] == WAKE -> asleep[r] = 0; upstream_resume(r); end_turn(r)
    :: kind[turn[r]] == RPC && HOLD && flagged & only(turn[r]) ->
        held[r] = !paused[r]; paused[r] = 1; stage[r] = STOPPING
    :: else -> place[r] = UPDATE; rpc[r] = turn[r]; stage[r] = IN_RPC
    fi
}

inline begin_turn(r) {
    if
    :: ticketed(turn[r]) ->
        flagged = flagged | (kind[turn[r]] == RPC && !paused[r]) << turn[r]
        arrive(r, 3 * turn[r], MEETING)
    :: else ->
        if :: kind[turn[r]] == WAKE -> asleep[r] = 0 :: else fi
        if
        :: RENDEZVOUS && VOTE && (kind[turn[r]] == PAUSE || kind[turn[r]] == SLEEP) &&
            !wants_pause[r] && !voted[r] -> arrive(r, nameless(r, 0), MEETING)
        :: RENDEZVOUS && (kind[turn[r]] == RESUME || kind[turn[r]] == WAKE) && enters_barrier(r) ->
            arrive(r, nameless(r, 1), MEETING)
        :: else -> carry_out(r)
        fi
    fi
}

inline give_up(r) {
    leave(r)
    called_off = called_off | with_ticket & only(turn[r])
    /* Only a sleep without a vote goes on alone. */
    if :: stage[r] == MEETING_STOPPED -> fall_asleep(r) :: else -> fail_turn(r) fi
}

inline read(r, m) {
    unread[r] = unread[r] & ~only(m)
    if
    :: kind[m] == REQUEST ->
        has_request[r] = 1
        /* Without the whole of `announce`, this is vllm-project/vllm#38761. */
        if :: NO_FIRST_REQ && !running[r] && !paused[r] -> announce(r) :: else fi
    :: kind[m] == ABORT -> has_request[r] = 0
    :: else -> queued[r] = queued[r] | only(m)
    fi
}

inline lowest(bits) { bit_set = bits; i = 0; do :: bit_set & only(i) -> break :: else -> i++ od }

#define can_give_up(r) (!full(r) && (stage[r] == MEETING \
    || stage[r] == MEETING_STOPPED && !ticketed(turn[r])))

proctype Rank(byte r) {
    byte number
end:
    do
    :: atomic { place[r] == LOOP && unread[r] & ~from_second_front_end ->
        lowest(unread[r] & ~from_second_front_end); number = i; read(r, number); number = 0; settle(r) }
    :: atomic { place[r] == LOOP && unread[r] & from_second_front_end ->
        lowest(unread[r] & from_second_front_end); number = i; read(r, number); number = 0; settle(r) }
    :: atomic { place[r] == LOOP && len(starts[r]) > 0 ->
        starts[r]?number
        if
        :: KEEP_START && !VOTE && asleep[r] -> kept_start[r] = number + 1
        :: else -> obey_start(r, number)
        fi
        number = 0; settle(r) }
    :: atomic { place[r] == LOOP && has_work(r) -> assert(!asleep[r]); place[r] = STEP }
    :: atomic { place[r] == LOOP && turn[r] == NONE && queued[r] ->
        bit_set = favoured(r); lowest(bit_set); turn[r] = i; queued[r] = queued[r] & ~only(i); stage[r] = QUEUEING }
    :: atomic { place[r] == LOOP && stage[r] == QUEUEING && (!stopping[r] || kind[turn[r]] == PAUSE) ->
        begin_turn(r); settle(r) }
    :: atomic { place[r] == LOOP && (stage[r] == QUEUEING || stage[r] == MEETING && !full(r)) &&
            overtaken(r) ->
        if :: stage[r] == MEETING -> leave(r) :: else fi
        queued[r] = queued[r] | only(turn[r]); end_turn(r) }
    :: atomic { place[r] == LOOP && stage[r] == MEETING && full(r) ->
        meetings_without_ticket[r] = meetings_without_ticket[r] + !ticketed(turn[r])
        carry_out(r); settle(r) }
    :: atomic { place[r] == LOOP && stage[r] == MEETING && called_off & only(turn[r]) ->
        leave(r); fail_turn(r) }
    :: atomic { place[r] == LOOP && can_give_up(r) && may_time_out_early ->
        may_time_out_early = 0; give_up(r); settle(r) }
    /* A call that went to every rank must never need its time limit. */
    :: atomic { timeout && place[r] == LOOP && can_give_up(r) && !ticketed(turn[r]) ->
        give_up(r); settle(r) }
    :: atomic { place[r] == LOOP && stage[r] == STOPPING && !has_work(r) ->
        bit_set = (ticketed(turn[r]) -> 3 * turn[r] + 1 : nameless(r, 2))
        arrive(r, bit_set, MEETING_STOPPED) }
    :: atomic { place[r] == LOOP && stage[r] == MEETING_STOPPED && full(r) ->
        meetings_without_ticket[r] = meetings_without_ticket[r] + !ticketed(turn[r])
        if
        :: kind[turn[r]] == SLEEP -> fall_asleep(r)
        :: else -> place[r] = UPDATE; rpc[r] = turn[r]; stage[r] = IN_RPC
        fi
        settle(r) }
    :: atomic { place[r] == LOOP && stage[r] == FALLING_ASLEEP && !stopping[r] -> end_turn(r) }
    :: atomic { place[r] == LOOP && stage[r] == MEETING_DONE && full(r) ->
        paused[r] = !held[r]; held[r] = 0; end_turn(r); settle(r) }
    od
}

#if N == 2
#define all(test) (test(0) && test(1))
#define some(test) (test(0) || test(1))
#else
#define all(test) (test(0) && test(1) && test(2))
#define some(test) (test(0) || test(1) || test(2))
#endif
#define in_step(r) (place[r] == STEP)
#define in_barrier(r) (place[r] == BARRIER)
#define in_same_rpc(r) (place[r] == UPDATE && rpc[r] == rpc[0])
#define asks_pause(r) (wants_pause[r])
#define has_business(r) (unfinished(r) || unread[r] || queued[r] || turn[r] != NONE)
#define is_quiet(r) (!unanswered[r] && !unread[r])
#define is_done(r) (!has_request[r] && !running[r] && place[r] == LOOP)

/* A collective ends when every rank is in the same one. */
proctype Collectives() {
    byte r
end:
    do
    /* A forward and its vote. One that can change nothing counts as a hang. */
    :: atomic { all(in_step) && (all(asks_pause) || !some(asks_pause) || some(has_business)) ->
        each(r) { if :: unfinished(r) -> has_request[r] = 0 :: true fi }
        any_work = some(unfinished) || some(asks_pause) && !all(asks_pause)
        all_ask = all(asks_pause)
        if :: !any_work -> reports[0]!0, wave[0] :: else fi
        each(r) {
            if :: all_ask -> voted[r] = 1; wants_pause[r] = 0 :: else fi
            running[r] = any_work; wave[r] = wave[r] + !any_work; place[r] = LOOP
        }
        each(r) { settle(r) }
        r = 0 }
    :: atomic { all(in_barrier) ->
        each(r) {
            running[r] = some(unfinished); place[r] = LOOP
            unanswered[r] = unanswered[r] & ~answer_when_idle[r]; answer_when_idle[r] = 0
        }
        r = 0 }
    :: atomic { all(in_same_rpc) ->
        each(r) {
            unanswered[r] = unanswered[r] & ~only(turn[r]); place[r] = LOOP; rpc[r] = 0
            if
            :: HOLD && flagged & only(turn[r]) -> arrive(r, 3 * turn[r] + 2, MEETING_DONE)
            :: else -> end_turn(r)
            fi
        }
        r = 0 }
    od
}

proctype Coordinator(byte r) {
    bit is_start
    byte number
end:
    do
    :: atomic { reports[r]?is_start, number ->
        if
        :: is_start && (number > coordinator_wave || number == coordinator_wave && !coordinator_running) ->
            coordinator_wave = number; wake_ranks(r)
        :: !is_start && number >= coordinator_wave ->
            coordinator_wave = number + 1; coordinator_running = 0
        :: else
        fi
        is_start = 0; number = 0 }
    od
}

/* The callers. A script is made of `call`, `call_one`, `to`, `anything` and `wait`. */

inline send(what, ranks, has_ticket, front_end) {
    kind[sent] = what
    with_ticket = with_ticket | has_ticket << sent
    from_second_front_end = from_second_front_end | front_end << sent
    each(i) {
        unread[i] = unread[i] | (ranks >> i & 1) << sent
        unanswered[i] = unanswered[i] | (ranks >> i & 1 && what != REQUEST && what != ABORT) << sent
    }
    sent++
}

/* TICKETS=0 is also external load balancing, where each server gets the call by itself. */
inline call_from(front_end, what) { atomic { send(what, EVERYONE, TICKETS, front_end) } }
inline call(what) { call_from(0, what) }
inline call_one(r, what) { atomic { send(what, only(r), 0, 0) } }

inline to(r, what) {
    atomic {
        send(what, only(r), 0, 0)
        if :: what == REQUEST && !NO_FIRST_REQ && !coordinator_running -> wake_ranks(NONE) :: else fi
    }
}

inline wait() { all(is_quiet) }

inline anything(front_end) {
    if
    :: to(0, REQUEST)
    :: to(1, REQUEST)
    :: to(0, ABORT)
    :: call_from(front_end, PAUSE)
    :: call_from(front_end, RESUME)
    :: call_from(front_end, RPC)
    :: call_from(front_end, SLEEP)
    :: call_from(front_end, WAKE)
    fi
}

init {
    byte r
    atomic { each(r) { run Rank(r); run Coordinator(r) }; run Collectives(); r = 0 }
    SCRIPT
    /* Whatever happened, every call returns, and then the group serves again. */
    atomic { wait(); may_time_out_early = 0 }
    call(WAKE)
    wait()
    all(is_done)
}
