//! How a receiver goes to sleep without missing a message.
//!
//! The mailbox's sleep word counts the receiver's arm epochs, and is odd while it may be asleep. The
//! receiver writes the word and then looks for messages. A sender publishes and then reads the word. With
//! a fence in between on each side, one sees the other, and each sender wakes it once for each epoch.
//!
//! A receiver that only polls sets the word to 0, and senders then skip their fence. Before it sleeps
//! again it makes up for that with `membarrier`. Where that call is denied, senders keep their fence.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use crate::cpu::tuning::UNFENCED_AFTER_BEATS;
use crate::os::membarrier;
use crate::sync::{Word, fence};

/// The receiver's side.
pub struct Sleeper {
    /// The last value given to the word, other than 0.
    epoch: Cell<u64>,
    /// Whether a message has been handled in this epoch.
    pub has_heard: Cell<bool>,
    /// Beats until senders may skip their fence; `None` once they do, or if they never may.
    fenced_for: Cell<Option<u16>>,
    /// What that starts from after a sleep.
    patience: Cell<u16>,
    can_make_up: Cell<bool>,
}

impl Sleeper {
    pub fn new(word: &Word) -> Self {
        word.store(2, Relaxed);
        Self {
            epoch: Cell::new(2),
            has_heard: Cell::new(false),
            fenced_for: Cell::new(Some(UNFENCED_AFTER_BEATS[0])),
            patience: Cell::new(UNFENCED_AFTER_BEATS[0]),
            can_make_up: Cell::new(true),
        }
    }

    /// Begins an epoch. The caller looks for messages afterwards.
    pub fn arm(&self, word: &Word) {
        self.epoch.set((self.epoch.get() + 1) | 1);
        self.has_heard.set(false);
        let were_fenced = word.swap(self.epoch.get(), Relaxed) != 0;
        fence(SeqCst);
        if !were_fenced && !membarrier::fence_all() {
            // The program has since denied the call. Every CPU passes a fence at its next timer tick.
            self.can_make_up.set(false);
            std::thread::sleep(Duration::from_millis(20));
        }
        // UCP arms each interface when it starts, which says nothing of whether the program sleeps.
        if !were_fenced {
            (self.patience).set((4 * self.patience.get()).min(UNFENCED_AFTER_BEATS[1]));
        }
        (self.fenced_for).set(self.can_make_up.get().then_some(self.patience.get()));
    }

    /// Call it now and then while polling. It ends an epoch in which messages were handled, and then
    /// returns true: the caller must wake whoever may still be asleep, as those senders may not have.
    pub fn beat(&self, word: &Word) -> bool {
        let is_armed = self.epoch.get() % 2 == 1;
        match self.fenced_for.get() {
            _ if is_armed => {}
            Some(0) if membarrier::is_registered() => {
                word.store(0, Relaxed);
                self.fenced_for.set(None);
            }
            beats => self
                .fenced_for
                .set(beats.map(|beats| beats.saturating_sub(1))),
        }
        let ends_epoch = is_armed && self.has_heard.get();
        if ends_epoch {
            self.epoch.set(self.epoch.get() + 1);
            word.store(self.epoch.get(), Relaxed);
        }
        ends_epoch
    }
}

/// A sender's side. Each wakes the receiver for itself, so one that dies here delays nobody.
pub struct Waker {
    /// Not 0 until the receiver's `membarrier` is known to reach this process.
    must_fence: Cell<u64>,
    last_woken: Cell<u64>,
}

impl Waker {
    pub fn new() -> Self {
        Self {
            must_fence: Cell::new(1),
            last_woken: Cell::new(0),
        }
    }

    /// After publishing a message: whether [`Self::sees_new_epoch`] must be asked.
    #[inline(always)]
    pub fn may_sleep(&self, word: &Word) -> bool {
        compiler_fence(SeqCst);
        word.load(Relaxed) | self.must_fence.get() != 0
    }

    #[inline(never)]
    pub fn sees_new_epoch(&self, word: &Word) -> bool {
        if self.must_fence.get() != 0 && membarrier::is_registered() {
            self.must_fence.set(0);
        }
        fence(SeqCst);
        let epoch = word.load(Relaxed);
        epoch % 2 == 1 && self.last_woken.replace(epoch) != epoch
    }
}
