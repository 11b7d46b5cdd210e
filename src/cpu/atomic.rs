//! Guarded atomic operations.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::error::{Error, Result};
use crate::span::SpanMut;

/// What is done to the word.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Add,
    And,
    Or,
    Xor,
    Swap,
    CompareSwap { expected: u64 },
}

#[repr(C)]
struct Outcome {
    faulted: usize,
    old: u64,
}

unsafe extern "C" {
    fn xpshm_add32(word: *mut u8, operand: u64, unused: u64) -> Outcome;
    fn xpshm_add64(word: *mut u8, operand: u64, unused: u64) -> Outcome;
    fn xpshm_swap32(word: *mut u8, operand: u64, unused: u64) -> Outcome;
    fn xpshm_swap64(word: *mut u8, operand: u64, unused: u64) -> Outcome;
    fn xpshm_compare_swap32(word: *mut u8, operand: u64, expected: u64) -> Outcome;
    fn xpshm_compare_swap64(word: *mut u8, operand: u64, expected: u64) -> Outcome;
}

type Routine = unsafe extern "C" fn(*mut u8, u64, u64) -> Outcome;

/// Applies `operation` to an aligned word of 4 or 8 bytes, and returns its old value.
#[inline(always)]
pub fn apply(word: SpanMut, operation: Operation, operand: u64) -> Result<u64> {
    let [add, swap, compare_swap]: [Routine; 3] = match word.len() {
        4 if word.address().is_multiple_of(4) => [xpshm_add32, xpshm_swap32, xpshm_compare_swap32],
        8 if word.address().is_multiple_of(8) => [xpshm_add64, xpshm_swap64, xpshm_compare_swap64],
        _ => {
            return Err(Error::Invalid(
                "an atomic operation needs an aligned address",
            ));
        }
    };
    let run = |routine: Routine, operand, expected| {
        // SAFETY: the span may be written, and the routine is for its width.
        let outcome = unsafe { routine(word.as_ptr(), operand, expected) };
        if outcome.faulted == 0 {
            Ok(outcome.old)
        } else {
            Err(Error::Fault)
        }
    };
    let combine: fn(u64, u64) -> u64 = match operation {
        Operation::Add => return run(add, operand, 0),
        Operation::Swap => return run(swap, operand, 0),
        Operation::CompareSwap { expected } => return run(compare_swap, operand, expected),
        Operation::And => |a, b| a & b,
        Operation::Or => |a, b| a | b,
        Operation::Xor => |a, b| a ^ b,
    };
    let mut bytes = [0; 8];
    super::copy::try_copy(SpanMut::of(&mut bytes[..word.len()]), *word)?;
    let mut expected = u64::from_le_bytes(bytes);
    loop {
        let old = run(compare_swap, combine(expected, operand), expected)?;
        if old == expected {
            return Ok(old);
        }
        expected = old;
    }
}

/// As [`apply`], with no call. `None` unless the word is aligned.
///
/// # Safety
/// The word is mapped, may be written, and is only ever used as an atomic or by guarded copies.
#[inline(always)]
pub unsafe fn apply_unguarded(word: SpanMut, operation: Operation, operand: u64) -> Option<u64> {
    macro_rules! apply_as {
        ($atomic:ty, $integer:ty) => {{
            // SAFETY: by the contract, and it is aligned.
            let word = unsafe { <$atomic>::from_ptr(word.as_ptr().cast()) };
            let operand = operand as $integer;
            Some(u64::from(match operation {
                Operation::Add => word.fetch_add(operand, SeqCst),
                Operation::And => word.fetch_and(operand, SeqCst),
                Operation::Or => word.fetch_or(operand, SeqCst),
                Operation::Xor => word.fetch_xor(operand, SeqCst),
                Operation::Swap => word.swap(operand, SeqCst),
                Operation::CompareSwap { expected } => word
                    .compare_exchange(expected as $integer, operand, SeqCst, SeqCst)
                    .unwrap_or_else(|old| old),
            }))
        }};
    }
    match word.len() {
        4 if word.address().is_multiple_of(4) => apply_as!(AtomicU32, u32),
        8 if word.address().is_multiple_of(8) => apply_as!(AtomicU64, u64),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn every_operation_changes_its_word_alone() {
        let mut random = fastrand::Rng::with_seed(1);
        for (width, mask) in [(4, u64::from(u32::MAX)), (8, u64::MAX)] {
            let (before, operand) = (random.u64(..), random.u64(..) & mask);
            let old = before & mask;
            for (operation, new) in [
                (Operation::Add, old.wrapping_add(operand)),
                (Operation::And, old & operand),
                (Operation::Or, old | operand),
                (Operation::Xor, old ^ operand),
                (Operation::Swap, operand),
                (Operation::CompareSwap { expected: old }, operand),
                (Operation::CompareSwap { expected: old ^ 1 }, old),
            ] {
                // SAFETY: it is given a local variable.
                let unguarded =
                    |word: SpanMut| unsafe { apply_unguarded(word, operation, operand) };
                let guarded = |word: SpanMut| apply(word, operation, operand).ok();
                for apply in [&guarded as &dyn Fn(SpanMut) -> _, &unguarded] {
                    let mut word = before;
                    assert_eq!(
                        apply(SpanMut::of(word.as_mut_bytes()).part(0, width)),
                        Some(old)
                    );
                    assert_eq!(
                        word,
                        before & !mask | new & mask,
                        "{operation:?} on {width} bytes"
                    );
                }
            }
        }
    }

    #[test]
    fn a_bad_address_is_an_error() {
        let _cover = crate::os::guard::Cover::enter();
        // SAFETY: the first page is never mapped.
        let unmapped = unsafe { SpanMut::new(std::ptr::without_provenance_mut(64), 16) };
        for operation in [Operation::Add, Operation::Xor, Operation::Swap] {
            assert_eq!(apply(unmapped.part(0, 8), operation, 1), Err(Error::Fault));
        }
        assert!(matches!(
            apply(unmapped.part(4, 8), Operation::Add, 1),
            Err(Error::Invalid(_))
        ));
    }
}
