//! Short and buffered put and get, and atomics. Each is complete when it returns.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};

use super::state::Am;
use crate::boundary::enter;
use crate::cpu::atomic::{self, Operation};
use crate::cpu::copy::try_transfer;
use crate::cpu::routines::VECTOR_MIN;
use crate::report::counters::Common;
use crate::rma::key::rights;
use crate::span::{Buffer, SpanMut, Transfer};
use crate::ucx::abi::flags::atomic_op;
use crate::ucx::abi::{Completion, Function, IfaceOps, PackCallback, Status, UnpackCallback};
use crate::ucx::base::objects::Ep;
use crate::ucx::base::rkey::Rkey;
use crate::ucx::calls::{length, lent, status};

pub const MAX_BCOPY: usize = 64 << 10;

pub fn add_operations(ops: &mut IfaceOps) {
    ops.ep_put_short = short::<true> as Function;
    ops.ep_get_short = short::<false> as Function;
    ops.ep_put_bcopy = put_bcopy as Function;
    ops.ep_get_bcopy = get_bcopy as Function;
    ops.ep_atomic32_post = atomic_post::<u32> as Function;
    ops.ep_atomic64_post = atomic_post::<u64> as Function;
    ops.ep_atomic32_fetch = atomic_fetch::<u32> as Function;
    ops.ep_atomic64_fetch = atomic_fetch::<u64> as Function;
    ops.ep_atomic_cswap32 = compare_swap::<u32> as Function;
    ops.ep_atomic_cswap64 = compare_swap::<u64> as Function;
}

/// A range that needs no more checks, and cannot fault.
#[inline(always)]
fn direct(rkey: &Rkey, remote: u64, len: usize, right: u32) -> Option<SpanMut<'_>> {
    rkey.get().ok()?.direct(remote, len, right)
}

#[inline(always)]
fn count_direct(ep: &Ep<Am>, len: usize) {
    (ep.iface().state.access.counters).add_common(Common::Access, len);
}

/// Returns whether it is done.
#[inline(always)]
fn copy_directly(ep: &Ep<Am>, rkey: Rkey, local: Buffer, remote: u64) -> bool {
    let mapped = direct(&rkey, remote, local.len(), local.direction().right());
    let is_done = mapped.is_some_and(|mapped| try_transfer(local, mapped, local.len()).is_ok());
    if is_done {
        count_direct(ep, local.len());
    }
    is_done
}

fn copy(ep: &Ep<Am>, rkey: Rkey, local: Buffer, remote: u64) -> Result<(), Status> {
    ep.iface()
        .trace_access(&local.direction(), local.len(), remote);
    // UCP passes no key with an empty transfer.
    if local.len() == 0 || copy_directly(ep, rkey, local, remote) {
        return Ok(());
    }
    let access = &ep.iface().state.access;
    access.counters.add_message(local.len());
    (access.copy_alone(rkey.get()?, Transfer { local, remote }))
        .map_err(|error| ep.status_of(error))
}

unsafe extern "C" fn short<const PUTS: bool>(
    ep: &Ep<Am>,
    buffer: *mut u8,
    len: c_uint,
    remote: u64,
    rkey: Rkey,
) -> Status {
    // SAFETY: UCX lends us the buffer for the call.
    let local = unsafe { lent::<PUTS>(buffer, len as usize) };
    if local.len() < VECTOR_MIN && enter(|| copy_directly(ep, rkey, local, remote)) {
        return Status::OK;
    }
    // SAFETY: the same arguments.
    unsafe { any_short::<PUTS>(ep, buffer, len, remote, rkey) }
}

/// Kept apart, so that the smallest operations save no registers for it.
#[inline(never)]
unsafe extern "C" fn any_short<const PUTS: bool>(
    ep: &Ep<Am>,
    buffer: *mut u8,
    len: c_uint,
    remote: u64,
    rkey: Rkey,
) -> Status {
    // SAFETY: UCX lends us the buffer for the call.
    let local = unsafe { lent::<PUTS>(buffer, len as usize) };
    status(|| copy(ep, rkey, local, remote))
}

unsafe extern "C" fn put_bcopy(
    ep: &Ep<Am>,
    pack: PackCallback,
    argument: *mut c_void,
    remote: u64,
    rkey: Rkey,
) -> isize {
    length(|| {
        // SAFETY: the callback writes at most `MAX_BCOPY` bytes, which each buffer below has.
        let pack_into =
            |buffer: SpanMut| unsafe { pack(buffer.as_ptr().cast(), argument) }.min(MAX_BCOPY);
        // How much the callback writes is not known before it has.
        if let Some(target) = direct(&rkey, remote, MAX_BCOPY, rights::PUT) {
            let len = pack_into(target);
            count_direct(ep, len);
            return Ok(len);
        }
        ep.iface().state.with_scratch(MAX_BCOPY, |buffer| {
            let buffer = SpanMut::of(buffer);
            let len = pack_into(buffer);
            copy(ep, rkey, Buffer::Put(*buffer.part(0, len)), remote).map(|()| len)
        })
    })
}

