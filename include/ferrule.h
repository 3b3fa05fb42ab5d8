/*
 * ferrule: fragments, put, get and atomics between processes.
 * SPDX-License-Identifier: BSD-3-Clause
 *
 * Errors. A call returns FERRULE_OK, a count, or a negative FERRULE_ERR_* code, and ferrule_last_error() then names
 * the cause. Each call lists its codes without that prefix. Any call that takes a handle can also give INTERNAL.
 *
 * Threads. The usual rule: unless a user of the process's engine opened it with "threads=on", no two calls may
 * overlap, whichever handles they use; MPI calls over ferrule count too. With it, any thread may call at any time.
 * But a call that makes progress also runs Open MPI's callbacks, so it must keep to the program's MPI thread level.
 *
 * Callbacks run only inside ferrule_progress, ferrule_wait, ferrule_flush and ferrule_finalize, one at a time and
 * with no lock held. They may make any call except the last three. They must return: no longjmp, no C++ exception.
 *
 * Order. Fragments to one peer arrive exactly once and in the order of the calls that sent them, or the peer is
 * reported lost. The `order` argument relates an operation only to the puts, gets and atomics before it.
 *
 * Fork. A child cannot use its parent's handles, but may open its own.
 */

#ifndef FERRULE_H
#define FERRULE_H

/* Generated from src/ffi by `make header`. Do not edit. */

#include <stddef.h>
#include <stdint.h>

struct ferrule_descriptor_t;

/**
 * Tags run from 0 to one less than this.
 */
#define FERRULE_TAG_COUNT 255

/**
 * As `order`: the operation may overtake earlier puts, gets and atomics to the same peer.
 */
#define FERRULE_ORDER_ANY 255

/**
 * As `order`, like any other value below 255: it starts only once those have completed at the target.
 */
#define FERRULE_ORDER_STRICT 0

/**
 * The memory will receive gets, or the results of atomics.
 */
#define FERRULE_ACCESS_LOCAL_WRITE 1

/**
 * Peers may get from it.
 */
#define FERRULE_ACCESS_REMOTE_READ 2

/**
 * Peers may put to it.
 */
#define FERRULE_ACCESS_REMOTE_WRITE 4

/**
 * Peers may run atomics on it.
 */
#define FERRULE_ACCESS_REMOTE_ATOMIC 8

/**
 * All of the above.
 */
#define FERRULE_ACCESS_ALL 15

/**
 * Adds, wrapping round.
 */
#define FERRULE_ATOMIC_ADD 1

/**
 * Bitwise.
 */
#define FERRULE_ATOMIC_AND 2

#define FERRULE_ATOMIC_OR 3

#define FERRULE_ATOMIC_XOR 4

/**
 * Logical: the word becomes 0 or 1.
 */
#define FERRULE_ATOMIC_LAND 5

#define FERRULE_ATOMIC_LOR 6

#define FERRULE_ATOMIC_LXOR 7

/**
 * The word becomes the operand.
 */
#define FERRULE_ATOMIC_SWAP 8

/**
 * Of signed values.
 */
#define FERRULE_ATOMIC_MIN 9

#define FERRULE_ATOMIC_MAX 10

/**
 * In an atomic's `flags`: the word and the result have 32 bits, not 64.
 */
#define FERRULE_ATOMIC_32BIT 1

/**
 * The engine can send fragments.
 */
#define FERRULE_CAN_SEND 1

/**
 * It has `ferrule_put`.
 */
#define FERRULE_CAN_PUT 2

/**
 * It has `ferrule_get`.
 */
#define FERRULE_CAN_GET 4

/**
 * It has every atomic operation, on 32 and 64 bits.
 */
#define FERRULE_CAN_ATOMICS 8

/**
 * One-sided operations complete while their target makes no calls.
 */
#define FERRULE_CAN_PASSIVE_TARGET 16

/**
 * It has the `ferrule_tagged_` calls.
 */
#define FERRULE_CAN_TAGGED 32

/**
 * They can take device memory.
 */
#define FERRULE_CAN_DEVICE_MEMORY 64

/**
 * No address is longer than this, on any host and in any release, so a launcher may exchange slots of this size.
 */
#define FERRULE_MAX_ADDRESS_LENGTH 8192

/**
 * A hint that the fragment is urgent. It never overtakes earlier fragments to the same peer.
 */
#define FERRULE_SEND_PRIORITY 1

/**
 * ferrule frees the descriptor once it is sent, after any callback.
 */
#define FERRULE_SEND_OWNERSHIP 2

/**
 * The callback runs even if the fragment leaves at once.
 */
#define FERRULE_SEND_ALWAYS_CALLBACK 4

