/* xpshm: many slices of another process's buffer in one call, with no UCX.
 *
 * Build with `pkg-config --cflags --libs xpshm`. Both processes belong to one user and one node.
 * Threads may share an export or a remote, as long as none uses it while it is being closed. */
#ifndef XPSHM_H
#define XPSHM_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, such as "0.1.0". */
const char *xpshm_version(void);

typedef enum {
    XPSHM_OK = 0,
    XPSHM_ERR_INVALID = -1,     /* a bad argument, or a bad UCX_XPSHM_ setting */
    XPSHM_ERR_RANGE = -2,       /* a range is outside the export */
    XPSHM_ERR_FORBIDDEN = -3,   /* a scatter to an export that is only for reading */
    XPSHM_ERR_MALFORMED = -4,   /* the key is truncated, corrupt, or another version's */
    XPSHM_ERR_STALE = -5,       /* the export was closed */
    XPSHM_ERR_PEER_GONE = -6,   /* the exporter has exited */
    XPSHM_ERR_UNREACHABLE = -7, /* no path leads to the exporter's memory */
    XPSHM_ERR_AGAIN = -8,       /* the exporter has not answered, and may be stopped */
    XPSHM_ERR_FAULT = -9,       /* a buffer, at either end, is not accessible */
    XPSHM_ERR_SYSTEM = -10      /* a system call failed */
} xpshm_status;

/* Describes this thread's last failure. The text lasts until its next one. */
const char *xpshm_last_error(void);

typedef enum { XPSHM_READ = 1, XPSHM_READ_WRITE = 3 } xpshm_rights;

#define XPSHM_KEY_SIZE 88

/* Plain bytes, to be sent to peers by any means. */
typedef struct {
    unsigned char bytes[XPSHM_KEY_SIZE];
} xpshm_key;

typedef struct {
    size_t offset, length; /* in bytes */
} xpshm_range;

typedef struct xpshm_export xpshm_export;
typedef struct xpshm_remote xpshm_remote;

/* The three functions that make an object set *result to NULL when they fail. */

/* Allocates and exports zeroed, page-aligned memory that peers map. This is the fastest kind. */
xpshm_status xpshm_export_allocate(size_t size, xpshm_rights rights, xpshm_export **result);

/* Exports the caller's memory, which must stay allocated until the export is closed. */
xpshm_status xpshm_export_memory(void *address, size_t size, xpshm_rights rights, xpshm_export **result);

void *xpshm_export_address(const xpshm_export *exported);
xpshm_status xpshm_export_key(const xpshm_export *exported, xpshm_key *key);

/* Revokes the key, waits for scatters that are under way, and frees memory that was allocated here.
 * Afterwards no peer writes to the memory. Takes NULL. */
void xpshm_export_close(xpshm_export *exported);

/* `key` is the `key_size` bytes that were received of an xpshm_key. */
xpshm_status xpshm_remote_open(const void *key, size_t key_size, xpshm_remote **result);

/* The size of the export, in bytes. */
size_t xpshm_remote_size(const xpshm_remote *remote);

/* Takes NULL. */
void xpshm_remote_close(xpshm_remote *remote);

/* Reads the ranges into `target`, one after another in the order given. They may be unsorted,
 * overlapping or empty. Nothing is copied if one is out of bounds, or if their lengths do not add
 * up to `size`. `target` must not overlap `ranges`. */
xpshm_status xpshm_gather(const xpshm_remote *remote, const xpshm_range *ranges, size_t count, void *target, size_t size);

/* Writes consecutive parts of `source` to the ranges, after the same checks. Where ranges overlap,
 * the later one wins. */
xpshm_status xpshm_scatter(const xpshm_remote *remote, const xpshm_range *ranges, size_t count, const void *source, size_t size);

#ifdef __cplusplus
}
#endif

#endif
