/* Two threads drive the two ends of a pair of rings, and check every byte that arrives.
 *
 *     ring_stress CAPACITY SECONDS PATIENCE_SECONDS
 *
 * In each round one end sends, or the other, or both. An end that can do nothing sleeps as a
 * SharedChannel does. Only a wake-up ends that sleep, and the other end soon needs an answer, so a
 * lost wake-up stops both ends. That is reported after PATIENCE_SECONDS.
 *
 * A counter stands for the bytes in each end's socket. Its operations are relaxed, and the sleep is
 * a bare futex. So ThreadSanitizer sees no order between the threads except what rings.c provides.
 */

#define _GNU_SOURCE
#include "rings.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define LARGEST_CAPACITY 4096

struct end {
    alignas(128) _Atomic uint32_t wake_ups;
    alignas(128) struct rings rings;
    int number;
    uint64_t random;
    uint64_t sent, received; /* counted apart from the rings' own counts */
    bool is_blocked;
    long sleeps;
};

static alignas(128) char segment[RINGS_HEADER_BYTES + 2 * LARGEST_CAPACITY];
static struct end ends[2];
static cpu_set_t usable_cores;
static size_t capacity;
static long patience_s;
static time_t stop_at;
static _Atomic long rounds = LONG_MAX;

static void fail(const struct end *end, const char *what)
{
    fprintf(stderr, "end %d: %s, after %llu bytes sent and %llu received\n", end->number, what,
            (unsigned long long)end->sent, (unsigned long long)end->received);
    _exit(1);
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Return a number below `limit`, from a linear congruential generator. */
static size_t draw(uint64_t *state, size_t limit)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % limit;
}

/* The byte at a position of one end's stream. It does not repeat with the ring's capacity. */
static char byte_at(int sender, uint64_t position)
{
    return (char)(((2 * position + sender) * 0x9e3779b97f4a7c15u) >> 56);
}

static void check(const struct end *end, const char *data, size_t size, int sender, uint64_t from)
{
    for (size_t index = 0; index < size; index++)
        if (data[index] != byte_at(sender, from + index))
            fail(end, "wrong byte");
}