/**
 * From `ferrule_send`: the callback will run later.
 */
#define FERRULE_PENDING 0

/**
 * From `ferrule_send`: the fragment has left, and there will be no callback.
 */
#define FERRULE_SENT 1

/**
 * Success.
 */
#define FERRULE_OK 0

/**
 * An argument is NULL, out of range, or not what the call takes.
 */
#define FERRULE_ERR_INVALID -1

/**
 * `ferrule_sendi` found no room. Nothing was sent.
 */
#define FERRULE_ERR_BUSY -2

/**
 * Heap or shared memory ran out.
 */
#define FERRULE_ERR_NO_MEMORY -3

/**
 * A fragment is larger than `max_send_size`.
 */
#define FERRULE_ERR_TOO_LARGE -4

/**
 * An address is truncated, damaged, or not from this version of ferrule.
 */
#define FERRULE_ERR_BAD_ADDRESS -5

/**
 * No link reaches the peer.
 */
#define FERRULE_ERR_UNREACHABLE -6

/**
 * The peer has died or finalized.
 */
#define FERRULE_ERR_PEER_LOST -7

/**
 * A range lies outside its registration, or the registration has ended or is another peer's.
 */
#define FERRULE_ERR_OUT_OF_RANGE -8

/**
 * The registration does not allow this kind of access.
 */
#define FERRULE_ERR_ACCESS -9

/**
 * A setting's name or value is not allowed.
 */
#define FERRULE_ERR_SETTING -10

/**
 * A system call failed.
 */
#define FERRULE_ERR_SYSTEM -11

/**
 * The peer sent something that ferrule never would.
 */
#define FERRULE_ERR_PROTOCOL -12

/**
 * A fragment came for a tag that has no receive callback.
 */
#define FERRULE_ERR_NO_RECEIVER -13

/**
 * A call that blocks was made from inside a callback.
 */
#define FERRULE_ERR_IN_CALLBACK -14

/**
 * `ferrule_finalize` gave up on a peer that took no data for `linger_ms`.
 */
#define FERRULE_ERR_TIMED_OUT -15

/**
 * A bug in ferrule, or the handle was opened before a fork. Every later call with the handle fails too.
 */
#define FERRULE_ERR_INTERNAL -16

/**
 * A tagged message was longer than its receive's buffer, which holds the first bytes.
 */
#define FERRULE_ERR_TRUNCATED -17

/**
 * A tagged receive was cancelled, and its buffer is untouched.
 */
#define FERRULE_ERR_CANCELLED -18

/**
 * The send ends only once a receive has matched it.
 */
#define FERRULE_TAGGED_SYNCHRONOUS 1

/**
 * The first part of this header's version.
 */
#define FERRULE_VERSION_MAJOR 0

/**
 * The second part.
 */
#define FERRULE_VERSION_MINOR 1

/**
 * The third part.
 */
#define FERRULE_VERSION_PATCH 0

/**
 * This header's version as one number, which grows with each release. 1.2.3 is 1002003.
 */
#define FERRULE_VERSION (((FERRULE_VERSION_MAJOR * 1000000) + (FERRULE_VERSION_MINOR * 1000)) + FERRULE_VERSION_PATCH)

/**
 * One user's handle on the process's engine.
 */
typedef struct ferrule_t ferrule_t;

/**
 * Operations on memory that the CPU must not touch, such as a GPU's.
 *
 * They are called one at a time, inside calls to ferrule and on the caller's thread, and must not call ferrule.
 */
typedef struct ferrule_device_memory_t {
  /**
   * Set this to `sizeof(ferrule_device_memory_t)`.
   */
  size_t size;
  void *context;
  /**
   * Returns 1 if these bytes are device memory, and otherwise 0.
   */
  int (*classify)(void *context, const void *address, size_t length);
  /**
   * Starts a copy, one side of which is host memory, and names it in `*copy`. Returns 0, or less after a failure.
   * A copy must end without further calls. Copies may end in any order.
   */
  int (*start_copy)(void *context, void *to, const void *from, size_t length, uint64_t *copy);
  /**
   * Returns 0 while the copy goes on, 1 once it has ended, or less than 0 if it failed. After that it is not asked again.
   */
  int (*poll_copy)(void *context, uint64_t copy);
  /**
   * May be NULL. Returns a new dma-buf file descriptor, which ferrule closes, and sets `*offset` to where `address`
   * lies in it. After -1 the memory is copied instead.
   */
  int (*export_dmabuf)(void *context, const void *address, size_t length, uint64_t *offset);
} ferrule_device_memory_t;

