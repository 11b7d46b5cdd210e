# Every access that may fault is between xpshm_guard_begin and xpshm_guard_end. All routines are
# leaves that leave the stack alone, so the signal handler can resume any of them at
# xpshm_guard_failed. Each returns 0 in rax, or 1 after a fault. Atomics return the old value in rdx.

.macro xpshm_entry name
    .globl \name
    .hidden \name
    .type \name, @function
    .p2align 5
\name:
.endm

# (target, source, length of at least four vectors). Stores between the two ends are aligned.
.macro xpshm_vector_copy name, width, move, store, a, b, c, d, finish
xpshm_entry \name
    \move \a, [rsi]
    \move [rdi], \a
    lea r8, [rdi + rdx - 4 * \width]
    sub rsi, rdi
    add rdi, \width
    and rdi, -\width
    cmp rdi, r8
    jae 3f
    .p2align 5
2:  \move \a, [rdi + rsi]
    \move \b, [rdi + rsi + \width]
    \move \c, [rdi + rsi + 2 * \width]
    \move \d, [rdi + rsi + 3 * \width]
    \store [rdi], \a
    \store [rdi + \width], \b
    \store [rdi + 2 * \width], \c
    \store [rdi + 3 * \width], \d
    add rdi, 4 * \width
    cmp rdi, r8
    jb 2b
3:  \move \a, [r8 + rsi]
    \move \b, [r8 + rsi + \width]
    \move \c, [r8 + rsi + 2 * \width]
    \move \d, [r8 + rsi + 3 * \width]
    \move [r8], \a
    \move [r8 + \width], \b
    \move [r8 + 2 * \width], \c
    \move [r8 + 3 * \width], \d
    \finish
    xor eax, eax
    ret
.endm

# (target on a cache line, source, length of one or more whole lines)
.macro xpshm_line_stream name, width, move, store, a, finish
xpshm_entry \name
    xor ecx, ecx
2:  \move \a, [rsi + rcx]
    \store [rdi + rcx], \a
    add rcx, \width
    cmp rcx, rdx
    jb 2b
    \finish
    xor eax, eax
    ret
.endm

.macro xpshm_finish_avx_stream
    sfence
    vzeroupper
.endm

# (address, operand, expected value)
.macro xpshm_atomics bits, operand, expected, accumulator
xpshm_entry xpshm_add\bits
    lock xadd [rdi], \operand
    mov \expected, \operand
    xor eax, eax
    ret
xpshm_entry xpshm_swap\bits
    xchg [rdi], \operand
    mov \expected, \operand
    xor eax, eax
    ret
xpshm_entry xpshm_compare_swap\bits
    mov \accumulator, \expected
    lock cmpxchg [rdi], \operand
    mov \expected, \accumulator
    xor eax, eax
    ret
.endm

.pushsection .text.xpshm_guard, "ax", @progbits
xpshm_entry xpshm_guard_begin

# (target, source, any length). An aligned word is moved whole.
xpshm_entry xpshm_copy_short
    cmp rdx, 16
    ja 4f
    cmp edx, 8
    jb 2f
    mov rax, [rsi]
    je 7f
    mov rcx, [rsi + rdx - 8]
    mov [rdi + rdx - 8], rcx
7:  mov [rdi], rax
    xor eax, eax
    ret
2:  cmp edx, 4
    jb 3f
    mov eax, [rsi]
    je 7f
    mov ecx, [rsi + rdx - 4]
    mov [rdi + rdx - 4], ecx
7:  mov [rdi], eax
    xor eax, eax
    ret
3:  test edx, edx
    jz 6f
    movzx eax, byte ptr [rsi + rdx - 1]
    mov [rdi + rdx - 1], al
    dec edx
    jmp 3b
4:  sub rdx, 16
    xor ecx, ecx
5:  movups xmm0, [rsi + rcx]
    movups [rdi + rcx], xmm0
    add rcx, 16
    cmp rcx, rdx
    jb 5b
    movups xmm0, [rsi + rdx]
    movups [rdi + rdx], xmm0
6:  xor eax, eax
    ret

xpshm_entry xpshm_copy_string
    mov rcx, rdx
    rep movsb
    xor eax, eax
    ret

xpshm_vector_copy xpshm_copy_sse2, 16, movups, movaps, xmm0, xmm1, xmm2, xmm3, nop
xpshm_vector_copy xpshm_stream_sse2, 16, movups, movntps, xmm0, xmm1, xmm2, xmm3, sfence
xpshm_vector_copy xpshm_copy_avx, 32, vmovups, vmovaps, ymm0, ymm1, ymm2, ymm3, vzeroupper
xpshm_vector_copy xpshm_stream_avx, 32, vmovups, vmovntps, ymm0, ymm1, ymm2, ymm3, xpshm_finish_avx_stream
xpshm_vector_copy xpshm_copy_avx512, 64, vmovups, vmovaps, zmm16, zmm17, zmm18, zmm19, nop
xpshm_vector_copy xpshm_stream_avx512, 64, vmovups, vmovntps, zmm16, zmm17, zmm18, zmm19, sfence
xpshm_line_stream xpshm_lines_sse2, 16, movups, movntps, xmm0, nop
xpshm_line_stream xpshm_lines_avx, 32, vmovups, vmovntps, ymm0, vzeroupper
xpshm_line_stream xpshm_lines_avx512, 64, vmovups, vmovntps, zmm16, nop

xpshm_atomics 32, esi, edx, eax
xpshm_atomics 64, rsi, rdx, rax

# (address, whether to write). It comes last: see routines::touching.
xpshm_entry xpshm_touch
    movzx eax, byte ptr [rdi]
    test esi, esi
    jz 2f
    lock or byte ptr [rdi], 0
2:  xor eax, eax
    ret

xpshm_entry xpshm_guard_end
xpshm_entry xpshm_guard_failed
    sfence
    mov eax, 1
    ret
.popsection
