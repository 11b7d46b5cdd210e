//! What is done only for speed. Nothing here can lose, repeat or reorder a message: it prefetches,
//! pre-writes [space that is free](super::fastbox::FreeSpace), and picks among choices that are all right.
//!
//! A message costs two trips of a cache line: the sender takes it from the polling receiver, and the
//! receiver takes it back. Most of this hides the first trip.

mod burst;
mod distance;
pub mod huge_ring;
pub mod leasing;
pub mod lines;
mod poll_delay;
pub mod polling;
pub mod prefetch;
pub mod prewrite;
pub mod rota;
pub mod traffic;
