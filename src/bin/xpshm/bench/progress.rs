//! Shows on standard error how far the run has got.

use std::io::{IsTerminal, stderr};

const ERASE_LINE: &str = "\r\x1b[K";

pub struct Progress {
    is_terminal: bool,
    case: &'static str,
    done: usize,
    /// Where `done` stands when this case ends.
    case_end: usize,
    total: usize,
}

impl Progress {
    pub fn new(total: usize) -> Self {
        Self {
            is_terminal: stderr().is_terminal(),
            case: "",
            done: 0,
            case_end: 0,
            total,
        }
    }

    /// A log gets one line for each case.
    pub fn begin(&mut self, case: &'static str, steps: usize) {
        (self.case, self.done) = (case, self.case_end);
        self.case_end += steps;
        if !self.is_terminal {
            eprintln!("[{:3}%] {case}", self.percent());
        }
    }

    pub fn show(&self, detail: &str) {
        if self.is_terminal {
            eprint!(
                "{ERASE_LINE}[{:3}%] {}, {detail}",
                self.percent(),
                self.case
            );
        }
    }

    pub fn advance(&mut self) {
        self.done += 1;
    }

    pub fn erase(&self) {
        if self.is_terminal {
            eprint!("{ERASE_LINE}");
        }
    }

    fn percent(&self) -> usize {
        100 * self.done / self.total.max(1)
    }
}
