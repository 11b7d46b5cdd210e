//! Long bursts of messages, which touch the memory that a transport keeps for streams.

use std::time::Duration;

use anyhow::Result;

use super::pattern;

pub const MESSAGES: usize = 64;
/// UCX sends the first at once, and the second by rendezvous.
const SIZES: [usize; 2] = [4 << 10, 32 << 10];
const NEIGHBOURS: usize = 4;
const REPEATS: usize = 3;
/// Ranks poll for this long afterwards, as the plugin gives memory back only a few times a second.
pub const LULL: Duration = Duration::from_millis(500);

/// A rank sends [`MESSAGES`] copies of `message` at once, and meanwhile takes as many one by one.
pub struct Burst {
    pub to: usize,
    pub from: usize,
    pub message: Vec<u8>,
}

impl Burst {
    /// Also clears the inbox, so that the next message must fill it again.
    pub fn check(&self, inbox: &mut [u8]) -> Result<()> {
        pattern::check(inbox, self.from as u64)?;
        inbox.fill(0);
        Ok(())
    }
}

/// One rank's part, in order.
pub fn of_rank(rank: usize, ranks: usize) -> impl Iterator<Item = Burst> {
    let steps = (0..REPEATS).flat_map(move |_| (1..ranks).take(NEIGHBOURS));
    steps.flat_map(move |step| {
        SIZES.map(|bytes| {
            let mut message = vec![0; bytes];
            pattern::fill(&mut message, rank as u64);
            Burst {
                to: (rank + step) % ranks,
                from: (rank + ranks - step) % ranks,
                message,
            }
        })
    })
}

/// What the whole job sends.
pub fn bytes(ranks: usize) -> usize {
    let one_of_each: usize = of_rank(0, ranks).map(|burst| burst.message.len()).sum();
    ranks * MESSAGES * one_of_each
}
