#include "rings.h"

#include <string.h>

_Static_assert(2 * sizeof(struct shared_end) <= RINGS_HEADER_BYTES, "the header is too small");
_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "an atomic with a lock cannot be shared by processes");

static size_t smaller(uint64_t a, size_t b) { return a < b ? (size_t)a : b; }

static void copy_out(const char *ring, size_t capacity, uint64_t position, char *to, size_t size)
{
    size_t start = position & (capacity - 1), before_end = smaller(size, capacity - start);
    memcpy(to, ring + start, before_end);
    if (before_end < size)
        memcpy(to + before_end, ring, size - before_end);
}

/* Clear the other end's request if it includes `what`. Only one caller can get true for it. */
static bool take_request(struct rings *rings, uint32_t what)
{
    _Atomic uint32_t *wants = &rings->theirs->wants;
    return (atomic_load(wants) & what) && atomic_exchange(wants, 0);
}

void rings_format(char *segment)
{
    struct shared_end *ends = (struct shared_end *)segment;
    atomic_store(&ends[0].wants, WANTS_DATA);
    atomic_store(&ends[1].wants, WANTS_DATA);
}

void rings_open(struct rings *rings, char *segment, size_t capacity, int end)
{
    struct shared_end *ends = (struct shared_end *)segment;
    char *data = segment + RINGS_HEADER_BYTES;
    *rings = (struct rings){
        .mine = &ends[end],
        .theirs = &ends[1 - end],
        .outgoing = data + end * capacity,
        .incoming = data + (1 - end) * capacity,
        .capacity = capacity,
    };
}

/* The other end's counts are limited to the capacity wherever they are used. So a process that has
 * damaged the segment cannot make this one read or write outside it. */

size_t rings_unread(struct rings *rings)
{
    rings->their_consumed = atomic_load(&rings->theirs->consumed);
    return smaller(rings->written - rings->their_consumed, rings->capacity);
}

size_t rings_available(const struct rings *rings)
{
    /* The next bytes are fetched along with their count, so that the two cache misses overlap. */
    __builtin_prefetch(rings->incoming + (rings->consumed & (rings->capacity - 1)));
    return smaller(atomic_load(&rings->theirs->written) - rings->consumed, rings->capacity);
}

size_t rings_room(struct rings *rings, size_t enough)
{
    /* Loading the other end's count is a cache miss, so the last one is used while it will do. */
    size_t capacity = rings->capacity;
    size_t room = capacity - smaller(rings->written - rings->their_consumed, capacity);
    return room >= enough ? room : capacity - rings_unread(rings);
}

void rings_put(struct rings *rings, const void *data, size_t size)
{
    size_t start = rings->written & (rings->capacity - 1);
    size_t before_end = smaller(size, rings->capacity - start);
    memcpy(rings->outgoing + start, data, before_end);
    if (before_end < size)
        memcpy(rings->outgoing, (const char *)data + before_end, size - before_end);
    rings->written += size;
}

bool rings_publish(struct rings *rings)
{
    atomic_store(&rings->mine->written, rings->written);
    return take_request(rings, WANTS_DATA);
}

void rings_copy_unread(const struct rings *rings, void *to, size_t size)
{
    copy_out(rings->outgoing, rings->capacity, rings->written - size, to, size);
}

void rings_peek(const struct rings *rings, size_t offset, void *to, size_t size)
{
    copy_out(rings->incoming, rings->capacity, rings->consumed + offset, to, size);
}

bool rings_consume(struct rings *rings, size_t size)
{
    rings->consumed += size;
    atomic_store(&rings->mine->consumed, rings->consumed);
    return take_request(rings, WANTS_ROOM);
}

bool rings_sleep(struct rings *rings, bool wants_room)
{
    atomic_store(&rings->mine->wants, WANTS_DATA | (wants_room ? WANTS_ROOM : 0));
    if (!rings_available(rings) && !(wants_room && rings_room(rings, 1)))
        return true;
    /* If the other end has taken the request already, its wake-up is on the way. */
    return !atomic_exchange(&rings->mine->wants, 0);
}

void rings_want_room(struct rings *rings)
{
    uint32_t expected = WANTS_DATA;
    atomic_compare_exchange_strong(&rings->mine->wants, &expected, WANTS_DATA | WANTS_ROOM);
}
