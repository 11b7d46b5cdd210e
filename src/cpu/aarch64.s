// Every access that may fault is between xpshm_guard_begin and xpshm_guard_end. All routines are
// leaves that leave the stack alone, so the signal handler can resume any of them at
// xpshm_guard_failed. Each returns 0 in x0, or 1 after a fault. Atomics return the old value in x1.

.macro xpshm_entry name
    .globl \name
    .hidden \name
    .type \name, %function
    .p2align 4
\name:
.endm

// (target, source, length). What is left after the last 64 bytes goes to the short copy.
.macro xpshm_vector_copy name, store
xpshm_entry \name
2:  cmp x2, #64
    b.lo xpshm_copy_short
    ldp q0, q1, [x1]
    ldp q2, q3, [x1, #32]
    \store q0, q1, [x0]
    \store q2, q3, [x0, #32]
    add x0, x0, #64
    add x1, x1, #64
    sub x2, x2, #64
    b 2b
.endm

// (address, operand, expected value). The barrier makes each a full fence, as on x86-64.
.macro xpshm_atomics bits, r
xpshm_entry xpshm_add\bits
2:  ldaxr \r\()3, [x0]
    add \r\()4, \r\()3, \r\()1
    stlxr w5, \r\()4, [x0]
    cbnz w5, 2b
    b .Lxpshm_atomic_done
xpshm_entry xpshm_swap\bits
2:  ldaxr \r\()3, [x0]
    stlxr w5, \r\()1, [x0]
    cbnz w5, 2b
    b .Lxpshm_atomic_done
xpshm_entry xpshm_compare_swap\bits
2:  ldaxr \r\()3, [x0]
    cmp \r\()3, \r\()2
    b.ne .Lxpshm_atomic_done
    stlxr w5, \r\()1, [x0]
    cbnz w5, 2b
    b .Lxpshm_atomic_done
.endm

.pushsection .text.xpshm_guard, "ax", %progbits
xpshm_entry xpshm_guard_begin

// (target, source, any length). An aligned word is moved whole.
xpshm_entry xpshm_copy_short
2:  cmp x2, #8
    b.lo 3f
    ldr x3, [x1], #8
    str x3, [x0], #8
    sub x2, x2, #8
    b 2b
3:  tbz x2, #2, 4f
    ldr w3, [x1], #4
    str w3, [x0], #4
    sub x2, x2, #4
4:  cbz x2, 5f
    ldrb w3, [x1], #1
    strb w3, [x0], #1
    sub x2, x2, #1
    b 4b
5:  mov x0, #0
    ret

xpshm_vector_copy xpshm_copy_neon, stp
xpshm_vector_copy xpshm_stream_neon, stnp

xpshm_atomics 32, w
xpshm_atomics 64, x
.Lxpshm_atomic_done:
    dmb ish
    mov x1, x3
    mov x0, #0
    ret

// (address, whether to write). It comes last: see routines::touching.
xpshm_entry xpshm_touch
2:  ldxrb w3, [x0]
    cbz x1, 3f
    stxrb w4, w3, [x0]
    cbnz w4, 2b
3:  mov x0, #0
    ret

xpshm_entry xpshm_guard_end
xpshm_entry xpshm_guard_failed
    mov x0, #1
    ret
.popsection