unsafe extern "C" fn get_bcopy(
    ep: &Ep<Am>,
    unpack: UnpackCallback,
    argument: *mut c_void,
    len: usize,
    remote: u64,
    rkey: Rkey,
    _: *mut Completion,
) -> Status {
    status(|| {
        if len > MAX_BCOPY {
            return Err(Status::INVALID_PARAM);
        }
        // SAFETY: the callback reads these bytes, which cannot fault.
        let unpack_from =
            |buffer: SpanMut| unsafe { unpack(argument, buffer.as_ptr().cast(), len) };
        if let Some(source) = direct(&rkey, remote, len, rights::GET) {
            unpack_from(source);
            count_direct(ep, len);
            return Ok(());
        }
        ep.iface().state.with_scratch(MAX_BCOPY, |buffer| {
            let buffer = SpanMut::of(buffer);
            copy(ep, rkey, Buffer::Get(buffer.part(0, len)), remote).map(|()| unpack_from(buffer))
        })
    })
}

/// `u32` or `u64`.
trait Word: Copy + Into<u64> {
    fn truncated(value: u64) -> Self;
}

impl Word for u32 {
    fn truncated(value: u64) -> Self {
        value as Self
    }
}

impl Word for u64 {
    fn truncated(value: u64) -> Self {
        value
    }
}

#[inline(always)]
fn operation(opcode: c_uint) -> Result<Operation, Status> {
    match opcode {
        atomic_op::ADD => Ok(Operation::Add),
        atomic_op::AND => Ok(Operation::And),
        atomic_op::OR => Ok(Operation::Or),
        atomic_op::XOR => Ok(Operation::Xor),
        atomic_op::SWAP => Ok(Operation::Swap),
        _ => Err(Status::UNSUPPORTED),
    }
}

/// The old value, if the word is in a peer's allocation.
#[inline(always)]
fn atomic_directly<W: Word>(
    ep: &Ep<Am>,
    rkey: Rkey,
    remote: u64,
    operation: Operation,
    operand: W,
) -> Option<W> {
    let word = direct(&rkey, remote, size_of::<W>(), rights::ATOMIC)?;
    // SAFETY: an allocation's mapping cannot fault, and the key lets us write this word.
    let old = unsafe { atomic::apply_unguarded(word, operation, operand.into()) }?;
    count_direct(ep, size_of::<W>());
    Some(W::truncated(old))
}

#[inline(always)]
fn atomic<W: Word>(
    ep: &Ep<Am>,
    rkey: Rkey,
    remote: u64,
    operation: Operation,
    operand: W,
) -> Result<W, Status> {
    atomic_directly(ep, rkey, remote, operation, operand).map_or_else(
        || atomic_indirectly(ep, rkey, remote, operation, operand),
        Ok,
    )
}

#[inline(never)]
fn atomic_indirectly<W: Word>(
    ep: &Ep<Am>,
    rkey: Rkey,
    remote: u64,
    operation: Operation,
    operand: W,
) -> Result<W, Status> {
    ep.iface().trace_access(&operation, size_of::<W>(), remote);
    (ep.iface().state.access.counters).add_message(size_of::<W>());
    let old = ep.iface().state.access.atomic(
        rkey.get()?,
        (remote, size_of::<W>()),
        operation,
        operand.into(),
    );
    old.map(W::truncated).map_err(|error| ep.status_of(error))
}

extern "C" fn atomic_post<W: Word>(
    ep: &Ep<Am>,
    opcode: c_uint,
    operand: W,
    remote: u64,
    rkey: Rkey,
) -> Status {
    status(|| atomic(ep, rkey, remote, operation(opcode)?, operand).map(drop))
}

unsafe extern "C" fn atomic_fetch<W: Word>(
    ep: &Ep<Am>,
    opcode: c_uint,
    operand: W,
    result: *mut W,
    remote: u64,
    rkey: Rkey,
    _: *mut Completion,
) -> Status {
    if opcode == atomic_op::ADD
        && let Some(old) = enter(|| atomic_directly(ep, rkey, remote, Operation::Add, operand))
    {
        // SAFETY: UCX passes a place for the answer.
        unsafe { result.write_unaligned(old) };
        return Status::OK;
    }
    // SAFETY: the same arguments.
    unsafe { any_fetch(ep, opcode, operand, result, remote, rkey) }
}

/// Kept apart, so that the commonest operation saves no registers for it.
#[inline(never)]
unsafe extern "C" fn any_fetch<W: Word>(
    ep: &Ep<Am>,
    opcode: c_uint,
    operand: W,
    result: *mut W,
    remote: u64,
    rkey: Rkey,
) -> Status {
    status(|| {
        let old = atomic(ep, rkey, remote, operation(opcode)?, operand)?;
        // SAFETY: UCX passes a place for the answer.
        unsafe { result.write_unaligned(old) };
        Ok(())
    })
}

unsafe extern "C" fn compare_swap<W: Word>(
    ep: &Ep<Am>,
    expected: W,
    operand: W,
    remote: u64,
    rkey: Rkey,
    result: *mut W,
    _: *mut Completion,
) -> Status {
    let operation = Operation::CompareSwap {
        expected: expected.into(),
    };
    status(|| {
        let old = atomic(ep, rkey, remote, operation, operand)?;
        // SAFETY: UCX passes a place for the answer.
        unsafe { result.write_unaligned(old) };
        Ok(())
    })
}
