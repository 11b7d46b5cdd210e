//! How far apart the first two cores are just now. A hypervisor can move them at any time.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::ranks::cpus;

const TRIPS: u32 = 200;
const BURSTS: u32 = 5;
/// The other thread may not get a core at all.
const PATIENCE: Duration = Duration::from_millis(50);
/// A line takes about 35 ns between cores of AMD's that share a cache, and 220 ns between others.
const LONGEST_NEAR_NS: f64 = 85.0;

/// [`line_flight`] before a round, and after it.
pub type Flight = [Option<f64>; 2];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Distance {
    Near,
    Far,
}

impl Distance {
    /// `None` unless both ends of the round agree.
    pub fn of(flight: &Flight) -> Option<Self> {
        match flight.map(|ns| ns.map(|ns| ns > LONGEST_NEAR_NS)) {
            [Some(false), Some(false)] => Some(Self::Near),
            [Some(true), Some(true)] => Some(Self::Far),
            _ => None,
        }
    }
}

#[repr(align(128))]
struct Ball(AtomicU32);

/// The nanoseconds that a store takes to be seen by the other core. `None` without two free cores.
pub fn line_flight() -> Option<f64> {
    cpus::cores().ok().filter(|cores| cores.len() > 1)?;
    let (ball, start) = (Ball(AtomicU32::new(0)), Instant::now());
    let play = |side: u32| {
        cpus::bind(side as usize).ok()?;
        let bursts = (0..BURSTS).map(|burst| {
            let begun = Instant::now();
            for trip in burst * TRIPS..(burst + 1) * TRIPS {
                let mine = 2 * trip + side;
                while !(0..10_000).any(|_| ball.0.load(Acquire) == mine) {
                    (start.elapsed() < PATIENCE).then_some(())?;
                }
                ball.0.store(mine + 1, Release);
            }
            Some(begun.elapsed())
        });
        bursts.collect::<Option<Vec<_>>>()?.into_iter().min()
    };
    let best = std::thread::scope(|scope| {
        scope.spawn(|| play(1));
        scope.spawn(|| play(0)).join().ok()?
    })?;
    Some(best.as_secs_f64() * 1e9 / f64::from(2 * TRIPS))
}
