/*
 * The open XPMEM interface, served over whichever XPMEM the node has.
 * SPDX-License-Identifier: BSD-3-Clause
 *
 * Every call returns -1 and sets errno on failure, and leaves errno alone on success.
 * All may be called from any thread. A forked child starts with no segments, permits
 * or attachments, and may make its own.
 */
#ifndef XPMEM_H
#define XPMEM_H

#include <linux/types.h>
#include <stddef.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef __s64 xpmem_segid_t; /* An export. Send it to the peer. */
typedef __s64 xpmem_apid_t;  /* A permit to attach an export. */

struct xpmem_addr {
    xpmem_apid_t apid;
    off_t offset; /* From the start of the segment; a multiple of the page size. */
};

/* As the size of an export from address 0: the whole address space. */
#define XPMEM_MAXADDR_SIZE ((size_t)-1)

/* The module's errno for a process that has not opened it. */
#define XPMEM_ERRNO_NOPROC 2004

/* Flags of xpmem_get. The open modules attach only with XPMEM_RDWR. */
#define XPMEM_RDONLY 0x1
#define XPMEM_RDWR 0x2

/* The only permit type: the value is a Unix mode, such as (void *)0600. */
enum { XPMEM_PERMIT_MODE = 0x1 };

/* Finds and tests the node's XPMEM, and returns 0. Every other call does so when needed. */
int xpmem_init(void);

/* The module's version, with the major number in the upper 16 bits. */
int xpmem_version(void);

/* Exports a page-aligned range of this process. */
xpmem_segid_t xpmem_make(void *vaddr, size_t size, int permit_type, void *permit_value);

/* Withdraws an export. Peers that then touch it get SIGBUS. */
int xpmem_remove(xpmem_segid_t segid);

/* Takes a permit for an export. permit_value is not used. */
xpmem_apid_t xpmem_get(xpmem_segid_t segid, int flags, int permit_type, void *permit_value);

/* Gives up a permit, and detaches what was attached through it. */
int xpmem_release(xpmem_apid_t apid);

/* Maps part of an export at vaddr, or anywhere if that is NULL. Failure is (void *)-1. */
void *xpmem_attach(struct xpmem_addr addr, size_t size, void *vaddr);

/* Unmaps the attachment that holds vaddr. Never use munmap: it kills the process. */
int xpmem_detach(void *vaddr);

#ifdef __cplusplus
}
#endif

#endif
