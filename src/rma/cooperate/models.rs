//! loom's models of the cooperative claim. Each unit of the buffer is a loom cell, so loom reports
//! two copies of one unit, and a copy that the initiator's completion does not follow.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use super::claim::{self, Front, Next, Step};
use crate::sync::Word;

const UNITS: u32 = 4;

struct Job {
    word: Word,
    copies: [UnsafeCell<u32>; UNITS as usize],
}

impl Job {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            word: Word::new(0),
            copies: Default::default(),
        })
    }

    fn touch(&self, chunk: Range<u32>, copies: u32) {
        // SAFETY: loom checks the access.
        chunk.for_each(|unit| {
            self.copies[unit as usize].with_mut(|count| unsafe { *count += copies })
        });
    }

    /// Posts a job, and copies until only the helper's chunk is left.
    fn start(&self) -> (Front, bool) {
        let mut front = Front::post(&self.word, 1, UNITS);
        self.touch(0..1, 1);
        let done = self.advance(&mut front);
        (front, done)
    }

    fn advance(&self, front: &mut Front) -> bool {
        loop {
            match front.step(&self.word, |_, _| 1) {
                Step::Copy(chunk) => self.touch(chunk, 1),
                Step::Wait => return false,
                Step::Done { .. } => return true,
                Step::Lost => panic!("lost"),
            }
        }
    }

    /// Copies `able` chunks, and fails in the next. Returns whether it wakes the initiator.
    fn help(&self, able: usize) -> bool {
        let Some(mut chunk) = claim::take_back(&self.word, |_| 1) else {
            return false;
        };
        for _ in 0..able {
            self.touch(chunk, 1);
            match claim::finish(&self.word, |_| 1) {
                Next::Copy(next) => chunk = next,
                Next::Leave { must_wake } => return must_wake,
            }
        }
        self.touch(chunk.clone(), 0);
        claim::hand_back(&self.word, &chunk)
    }

    fn assert_copied(&self, times: u32) {
        // SAFETY: loom checks the access.
        self.copies
            .iter()
            .for_each(|unit| assert_eq!(unit.with_mut(|count| unsafe { *count }), times));
    }
}

#[test]
fn loom_each_unit_is_copied_once_and_a_sleeping_initiator_is_woken() {
    for able in [0, 1, usize::MAX] {
        loom::model(move || {
            let job = Job::new();
            let helper = Arc::clone(&job);
            let helper = thread::spawn(move || helper.help(able));
            let (mut front, done) = job.start();
            if done {
                job.assert_copied(1);
            }
            let sleeps = !done && front.request_wake(&job.word);
            assert!(helper.join().unwrap() || !sleeps, "the wake-up was lost");
            assert!(job.advance(&mut front));
            job.assert_copied(1);
        });
    }
}

#[test]
fn loom_a_late_helper_may_land_in_the_next_job() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(|| {
        let job = Job::new();
        let helper = Arc::clone(&job);
        let helper = thread::spawn(move || helper.help(usize::MAX));
        for times in 1..=2 {
            let (mut front, mut done) = job.start();
            while !done {
                thread::yield_now();
                done = job.advance(&mut front);
            }
            job.assert_copied(times);
        }
        helper.join().unwrap();
    });
}

#[test]
fn loom_an_initiator_that_leaves_all_to_the_helper_is_woken() {
    for able in [0, 1, usize::MAX] {
        loom::model(move || {
            let job = Job::new();
            let mut front = Front::post(&job.word, 0, UNITS);
            let helper = Arc::clone(&job);
            let helper = thread::spawn(move || helper.help(able));
            let sleeps = claim::request_wake_at_end(&job.word);
            if !sleeps {
                assert!(job.advance(&mut front));
            }
            assert!(helper.join().unwrap() || !sleeps, "the wake-up was lost");
            assert!(!claim::is_open_to_help(&job.word) && job.advance(&mut front));
            job.assert_copied(1);
        });
    }
}
