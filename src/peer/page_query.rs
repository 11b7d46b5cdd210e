//! Asking a process what kind of memory a range of its own is.
//!
//! Reading its `/proc/PID/maps` would need ptrace rights, and hold its address space. So its service
//! thread answers, through shared memory. Nobody owns a place: an asker that is overwritten asks again.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::os::host::random;
use crate::os::pages::{self, Pages};
use crate::shm::layout::layout;
use crate::sync::{Word, fence};

const PLACES: usize = 32;

layout! {
    struct Place: 64 bytes {
        /// The random number of the latest question, and of the one that the answer is to.
        asked: Word,
        answered: Word,
        question: [Word; 2],
        /// The start and end of [`Pages`], and its two flags.
        answer: [Word; 4],
    }

    pub struct PageQueries: (64 * PLACES) bytes {
        places: [Place; PLACES],
    }
}

#[derive(Clone, Copy)]
pub struct Question(u64);

pub enum Reply {
    Answer(Pages),
    NotYet,
    Overwritten,
}

impl PageQueries {
    fn place(&self, question: Question) -> &Place {
        &self.places[question.0 as usize % PLACES]
    }

    pub fn ask(&self, range: &Range<u64>) -> Question {
        let question = Question(random());
        let place = self.place(question);
        place.question[0].store(range.start, Relaxed);
        place.question[1].store(range.end, Relaxed);
        place.asked.store(question.0, Release);
        question
    }

    /// An answer may be about another asker's range, so the caller checks that it holds its own.
    pub fn reply_to(&self, question: Question) -> Reply {
        let place = self.place(question);
        let is_answered = place.answered.load(Acquire) == question.0;
        let [start, end, private, writable] = place.answer.each_ref().map(|it| it.load(Relaxed));
        fence(Acquire);
        if is_answered && place.answered.load(Relaxed) == question.0 {
            Reply::Answer(Pages {
                range: start..end,
                private: private == 1,
                writable: writable == 1,
            })
        } else if place.asked.load(Relaxed) == question.0 {
            Reply::NotYet
        } else {
            Reply::Overwritten
        }
    }

    /// For one thread of the owner at a time.
    pub fn answer_all(&self) {
        for place in &self.places {
            let asked = place.asked.load(Acquire);
            let [start, end] = place.question.each_ref().map(|word| word.load(Relaxed));
            if asked != place.answered.load(Relaxed)
                && let Ok(pages) = pages::describe(start..end)
            {
                place.answered.store(0, Relaxed);
                fence(Release);
                let Range { start, end } = pages.range;
                let answer = [start, end, pages.private.into(), pages.writable.into()];
                (place.answer.iter().zip(answer)).for_each(|(word, it)| word.store(it, Relaxed));
                place.answered.store(asked, Release);
            }
        }
    }
}
