/* Two byte rings in shared memory, one for each direction between two processes.
 *
 * This file and rings.c use neither Python nor the system, so a test can run them on two threads
 * under ThreadSanitizer.
 *
 * Each end counts the bytes that it has written and consumed, and stores those counts where the
 * other can load them. Bytes are copied before their count is stored, so a reader never sees part
 * of a write, even if the writer is killed in the middle. Every shared load and store is
 * sequentially consistent, which makes that true on weakly ordered processors too.
 *
 * An end that will stop looking at the rings first says what it waits for. When the other end
 * provides that, it clears the request and is told to send one wake-up. Each end stores before it
 * loads, so at least one of them sees the other's store, and no wake-up is lost.
 */

#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A segment is a header of this size, followed by the two rings. */
#define RINGS_HEADER_BYTES 4096

enum { WANTS_DATA = 1, WANTS_ROOM = 2 };

/* What one end shows the other. Each field has cache lines of its own. */
struct shared_end {
    alignas(128) _Atomic uint64_t written;
    alignas(128) _Atomic uint64_t consumed;
    alignas(128) _Atomic uint32_t wants;
};

/* One end's private view of a segment. */
struct rings {
    struct shared_end *mine, *theirs;
    char *outgoing, *incoming;
    size_t capacity; /* of each ring, a power of two */
    uint64_t written, consumed;
    uint64_t their_consumed; /* as last loaded */
};

/* Prepare a new segment that is filled with zeros. Both ends begin by waiting for data. */
void rings_format(char *segment);
/* Become end 0 or end 1 of a formatted segment. */
void rings_open(struct rings *rings, char *segment, size_t capacity, int end);

/* The free bytes in the outgoing ring. The answer may be too low if it is at least `enough`. */
size_t rings_room(struct rings *rings, size_t enough);
/* Copy bytes into the outgoing ring, which must have room. They are not yet visible. */
void rings_put(struct rings *rings, const void *data, size_t size);
/* Make all that was put visible. Returns true if the other end must be woken. */
bool rings_publish(struct rings *rings);
/* How many written bytes the other end has not consumed. */
size_t rings_unread(struct rings *rings);
/* Copy out the last `size` bytes that this end has written. */
void rings_copy_unread(const struct rings *rings, void *to, size_t size);

/* How many bytes wait in the incoming ring. */
size_t rings_available(const struct rings *rings);
/* Copy available bytes, from `offset` on, without consuming them. */
void rings_peek(const struct rings *rings, size_t offset, void *to, size_t size);
/* Free the first `size` available bytes. Returns true if the other end must be woken. */
bool rings_consume(struct rings *rings, size_t size);

/* After a wake-up, ask for another. Returns false, and asks for none, if the wait is already
 * over. */
bool rings_sleep(struct rings *rings, bool wants_room);
/* If this end waits for data, have it woken by room too. Look for room once more afterwards. */
void rings_want_room(struct rings *rings);