static void wake_other(const struct end *end)
{
    _Atomic uint32_t *wake_ups = &ends[1 - end->number].wake_ups;
    /* The second can be sent while the sleeper is still taking the first from its socket. */
    if (atomic_fetch_add_explicit(wake_ups, 1, memory_order_relaxed) >= 2)
        fail(end, "needless wake-up");
    syscall(SYS_futex, wake_ups, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static bool is_awake(struct end *end)
{
    return atomic_load_explicit(&end->wake_ups, memory_order_relaxed);
}

/* Do what channel_sleep does, and then wait as the poller does for the socket to be readable. */
static void sleep_until_woken(struct end *end)
{
    /* A pause of varying length moves this end's request across the other end's next store. */
    for (size_t spins = draw(&end->random, 1u << draw(&end->random, 11)); spins; spins--)
        is_awake(end);
    if (is_awake(end) && rings_sleep(&end->rings, end->is_blocked))
        atomic_fetch_sub_explicit(&end->wake_ups, 1, memory_order_relaxed);
    end->sleeps += !is_awake(end);
    /* Spinning at times keeps both threads running, which makes the narrowest races likelier. */
    for (size_t spins = draw(&end->random, 16) ? 2000 : 0; spins && !is_awake(end); spins--)
        ;
    while (!is_awake(end)) {
        struct timespec patience = {.tv_sec = patience_s};
        long result = syscall(SYS_futex, &end->wake_ups, FUTEX_WAIT_PRIVATE, 0, &patience, NULL, 0);
        if (result < 0 && errno == ETIMEDOUT && !is_awake(end))
            fail(end, "lost wake-up");
    }
}

/* Write up to `most` bytes, in two pieces as a frame is written. Returns how many. */
static size_t send_some(struct end *end, size_t most)
{
    struct rings *rings = &end->rings;
    char data[LARGEST_CAPACITY];
    size_t wanted = smaller(most, 1 + draw(&end->random, capacity));
    size_t room = rings_room(rings, wanted);
    if (!room) {
        rings_want_room(rings);
        room = rings_room(rings, wanted);
    }
    if ((end->is_blocked = !room))
        return 0;
    size_t size = smaller(wanted, room), first = draw(&end->random, size);
    for (size_t index = 0; index < size; index++)
        data[index] = byte_at(end->number, end->sent + index);
    rings_put(rings, data, first);
    rings_put(rings, data + first, size - first);
    end->sent += size;
    if (rings_publish(rings))
        wake_other(end);
    if (!draw(&end->random, 64)) { /* as when a connection is given up */
        size_t unread = rings_unread(rings);
        rings_copy_unread(rings, data, unread);
        check(end, data, unread, end->number, end->sent - unread);
    }
    return size;
}

/* Read some of what has come. Returns how many bytes. */
static size_t receive_some(struct end *end)
{
    struct rings *rings = &end->rings;
    char data[LARGEST_CAPACITY];
    size_t available = rings_available(rings);
    if (!available)
        return 0;
    size_t size = smaller(available, 1 + draw(&end->random, 2 * capacity));
    size_t first = draw(&end->random, size);
    rings_peek(rings, 0, data, first);
    rings_peek(rings, first, data + first, size - first);
    check(end, data, size, 1 - end->number, end->received);
    end->received += size;
    if (rings_consume(rings, size))
        wake_other(end);
    return size;
}

/* Left to itself, the kernel often runs both threads on one core, where they cannot race. */
static void take_own_core(int number)
{
    cpu_set_t own;
    CPU_ZERO(&own);
    for (int core = 0, seen = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &usable_cores) && seen++ % 2 == number)
            CPU_SET(core, &own);
    sched_setaffinity(0, sizeof own, &own); /* with only one core this fails, and does no harm */
}

static void *run_end(void *argument)
{
    struct end *end = argument;
    take_own_core(end->number);
    uint64_t plan = 1; /* both ends draw the same rounds */
    uint64_t totals[2] = {0, 0}, *to_send = &totals[end->number];
    uint64_t *to_receive = &totals[1 - end->number];
    for (long round = 0; round < atomic_load_explicit(&rounds, memory_order_relaxed); round++) {
        /* End 1 is ahead by at most a round for each byte of its ring, so both can stop there. */
        if (end->number == 0 && stop_at && time(NULL) > stop_at) {
            atomic_store_explicit(&rounds, round + capacity + 2, memory_order_relaxed);
            stop_at = 0;
        }
        size_t senders = 1 + draw(&plan, 3), longest = draw(&plan, 4) ? 8 : 4 * capacity;
        for (int sender = 0; sender < 2; sender++)
            if (senders & (1u << sender))
                totals[sender] += 1 + draw(&plan, longest);
        while (end->sent < *to_send || end->received < *to_receive) {
            size_t moved = end->sent < *to_send ? send_some(end, *to_send - end->sent) : 0;
            if (!(moved + receive_some(end)))
                sleep_until_woken(end);
        }
    }
    return NULL;
}

int main(int count, char **arguments)
{
    if (count == 4) {
        capacity = atol(arguments[1]);
        stop_at = time(NULL) + atol(arguments[2]);
        patience_s = atol(arguments[3]);
    }
    if (!capacity || capacity > LARGEST_CAPACITY || (capacity & (capacity - 1))) {
        fputs("usage: ring_stress CAPACITY SECONDS PATIENCE_SECONDS\n", stderr);
        return 2;
    }
    sched_getaffinity(0, sizeof usable_cores, &usable_cores);
    rings_format(segment);
    for (int number = 0; number < 2; number++) {
        ends[number].number = number;
        ends[number].random = 2 + number;
        rings_open(&ends[number].rings, segment, capacity, number);
    }
    pthread_t other;
    if (pthread_create(&other, NULL, run_end, &ends[1]))
        return 2;
    run_end(&ends[0]);
    pthread_join(other, NULL);
    if (ends[0].sent != ends[1].received || ends[1].sent != ends[0].received)
        fail(&ends[0], "the ends' counts differ");
    printf("%ld %ld\n", ends[0].sleeps, ends[1].sleeps);
    return 0;
}