/**
 * A peer. It is a number, not a pointer, so a stale or made-up one gives `FERRULE_ERR_INVALID`.
 */
typedef uint64_t ferrule_endpoint_t;

/**
 * A piece of a fragment.
 */
typedef struct ferrule_segment_t {
  void *address;
  size_t length;
} ferrule_segment_t;

/**
 * A registration. It is plain bytes of a size that never changes, for the host to pass to peers by any means.
 */
typedef struct ferrule_handle_t {
  uint8_t bytes[64];
} ferrule_handle_t;

/**
 * Says that a put, get or atomic has ended. With `FERRULE_OK` it is complete at the target and any result is in place.
 */
typedef void (*ferrule_done_fn)(void *context, ferrule_endpoint_t endpoint, int status);

/**
 * What an engine can do.
 */
typedef struct ferrule_limits_t {
  /**
   * Set this to `sizeof(ferrule_limits_t)`. It comes back as the number of bytes filled in.
   */
  size_t size;
  /**
   * Up to this size it pays to send a message at once, not after a handshake. It is advice.
   */
  size_t eager_limit;
  /**
   * The largest fragment.
   */
  size_t max_send_size;
  /**
   * The largest put.
   */
  size_t put_limit;
  /**
   * The largest get.
   */
  size_t get_limit;
  /**
   * `FERRULE_TAG_COUNT` of the running library.
   */
  uint32_t tag_count;
  /**
   * `FERRULE_CAN_*`.
   */
  uint32_t flags;
} ferrule_limits_t;

/**
 * Where an address's bytes lie. They are plain data, for the host to pass to peers by any means.
 */
typedef struct ferrule_address_t {
  const void *bytes;
  size_t length;
} ferrule_address_t;

/**
 * Gets a fragment, in place and in one piece. `data` is 8-aligned, and valid only until the callback returns.
 *
 * `from` can be used for replies even if that peer was never added, for as long as the peer lives.
 */
typedef void (*ferrule_receive_fn)(void *context,
                                   ferrule_endpoint_t from,
                                   unsigned int tag,
                                   const void *data,
                                   size_t length);

/**
 * Gets an error that belongs to no call, such as a peer's death. `text` is valid until the callback returns.
 *
 * `endpoint` is `FERRULE_NO_ENDPOINT` if no one peer is concerned. A lost peer is reported once.
 */
typedef void (*ferrule_error_fn)(void *context, ferrule_endpoint_t endpoint, int status, const char *text);

/**
 * A send or a receive. It is a number, so a stale or made-up one gives `FERRULE_ERR_INVALID`.
 */
typedef uint64_t ferrule_request_t;

/**
 * 96 bits, which mean nothing to ferrule. The users of one engine share them; Open MPI has its own.
 */
typedef struct ferrule_tag_t {
  uint64_t low;
  uint32_t high;
} ferrule_tag_t;

/**
 * What a request or a probe found.
 */
typedef struct ferrule_tagged_status_t {
  /**
   * Set this to `sizeof(ferrule_tagged_status_t)`. It comes back as the number of bytes filled in.
   */
  size_t size;
  /**
   * The message's source, or for a send its destination.
   */
  ferrule_endpoint_t peer;
  struct ferrule_tag_t tag;
  /**
   * As it was sent.
   */
  size_t length;
  /**
   * Less than `length` after `FERRULE_ERR_TRUNCATED`.
   */
  size_t delivered;
} ferrule_tagged_status_t;

/**
 * Says that a send has ended. With `FERRULE_OK` the peer can get the bytes, whatever this process does next.
 *
 * Without `FERRULE_SEND_OWNERSHIP` the descriptor is the caller's again, to free or to send anew, even from here.
 */
typedef void (*ferrule_send_fn)(void *context,
                                ferrule_endpoint_t endpoint,
                                struct ferrule_descriptor_t *descriptor,
                                int status);

/**
 * A fragment to be sent. Only ferrule makes these. Its holder may change any field but `size`.
 */
typedef struct ferrule_descriptor_t {
  /**
   * `sizeof(ferrule_descriptor_t)` in the running library.
   */
  size_t size;
  /**
   * The first is the descriptor's own buffer, and may be shortened. The second is the caller's memory.
   */
  struct ferrule_segment_t segments[2];
  /**
   * 1 or 2.
   */
  size_t segment_count;
  /**
   * May be NULL, as it is at first.
   */
  ferrule_send_fn callback;
  void *context;
  /**
   * `FERRULE_SEND_*`.
   */
  uint32_t flags;
  uint8_t order;
} ferrule_descriptor_t;

/**
 * A message that a probe has claimed.
 */
typedef uint64_t ferrule_message_t;

