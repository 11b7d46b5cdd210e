//! Short and buffered put and get, and atomics. Each is complete when it returns.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};

use super::boundary::{length, status};
use super::component::Rkey;
use super::ep::Ep;
use super::queue::QueueDomain;
use super::sys::flags::atomic_op;
use super::sys::{Completion, Function, IfaceOps, PackCallback, Status, UnpackCallback};
use crate::os::{self, span::Span};
use crate::transport::access::{Direction, Operation, Transfer};
use crate::transport::counters::Counter;
use crate::transport::wire::rights;

pub const MAX_BCOPY: usize = 64 << 10;

type QueueEp = Ep<QueueDomain>;

pub fn add_operations(ops: &mut IfaceOps) {
    ops.ep_put_short = put_short as Function;
    ops.ep_get_short = get_short as Function;
    ops.ep_put_bcopy = put_bcopy as Function;
    ops.ep_get_bcopy = get_bcopy as Function;
    ops.ep_atomic32_post = atomic_post::<u32> as Function;
    ops.ep_atomic64_post = atomic_post::<u64> as Function;
    ops.ep_atomic32_fetch = atomic_fetch::<u32> as Function;
    ops.ep_atomic64_fetch = atomic_fetch::<u64> as Function;
    ops.ep_atomic_cswap32 = compare_swap::<u32> as Function;
    ops.ep_atomic_cswap64 = compare_swap::<u64> as Function;
}

/// A range that needs no more checks, and cannot fault. Tracing is left to the other paths.
#[inline(always)]
fn direct<'a>(
    ep: &QueueEp,
    rkey: &'a Rkey,
    remote: u64,
    len: usize,
    right: u32,
) -> Option<Span<'a>> {
    rkey.get()
        .ok()
        .filter(|_| !ep.iface().traces())?
        .direct(remote, len, right)
}

#[inline(always)]
fn count_direct(ep: &QueueEp, len: usize) {
    ep.iface().state.access.counters.add(Counter::Memfd, len);
}

#[inline(always)]
fn copy(
    ep: &QueueEp,
    rkey: Rkey,
    direction: Direction,
    local: Span,
    remote: u64,
) -> Result<(), Status> {
    let Some(mapped) = direct(ep, &rkey, remote, local.len(), direction.right()) else {
        return copy_indirectly(ep, rkey, direction, local, remote);
    };
    count_direct(ep, local.len());
    Ok(match direction {
        Direction::Get => os::copy::copy(local, mapped),
        Direction::Put => os::copy::copy(mapped, local),
    }?)
}

#[inline(never)]
fn copy_indirectly(
    ep: &QueueEp,
    rkey: Rkey,
    direction: Direction,
    local: Span,
    remote: u64,
) -> Result<(), Status> {
    ep.iface().trace_access(&direction, local.len(), remote);
    // UCP passes no key with an empty transfer.
    if local.len() == 0 {
        return Ok(());
    }
    let transfer = Transfer {
        direction,
        local,
        remote,
    };
    ep.iface()
        .state
        .access
        .copy_alone(rkey.get()?, transfer)
        .map_err(|error| ep.status_of(error))
}

fn with_bounce<T>(ep: &QueueEp, work: impl FnOnce(Span) -> T) -> T {
    let slot = &ep.iface().state.bounce;
    let mut buffer = slot.take();
    buffer.resize(MAX_BCOPY, 0);
    let outcome = work(Span::of_mut(&mut buffer));
    slot.set(buffer);
    outcome
}

unsafe extern "C" fn put_short(
    ep: &QueueEp,
    buffer: *const u8,
    len: c_uint,
    remote: u64,
    rkey: Rkey,
) -> Status {
    // SAFETY: UCX lends us the buffer for the call.
    let local = unsafe { Span::new(buffer, len as usize) };
    status(|| copy(ep, rkey, Direction::Put, local, remote))
}

unsafe extern "C" fn get_short(
    ep: &QueueEp,
    buffer: *mut u8,
    len: c_uint,
    remote: u64,
    rkey: Rkey,
) -> Status {
    // SAFETY: UCX lends us the buffer for the call.
    let local = unsafe { Span::new(buffer, len as usize) };
    status(|| copy(ep, rkey, Direction::Get, local, remote))
}

unsafe extern "C" fn put_bcopy(
    ep: &QueueEp,
    pack: PackCallback,
    argument: *mut c_void,
    remote: u64,
    rkey: Rkey,
) -> isize {
    length(|| {
        // SAFETY: the callback writes at most `MAX_BCOPY` bytes, which each buffer below has.
        let pack_into =
            |buffer: Span| unsafe { pack(buffer.as_ptr().cast(), argument) }.min(MAX_BCOPY);
        // How much the callback writes is not known before it has.
        if let Some(target) = direct(ep, &rkey, remote, MAX_BCOPY, rights::PUT) {
            let len = pack_into(target);
            count_direct(ep, len);
            return Ok(len);
        }
        with_bounce(ep, |buffer| {
            let len = pack_into(buffer);
            copy(ep, rkey, Direction::Put, buffer.part(0, len), remote).map(|()| len)
        })
    })
}

unsafe extern "C" fn get_bcopy(
    ep: &QueueEp,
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
        let unpack_from = |buffer: Span| unsafe { unpack(argument, buffer.as_ptr().cast(), len) };
        if let Some(source) = direct(ep, &rkey, remote, len, rights::GET) {
            unpack_from(source);
            count_direct(ep, len);
            return Ok(());
        }
        with_bounce(ep, |buffer| {
            copy(ep, rkey, Direction::Get, buffer.part(0, len), remote)
                .map(|()| unpack_from(buffer))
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

#[inline(always)]
fn atomic<W: Word>(
    ep: &QueueEp,
    rkey: Rkey,
    remote: u64,
    operation: Operation,
    operand: W,
) -> Result<W, Status> {
    let Some(word) = direct(ep, &rkey, remote, size_of::<W>(), rights::ATOMIC) else {
        return atomic_indirectly(ep, rkey, remote, operation, operand);
    };
    count_direct(ep, size_of::<W>());
    Ok(W::truncated(os::guard::atomic::apply(
        word,
        operation,
        operand.into(),
    )?))
}

#[inline(never)]
fn atomic_indirectly<W: Word>(
    ep: &QueueEp,
    rkey: Rkey,
    remote: u64,
    operation: Operation,
    operand: W,
) -> Result<W, Status> {
    ep.iface().trace_access(&operation, size_of::<W>(), remote);
    let old = ep.iface().state.access.atomic(
        rkey.get()?,
        remote,
        size_of::<W>(),
        operation,
        operand.into(),
    );
    old.map(W::truncated).map_err(|error| ep.status_of(error))
}

extern "C" fn atomic_post<W: Word>(
    ep: &QueueEp,
    opcode: c_uint,
    operand: W,
    remote: u64,
    rkey: Rkey,
) -> Status {
    status(|| atomic(ep, rkey, remote, operation(opcode)?, operand).map(drop))
}

unsafe extern "C" fn atomic_fetch<W: Word>(
    ep: &QueueEp,
    opcode: c_uint,
    operand: W,
    result: *mut W,
    remote: u64,
    rkey: Rkey,
    _: *mut Completion,
) -> Status {
    status(|| {
        let old = atomic(ep, rkey, remote, operation(opcode)?, operand)?;
        // SAFETY: UCX passes a place for the answer.
        unsafe { result.write_unaligned(old) };
        Ok(())
    })
}

unsafe extern "C" fn compare_swap<W: Word>(
    ep: &QueueEp,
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
