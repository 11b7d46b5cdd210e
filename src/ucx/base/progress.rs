//! `uct_iface_progress`: polling, the endpoints that wait for something, and housekeeping.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::ptr;
use std::rc::{Rc, Weak};
use std::time::Instant;

use super::objects::{Ep, Iface};
use super::pending::Pending;
use super::transport::Transport;
use crate::boundary::enter;
use crate::cpu::tuning::{BEAT_POLLS, TICK};
use crate::os::guard;
use crate::sync::lock;
use crate::ucx::abi::Status;

/// The most turns that each waiting endpoint gets in one call.
const MAX_TURNS: usize = 256;
const MOST_QUICK_POLLS: u32 = BEAT_POLLS / 4;

/// Most calls find nothing, and only look at a word or two.
pub extern "C" fn progress<T: Transport>(iface: &Iface<T>) -> c_uint {
    let quick_polls = iface.quick_polls.get();
    if quick_polls == 0 {
        return poll_thoroughly(iface);
    }
    iface.quick_polls.set(quick_polls - 1);
    if enter(|| iface.state.looks_idle()) {
        0
    } else {
        poll_quickly(iface)
    }
}

#[inline(never)]
extern "C" fn poll_quickly<T: Transport>(iface: &Iface<T>) -> c_uint {
    // A forked child would take its parent's messages, and help from its own old copy of memory.
    if iface.is_inherited() {
        return 0;
    }
    enter(
        #[inline(always)]
        || T::poll_quickly(iface) as c_uint,
    )
}

#[inline(never)]
extern "C" fn poll_thoroughly<T: Transport>(iface: &Iface<T>) -> c_uint {
    if iface.is_inherited() {
        return 0;
    }
    enter(|| {
        let mut count = T::poll(iface);
        if iface.has_waiting.get() {
            count += attend_to_endpoints(iface);
        }
        let quick_polls = match iface.has_waiting.get() {
            true => 0,
            false => iface.state.quick_polls().min(MOST_QUICK_POLLS),
        };
        // Quick polls are counted when they are granted, and taken off again if they were not used.
        let unused = iface.quick_polls.replace(quick_polls);
        iface
            .polls
            .set((iface.polls.get() + 1 + quick_polls).saturating_sub(unused));
        if iface.polls.get() >= BEAT_POLLS {
            iface.polls.set(0);
            iface.state.beat();
            iface.runtime.put_server.serve_if_rung();
            tick_if_due(iface);
        } else if quick_polls == MOST_QUICK_POLLS && count == 0 {
            // A program that polls seldom would take long to reach a beat.
            tick_if_due(iface);
        }
        count as c_uint
    })
}

#[cold]
pub fn tick_if_due<T: Transport>(iface: &Iface<T>) {
    if iface.last_tick.get().elapsed() >= TICK {
        iface.last_tick.set(Instant::now());
        let endpoints = Vec::from_iter(lock(&iface.endpoints).values().filter_map(Weak::upgrade));
        endpoints.iter().for_each(|ep| T::review(ep));
        iface.runtime.tidy();
        iface.state.tick();
        guard::stay_on_top();
    }
}

/// Round robin, so that no endpoint's requests crowd out another's.
#[inline(never)]
fn attend_to_endpoints<T: Transport>(iface: &Iface<T>) -> usize {
    let (mut count, call) = (0, iface.attendances.get().wrapping_add(1));
    iface.attendances.set(call);
    for _ in 0..MAX_TURNS {
        let (before, turn) = (count, iface.waiting.borrow().len());
        for _ in 0..turn {
            let Some(ep) = iface.waiting.borrow().front().cloned() else {
                break;
            };
            // It stays listed meanwhile: a flush from one of its callbacks must find it.
            iface.waiting.borrow_mut().rotate_left(1);
            count += attend(&ep, call);
            let has_work = ep.has_failure_to_report() || runs_requests(&ep) || T::is_busy(&ep);
            ep.enlisted.set(has_work && !ep.destroyed.get());
            if !ep.enlisted.get() {
                let mut waiting = iface.waiting.borrow_mut();
                let place = waiting.iter().rposition(|other| Rc::ptr_eq(other, &ep));
                place.and_then(|place| waiting.remove(place));
            }
        }
        let has_failure = || (iface.waiting.borrow().iter()).any(|ep| ep.has_failure_to_report());
        if count == before || iface.state.is_poll_due() && !has_failure() {
            break;
        }
    }
    iface.has_waiting.set(!iface.waiting.borrow().is_empty());
    count
}

/// One turn: completions, then a failure or one pending request. Returns how much was done.
fn attend<T: Transport>(ep: &Ep<T>, call: u32) -> usize {
    let completed = if ep.destroyed.get() {
        0
    } else {
        T::advance(ep)
    };
    if ep.destroyed.get() || holds_back_failure(ep, call) {
        return completed;
    }
    if ep.awaits_purge() {
        run_each_request(ep);
    }
    if ep.is_working().is_err() && !ep.failure_reported.replace(true) {
        let iface = ep.iface();
        iface.runtime.put_server.wait_for_chunk();
        let report = iface.plugin.libuct.imports.uct_iface_handle_ep_err;
        // SAFETY: both are open.
        unsafe {
            report(
                iface.as_ptr(),
                ptr::from_ref(ep).cast_mut().cast(),
                ep.failure.get(),
            )
        };
        return completed + 1;
    }
    let ran = runs_requests(ep) && run_request(ep);
    // A failure that this has found gets its turn in the same call.
    completed + usize::from(ran || ep.has_failure_to_report())
}

/// A failure on any of UCP's lanes makes it purge them all. The one with messages has requests to end
/// first, so the others report theirs one `progress` later.
fn holds_back_failure<T: Transport>(ep: &Ep<T>, call: u32) -> bool {
    !T::HAS_MESSAGES
        && ep.has_failure_to_report()
        && (ep.failure_seen_in.replace(Some(call))).is_none_or(|seen_in| seen_in == call)
}

/// After a failure, an error handler purges the requests. Without one they are run, to fail.
fn runs_requests<T: Transport>(ep: &Ep<T>) -> bool {
    !ep.pending.is_empty() && (ep.is_working().is_ok() || !ep.iface().has_error_handler())
}

/// Before a purge, ends those that [UCP cannot purge](crate::ucx::quirks::UNPURGEABLE). The rest are refused.
#[cold]
fn run_each_request<T: Transport>(ep: &Ep<T>) {
    let refused = Pending::new();
    while let Some(request) = ep.pending.pop() {
        match request.run() {
            Ok(()) => {}
            Err((request, Status::INPROGRESS)) => ep.pending.push_front(request),
            Err((request, _)) => refused.push_back(request),
        }
    }
    while let Some(request) = refused.pop() {
        ep.pending.push_back(request);
    }
}

fn run_request<T: Transport>(ep: &Ep<T>) -> bool {
    if ep.dispatching.get() || ep.is_working().is_ok() && !T::has_room(ep) {
        return false;
    }
    let Some(request) = ep.pending.pop() else {
        return false;
    };
    ep.dispatching.set(true);
    let outcome = request.run();
    ep.dispatching.set(false);
    let Err((request, status)) = outcome else {
        return true;
    };
    T::park(ep, request).is_none_or(|request| {
        ep.pending.push_front(request);
        status == Status::INPROGRESS
    })
}

/// Nobody wakes us when a queue has room again, so pending requests keep us polling.
pub fn lets_us_sleep<T: Transport>(ep: &Ep<T>) -> bool {
    ep.destroyed.get()
        || !ep.has_failure_to_report() && !runs_requests(ep) && T::arm_completions(ep)
}