/**
 * The largest message that each protocol carries to one peer. Longer ones go by rendezvous.
 */
typedef struct ferrule_tagged_limits_t {
  /**
   * Set this to `sizeof(ferrule_tagged_limits_t)`. It comes back as the number of bytes filled in.
   */
  size_t size;
  size_t tiny_limit;
  size_t short_limit;
  size_t send_eager_limit;
  size_t isend_eager_limit;
} ferrule_tagged_limits_t;

/**
 * Never a valid endpoint.
 */
#define FERRULE_NO_ENDPOINT 0

/**
 * Every peer, for `ferrule_flush` and `ferrule_dump`.
 */
#define FERRULE_ALL_ENDPOINTS 9223372036854775807

/**
 * As a source: a message from any peer matches.
 */
#define FERRULE_ANY_SOURCE FERRULE_ALL_ENDPOINTS

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Lets the `ferrule_tagged_` calls take device memory. Other calls then refuse it. An engine takes operations once.
 *
 * A receive whose copy fails ends with SYSTEM. A send whose copy fails loses its peer, who may have a part of it.
 *
 * Ownership: the struct is copied. Its functions and context must last until every user of the engine has finalized.
 * Threads: the usual rule. Errors: INVALID.
 */
int ferrule_set_device_memory(struct ferrule_t *ferrule, const struct ferrule_device_memory_t *operations);

/**
 * As `ferrule_set_device_memory`, with ferrule's own operations for CUDA. They set SYNC_MEMOPS on the buffers they see.
 *
 * Ownership: nothing changes hands. Threads: the usual rule.
 * Errors: INVALID, SYSTEM, and UNREACHABLE unless the application has loaded libcuda already.
 */
int ferrule_use_cuda(struct ferrule_t *ferrule);

/**
 * Gathers `count` local pieces, and writes them one after another from `remote_address` on. Otherwise as `ferrule_put`.
 *
 * Ownership: the list is copied. The pieces must stay unchanged until the operation has ended.
 * Threads: the usual rule. Errors: as for `ferrule_put`.
 */
int ferrule_putv(struct ferrule_t *ferrule,
                 ferrule_endpoint_t endpoint,
                 const struct ferrule_segment_t *pieces,
                 size_t count,
                 uint64_t remote_address,
                 const struct ferrule_handle_t *remote_handle,
                 uint32_t flags,
                 uint8_t order,
                 ferrule_done_fn callback,
                 void *context);

/**
 * Reads from `remote_address` on, and scatters the bytes over `count` local pieces. Otherwise as `ferrule_get`.
 *
 * Ownership: the list is copied. The pieces must be left alone until the operation has ended.
 * Threads: the usual rule. Errors: as for `ferrule_put`.
 */
int ferrule_getv(struct ferrule_t *ferrule,
                 ferrule_endpoint_t endpoint,
                 const struct ferrule_segment_t *pieces,
                 size_t count,
                 uint64_t remote_address,
                 const struct ferrule_handle_t *remote_handle,
                 uint32_t flags,
                 uint8_t order,
                 ferrule_done_fn callback,
                 void *context);

/**
 * For a host that intercepts munmap, mremap, madvise, brk and the like: these addresses are about to lose their pages.
 *
 * Setting `registration_cache=hooks` promises that every release is reported so. It lets registrations be cached
 * where userfaultfd is forbidden.
 *
 * Ownership: nothing changes hands. Threads: any, at any time, also inside an allocator. Errors: none.
 */
void ferrule_memory_released(const void *base, size_t size);

/**
 * Lets peers that are given the handle reach `size` bytes at `base`, in the ways that `access` names.
 *
 * They do so at any time, also while this process makes no calls. Registrations may overlap. Add peers on other
 * hosts first: until then nothing is pinned, and memory that is not pinned is served by message, more slowly.
 *
 * Ownership: the memory must stay mapped, and writable if peers may write, until it is deregistered.
 * Threads: the usual rule. Errors: INVALID.
 */
int ferrule_register_mem(struct ferrule_t *ferrule,
                         void *base,
                         size_t size,
                         uint32_t access,
                         struct ferrule_handle_t *handle);

/**
 * Ends a registration. Operations that peers on this host start afterwards fail with OUT_OF_RANGE. One from another
 * host may still reach the memory, for as long as that stays mapped and cached, or may end the connection.
 *
 * Ownership: the memory may be freed once the operations that peers started earlier have completed.
 * Threads: the usual rule. Errors: INVALID.
 */
int ferrule_deregister_mem(struct ferrule_t *ferrule, const struct ferrule_handle_t *handle);

