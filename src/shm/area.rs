//! The shared words that the lock-free protocols run on.
//!
//! Under `--cfg loom` they are loom's, so the models check the code that ships.

#[cfg(loom)]
pub use model::{Area, AtomicU64, Records, fence};
#[cfg(not(loom))]
pub use {
    crate::shm::mapping::Records,
    shared::Area,
    std::sync::atomic::{AtomicU64, fence},
};

pub use crate::cpu::copy::CACHE_LINE;

/// Words that different processes write are this far apart, as CPUs fetch lines in pairs.
pub const APART: usize = 2 * CACHE_LINE;

#[cfg(not(loom))]
mod shared {
    use crate::shm::mapping::Mapping;

    pub struct Area(Mapping);

    impl From<Mapping> for Area {
        fn from(mapping: Mapping) -> Self {
            Self(mapping)
        }
    }

    impl std::ops::Deref for Area {
        type Target = Mapping;

        #[inline(always)]
        fn deref(&self) -> &Mapping {
            &self.0
        }
    }
}

#[cfg(loom)]
mod model {
    use std::sync::Arc;

    pub use loom::sync::atomic::{AtomicU64, fence};

    use crate::shm::mapping::Mapping;
    use crate::span::Span;

    /// Real memory for payloads, and a loom atomic in place of each word.
    #[derive(Clone)]
    pub struct Area(Arc<(Mapping, Vec<AtomicU64>)>);

    impl From<Mapping> for Area {
        fn from(mapping: Mapping) -> Self {
            let words = (0..mapping.span().len() / 8)
                .map(|_| AtomicU64::new(0))
                .collect();
            Self(Arc::new((mapping, words)))
        }
    }

    #[derive(Clone, Copy)]
    pub struct Records<'a> {
        area: &'a Area,
        start: usize,
    }

    impl<'a> Records<'a> {
        pub fn at(self, offset: usize, len: usize) -> (&'a AtomicU64, Span<'a>) {
            self.area.record(self.start + offset, len)
        }
    }

    impl Area {
        pub fn word(&self, offset: usize) -> &AtomicU64 {
            &self.0.1[offset / 8]
        }

        pub fn record(&self, offset: usize, len: usize) -> (&AtomicU64, Span<'_>) {
            (self.word(offset), self.span().part(offset + 8, len))
        }

        pub fn records(&self, start: usize, _len: usize) -> Records<'_> {
            Records { area: self, start }
        }

        pub fn take_over(&self, lines: Span) {
            self.0.0.take_over(lines);
        }

        pub fn pull(&self, lines: Span) {
            self.0.0.pull(lines);
        }

        pub fn span(&self) -> Span<'_> {
            self.0.0.span()
        }
    }
}