/**
 * Writes `size` bytes from `local` to `remote_address`, an address in the peer inside `remote_handle`'s registration.
 *
 * `local` need not be registered; if `local_handle` is not NULL, it must cover it. `flags` must be 0. After
 * `FERRULE_OK` the operation ends exactly once: the callback, which may be NULL, gets its status from a later
 * progress, and `ferrule_flush` waits for it. After an error nothing was started.
 *
 * With 4,096 puts, gets and atomics outstanding, each of these calls first waits for room, unless it is made from a
 * callback. It runs no callback meanwhile, and goes on after a second in which no peer has taken anything.
 *
 * Ownership: the handles are copied. `local` must stay unchanged until the operation has ended.
 * Threads: the usual rule. Errors: INVALID, OUT_OF_RANGE, ACCESS, PEER_LOST.
 */
int ferrule_put(struct ferrule_t *ferrule,
                ferrule_endpoint_t endpoint,
                const void *local,
                uint64_t remote_address,
                const struct ferrule_handle_t *local_handle,
                const struct ferrule_handle_t *remote_handle,
                size_t size,
                uint32_t flags,
                uint8_t order,
                ferrule_done_fn callback,
                void *context);

/**
 * Reads `size` bytes from `remote_address` into `local`. Otherwise as `ferrule_put`.
 *
 * Ownership: `local` must be left alone until the operation has ended. Threads: the usual rule.
 * Errors: as for `ferrule_put`.
 */
int ferrule_get(struct ferrule_t *ferrule,
                ferrule_endpoint_t endpoint,
                void *local,
                uint64_t remote_address,
                const struct ferrule_handle_t *local_handle,
                const struct ferrule_handle_t *remote_handle,
                size_t size,
                uint32_t flags,
                uint8_t order,
                ferrule_done_fn callback,
                void *context);

/**
 * Applies `op` and `operand` to the aligned word at `remote_address`. Otherwise as `ferrule_put`.
 *
 * It is atomic with respect to every other atomic of ferrule's of that width on that word, from any process. The
 * owner's own CPU atomics count among those only with `atomic_domain=cpu`, or with no peer on another host.
 *
 * Ownership: the handle is copied. Threads: the usual rule. Errors: as for `ferrule_put`.
 */
int ferrule_atomic_op(struct ferrule_t *ferrule,
                      ferrule_endpoint_t endpoint,
                      uint64_t remote_address,
                      const struct ferrule_handle_t *remote_handle,
                      unsigned int op,
                      uint64_t operand,
                      uint32_t flags,
                      uint8_t order,
                      ferrule_done_fn callback,
                      void *context);

/**
 * Like `ferrule_atomic_op`, and stores the word's old value at `local`.
 *
 * Ownership: `local` must be left alone until the operation has ended. Threads: the usual rule.
 * Errors: as for `ferrule_put`.
 */
int ferrule_atomic_fop(struct ferrule_t *ferrule,
                       ferrule_endpoint_t endpoint,
                       void *local,
                       uint64_t remote_address,
                       const struct ferrule_handle_t *local_handle,
                       const struct ferrule_handle_t *remote_handle,
                       unsigned int op,
                       uint64_t operand,
                       uint32_t flags,
                       uint8_t order,
                       ferrule_done_fn callback,
                       void *context);

/**
 * Sets the word to `value` if it equals `compare`, and stores its old value at `local`. Otherwise as `ferrule_atomic_fop`.
 *
 * Ownership: `local` must be left alone until the operation has ended. Threads: the usual rule.
 * Errors: as for `ferrule_put`.
 */
int ferrule_atomic_cswap(struct ferrule_t *ferrule,
                         ferrule_endpoint_t endpoint,
                         void *local,
                         uint64_t remote_address,
                         const struct ferrule_handle_t *local_handle,
                         const struct ferrule_handle_t *remote_handle,
                         uint64_t compare,
                         uint64_t value,
                         uint32_t flags,
                         uint8_t order,
                         ferrule_done_fn callback,
                         void *context);

/**
 * Opens the process's engine, or joins it if it is open.
 *
 * `settings` is NULL or text such as "threads=on, max_send_size=64k". Settings left out come from `FERRULE_NAME`
 * variables, or have their defaults. A later user can turn on `threads` but change nothing else except `verbose`.
 *
 * Ownership: `*ferrule` is the caller's until `ferrule_finalize`; it is NULL after a failure.
 * Threads: any, at any time.
 * Errors: INVALID, SETTING, NO_MEMORY, SYSTEM.
 */
int ferrule_open(const char *settings, struct ferrule_t **ferrule);

/**
 * Finishes this user's queued work, runs its remaining completion callbacks, and closes its handle.
 *
 * Fragments that arrive for its tags from now on are dropped, and its registrations and requests end.
 * It gives up on a peer that
 * takes nothing for `linger_ms`. The last user out frees everything, descriptors still held included.
 *
 * Ownership: the handle is gone afterwards, whatever the result, except after IN_CALLBACK.
 * Threads: no other thread may be in a call with this handle.
 * Errors: INVALID, IN_CALLBACK, and as for `ferrule_flush`, or TIMED_OUT, if work was lost.
 */
int ferrule_finalize(struct ferrule_t *ferrule);

/**
 * Fills in `limits`, whose `size` the caller has set.
 *
 * Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_limits(struct ferrule_t *ferrule, struct ferrule_limits_t *limits);

/**
 * The name of each counter in turn, and NULL after the last.
 *
 * Ownership: the text is static. Threads: any. Errors: none.
 */
const char *ferrule_counter_name(size_t index);

/**
 * Reads a counter. Counters belong to the engine, so they cover all its users, Open MPI included.
 *
 * Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_counter(struct ferrule_t *ferrule, const char *name, uint64_t *value);

/**
 * Writes the state of one peer, or of all, and the counters to a file descriptor, for people to read.
 *
 * Ownership: `fd` stays open. Threads: the usual rule. Errors: INVALID, SYSTEM.
 */
int ferrule_dump(struct ferrule_t *ferrule, ferrule_endpoint_t endpoint, int fd);

/**
 * This engine's address. It holds a secret: whoever has it can connect (on this host, only as the same user).
 *
 * Ownership: the bytes last until `ferrule_finalize`. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_address(struct ferrule_t *ferrule, struct ferrule_address_t *address);

/**
 * Turns `count` addresses, which may include the engine's own, into endpoints. Nothing is connected until first use.
 *
 * An address that fails gets `FERRULE_NO_ENDPOINT`; the others are still added, and the first error is returned.
 * New hosts are all probed together, which takes `probe_ms` if RDMA does not lead to some of them.
 * Adding a peer again gives the same endpoint and takes another reference.
 *
 * Ownership: the addresses are copied. Threads: the usual rule. Errors: INVALID, BAD_ADDRESS, UNREACHABLE.
 */
int ferrule_add_procs(struct ferrule_t *ferrule,
                      size_t count,
                      const struct ferrule_address_t *addresses,
                      ferrule_endpoint_t *endpoints);

/**
 * Gives up one reference to each endpoint, skipping `FERRULE_NO_ENDPOINT`.
 *
 * Queued work is still sent, and what the peer sends is still delivered. After the last reference the peer's death
 * is no longer reported, and its memory is freed as soon as it has ended.
 *
 * Ownership: an endpoint must not be used after its last reference. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_del_procs(struct ferrule_t *ferrule, size_t count, const ferrule_endpoint_t *endpoints);

/**
 * Sets the receive callback for a tag, or with NULL removes it.
 *
 * Register before the first progress: fragments for a tag with no callback are dropped, and the first is reported
 * to the error callback as NO_RECEIVER. The users of one engine share these tags; Open MPI has its own.
 * Replacing a callback waits for another thread that is in one.
 *
 * Ownership: `context` must stay valid while the callback is set. Threads: the usual rule.
 * Errors: INVALID, also if another user has the tag.
 */
int ferrule_register(struct ferrule_t *ferrule, unsigned int tag, ferrule_receive_fn callback, void *context);

/**
 * Sets this user's error callback, or with NULL removes it. If no user has one, errors go to standard error.
 *
 * Ownership: `context` must stay valid while the callback is set. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_register_error(struct ferrule_t *ferrule, ferrule_error_fn callback, void *context);

/**
 * Moves queued work and runs the callbacks that are due, of every user. Never waits.
 *
 * Returns how many things it did, so 0 when idle. While a callback runs, on this thread or another, it runs none.
 *
 * Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_progress(struct ferrule_t *ferrule);

/**
 * Like `ferrule_progress`, but sleeps in the kernel until there is work, the time is up, or `ferrule_wake` is called.
 *
 * A negative `timeout_ms` means no limit. Returns how many things were done, or 0 after a time-out or a wake-up.
 *
 * Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID, IN_CALLBACK.
 */
int ferrule_wait(struct ferrule_t *ferrule, int timeout_ms);

/**
 * Makes every `ferrule_wait` that is under way return, or else the next one.
 *
 * Ownership: nothing changes hands. Threads: any, at any time, and signal handlers. Errors: INVALID.
 */
int ferrule_wake(struct ferrule_t *ferrule);

/**
 * A fence for one peer, or for `FERRULE_ALL_ENDPOINTS`. It makes progress, and sleeps, until this user's earlier
 * puts, gets and atomics are complete at the target, its sends are where the peer can get them, and their callbacks
 * have run.
 *
 * Ownership: nothing changes hands. Threads: the usual rule.
 * Errors: INVALID, IN_CALLBACK, or the status of the first such operation that failed since the last flush.
 */
int ferrule_flush(struct ferrule_t *ferrule, ferrule_endpoint_t endpoint);

/**
 * Makes progress without waiting. Returns 0 if the request goes on, 1 if it has succeeded, or the way that it failed.
 *
 * `status` may be NULL.
 *
 * Ownership: unless 0 or INVALID is returned, the request is gone and its memory is the caller's again.
 * Threads: the usual rule. Errors: INVALID, TRUNCATED, CANCELLED, PEER_LOST, SYSTEM.
 */
int ferrule_tagged_test(struct ferrule_t *ferrule, ferrule_request_t request, struct ferrule_tagged_status_t *status);

/**
 * Like `ferrule_tagged_test`, but sleeps until the request has ended or the time is up. A negative time has no limit.
 *
 * Ownership: as there, and IN_CALLBACK leaves the request too. Threads: the usual rule. Errors: as there, and IN_CALLBACK.
 */
int ferrule_tagged_wait(struct ferrule_t *ferrule,
                        ferrule_request_t request,
                        int timeout_ms,
                        struct ferrule_tagged_status_t *status);

/**
 * Returns 1 if the request was a receive that no message had matched: it then ends as CANCELLED. Otherwise 0, and it goes on.
 *
 * Ownership: the request must still be ended by test or wait. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_tagged_cancel(struct ferrule_t *ferrule,
                          ferrule_request_t request);

/**
 * Makes a descriptor with one segment of `size` bytes, 8-aligned, for the caller to fill.
 *
 * Ownership: `*descriptor` is the caller's, to send or free. Threads: the usual rule.
 * Errors: INVALID, TOO_LARGE, NO_MEMORY.
 */
int ferrule_alloc(struct ferrule_t *ferrule,
                  ferrule_endpoint_t endpoint,
                  uint8_t order,
                  size_t size,
                  uint32_t flags,
                  struct ferrule_descriptor_t **descriptor);

/**
 * Makes a descriptor for sending `data` from where it lies, after `reserve` bytes of header for the caller to fill.
 *
 * `*size` goes in as the length of the data, and comes back as how much of it this fragment carries.
 *
 * Ownership: as for `ferrule_alloc`. The data must stay unchanged until the send has ended.
 * Threads: the usual rule. Errors: INVALID, TOO_LARGE if the header leaves no room, NO_MEMORY.
 */
int ferrule_prepare_src(struct ferrule_t *ferrule,
                        ferrule_endpoint_t endpoint,
                        const void *data,
                        uint8_t order,
                        size_t reserve,
                        size_t *size,
                        uint32_t flags,
                        struct ferrule_descriptor_t **descriptor);

/**
 * Frees a descriptor that the caller holds.
 *
 * Ownership: the descriptor must not be used again. Threads: the usual rule. Errors: INVALID, also while it is being sent.
 */
int ferrule_free(struct ferrule_t *ferrule,
                 struct ferrule_descriptor_t *descriptor);

/**
 * Sends a descriptor. It is never refused for lack of room: it waits its turn, and progress sends it.
 *
 * Returns `FERRULE_SENT` or `FERRULE_PENDING`. The callback never runs inside this call.
 *
 * Ownership: while pending, the descriptor is ferrule's. Afterwards it is freed if it has `FERRULE_SEND_OWNERSHIP`,
 * and is the caller's otherwise. After an error it is the caller's, and there is no callback.
 * Threads: the usual rule. Errors: INVALID, TOO_LARGE, PEER_LOST, UNREACHABLE, NO_MEMORY, SYSTEM.
 */
int ferrule_send(struct ferrule_t *ferrule,
                 ferrule_endpoint_t endpoint,
                 struct ferrule_descriptor_t *descriptor,
                 unsigned int tag);

/**
 * Sends a header and a payload as one fragment, at once or not at all. This is the fastest way to send.
 *
 * With `FERRULE_OK` the peer can get the bytes, whatever this process does next. After BUSY, make progress and try
 * again, or use `ferrule_send`.
 *
 * Ownership: both buffers are free again on return. Threads: the usual rule. Errors: BUSY, and as for `ferrule_send`.
 */
int ferrule_sendi(struct ferrule_t *ferrule,
                  ferrule_endpoint_t endpoint,
                  const void *header,
                  size_t header_size,
                  const void *payload,
                  size_t payload_size,
                  uint8_t order,
                  uint32_t flags,
                  unsigned int tag);

/**
 * The general meaning of a status code.
 *
 * Ownership: the text is static. Threads: any. Errors: none; an unknown code gets a text that says so.
 */
const char *ferrule_strerror(int status);

/**
 * The cause of this thread's latest failed call, in words. `FERRULE_ERR_BUSY` does not count as a failure.
 *
 * Ownership: the text lasts until this thread's next failed call. Threads: any. Errors: none; it is "" at first.
 */
const char *ferrule_last_error(void);

/**
 * Sends a message of any length, and returns as soon as `data` may be used again. Meanwhile it makes progress.
 *
 * Messages from one sender that match the same receive are matched in the order of the calls that sent them.
 *
 * Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID, IN_CALLBACK, PEER_LOST.
 */
int ferrule_tagged_send(struct ferrule_t *ferrule,
                        ferrule_endpoint_t endpoint,
                        struct ferrule_tag_t tag,
                        const void *data,
                        size_t length,
                        uint32_t flags);

/**
 * Starts a send. `flags` is 0 or `FERRULE_TAGGED_SYNCHRONOUS`.
 *
 * Ownership: `data` must stay unchanged until `ferrule_tagged_test` or `ferrule_tagged_wait` has ended the request.
 * Threads: the usual rule. Errors: INVALID, PEER_LOST.
 */
int ferrule_tagged_isend(struct ferrule_t *ferrule,
                         ferrule_endpoint_t endpoint,
                         struct ferrule_tag_t tag,
                         const void *data,
                         size_t length,
                         uint32_t flags,
                         ferrule_request_t *request);

/**
 * Starts a receive for the oldest message from `source` whose tag equals `tag` in every bit that is 0 in `ignore`.
 *
 * A message goes to the oldest receive that it matches. Of one that is too long, `capacity` bytes are delivered.
 *
 * A test or wait ends a receive from any source with PEER_LOST if a peer has died and no other is left. Peers that
 * finalized, or that `ferrule_del_procs` has dropped, do not count as dead, so a server can wait for its next client.
 *
 * Ownership: `buffer` is ferrule's until the request has been ended. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_tagged_irecv(struct ferrule_t *ferrule,
                         ferrule_endpoint_t source,
                         struct ferrule_tag_t tag,
                         struct ferrule_tag_t ignore,
                         void *buffer,
                         size_t capacity,
                         ferrule_request_t *request);

/**
 * Receives as `ferrule_tagged_irecv` does, and sleeps until the message has come. `status` may be NULL.
 *
 * Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID, IN_CALLBACK, TRUNCATED, PEER_LOST, SYSTEM.
 */
int ferrule_tagged_recv(struct ferrule_t *ferrule,
                        ferrule_endpoint_t source,
                        struct ferrule_tag_t tag,
                        struct ferrule_tag_t ignore,
                        void *buffer,
                        size_t capacity,
                        struct ferrule_tagged_status_t *status);

/**
 * Looks for the message that such a receive would get, making progress if there is none. Returns 1 if there is one, or 0.
 *
 * `status` may be NULL. Unless `message` is NULL, the message is claimed: only `ferrule_tagged_imrecv` can receive it.
 *
 * Ownership: a claimed message is the caller's to receive. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_tagged_probe(struct ferrule_t *ferrule,
                         ferrule_endpoint_t source,
                         struct ferrule_tag_t tag,
                         struct ferrule_tag_t ignore,
                         struct ferrule_tagged_status_t *status,
                         ferrule_message_t *message);

/**
 * Starts receiving a claimed message. Otherwise as `ferrule_tagged_irecv`.
 *
 * Ownership: the message is gone, and `buffer` is ferrule's until the request has been ended.
 * Threads: the usual rule. Errors: INVALID.
 */
int ferrule_tagged_imrecv(struct ferrule_t *ferrule,
                          ferrule_message_t message,
                          void *buffer,
                          size_t capacity,
                          ferrule_request_t *request);

/**
 * Fills in `limits`, whose `size` the caller has set. The settings of the same names change them.
 *
 * Ownership: nothing changes hands. Threads: the usual rule. Errors: INVALID.
 */
int ferrule_tagged_limits(struct ferrule_t *ferrule,
                          ferrule_endpoint_t endpoint,
                          struct ferrule_tagged_limits_t *limits);

/**
 * `FERRULE_VERSION` of the running library. A library has every call of a header that is not newer.
 *
 * Ownership: nothing changes hands. Threads: any. Errors: none.
 */
uint32_t ferrule_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERRULE_H */
