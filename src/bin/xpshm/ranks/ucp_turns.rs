//! The operations that two UCP ranks time, all on memory that UCP allocated.

use anyhow::{Result, bail, ensure};

use super::link::{Timing, Turn};
use super::pattern;
use super::ucp::{Allocation, Context, Endpoint, RemoteMemory};

const DATA: u64 = 1 << 40;
const CONTROL: u64 = DATA + 1;
const LONGEST_KEY: usize = 1024;

pub struct Pair {
    context: Context,
    /// Between the first workers of the two ranks.
    partner: Endpoint,
    /// On rank 0, to each of the job's other workers. On rank 1, from each of its own to rank 0.
    endpoints: Vec<Endpoint>,
    rank: u64,
    turns: u64,
    buffers: Option<Buffers>,
}

struct Buffers {
    partners_inbox: RemoteMemory,
    outbox: Allocation,
    inbox: Allocation,
    bytes: usize,
}

impl Pair {
    pub fn new(context: Context, endpoints: Vec<Endpoint>, rank: usize) -> Self {
        Self {
            context,
            partner: endpoints[0],
            endpoints,
            rank: rank as u64,
            turns: 0,
            buffers: None,
        }
    }

    pub fn take_turn(&mut self, turn: &Turn) -> Result<Timing> {
        if turn.operation == "poll" {
            return self.poll(turn);
        }
        let mut buffers = match self.buffers.take() {
            Some(buffers) if buffers.bytes == turn.bytes => buffers,
            old => self.replace(old, turn.bytes)?,
        };
        self.turns += 1;
        let timing = match turn.operation.as_str() {
            "pingpong" => self.pingpong(turn, &mut buffers),
            "pingpong-in-turn" => self.in_turn(turn, &mut buffers, true),
            "stream-in-turn" => self.in_turn(turn, &mut buffers, false),
            "put" => self.put(turn, &mut buffers),
            "get" => self.get(turn, &mut buffers),
            "fetch-add" => self.fetch_add(turn, &mut buffers),
            other => bail!("unknown operation `{other}`"),
        };
        self.buffers = Some(buffers);
        timing
    }

    fn replace(&self, old: Option<Buffers>, bytes: usize) -> Result<Buffers> {
        if let Some(old) = old {
            // Both keys go before either allocation.
            drop(old.partners_inbox);
            self.meet()?;
        }
        let outbox = Allocation::new(self.context, bytes)?;
        let inbox = Allocation::new(self.context, bytes)?;
        let mut key = [0; LONGEST_KEY];
        self.swap(&inbox.key()?, &mut key)?;
        Ok(Buffers {
            partners_inbox: RemoteMemory::new(self.partner, &key)?,
            outbox,
            inbox,
            bytes,
        })
    }

    /// Rank 0 speaks first.
    fn swap_on(&self, tag: u64, outgoing: &[u8], incoming: &mut [u8]) -> Result<()> {
        if self.rank == 0 {
            self.partner.send(tag, outgoing)?;
            self.partner.worker.receive(tag, incoming)
        } else {
            self.partner.worker.receive(tag, incoming)?;
            self.partner.send(tag, outgoing)
        }
    }

    fn swap(&self, outgoing: &[u8], incoming: &mut [u8]) -> Result<()> {
        self.swap_on(CONTROL, outgoing, incoming)
    }

    /// A barrier, in which a waiting rank progresses.
    fn meet(&self) -> Result<()> {
        self.swap(&[0], &mut [0])
    }

    fn seed(&self, rank: u64) -> u64 {
        2 * self.turns + rank
    }

    fn poll(&self, turn: &Turn) -> Result<Timing> {
        self.time_on_rank_0(turn, 0, || {
            self.partner.worker.progress();
            Ok(())
        })
    }

    fn pingpong(&self, turn: &Turn, buffers: &mut Buffers) -> Result<Timing> {
        let (outbox, inbox) = (buffers.outbox.bytes(), buffers.inbox.bytes());
        pattern::fill(outbox, self.seed(self.rank));
        let seconds = turn.time(|n| (0..n).try_for_each(|_| self.swap_on(DATA, outbox, inbox)))?;
        self.meet()?;
        pattern::check(inbox, self.seed(1 - self.rank))?;
        Ok(Timing {
            seconds,
            messages: 2 * turn.iterations,
            payload: (turn.warm_up() + turn.iterations) * turn.bytes,
        })
    }

    /// Each of rank 1's workers in turn sends rank 0 one message, and may wait for a reply.
    fn in_turn(&self, turn: &Turn, buffers: &mut Buffers, replies: bool) -> Result<Timing> {
        let (outbox, inbox) = (buffers.outbox.bytes(), buffers.inbox.bytes());
        pattern::fill(outbox, self.seed(self.rank));
        let (sends, receives) = (replies || self.rank == 1, replies || self.rank == 0);
        let mut endpoints = self.endpoints.iter().cycle();
        let seconds = turn.time(|count| {
            for endpoint in endpoints.by_ref().take(count) {
                if self.rank == 1 {
                    endpoint.send(DATA, outbox)?;
                }
                if receives {
                    endpoint.worker.receive(DATA, inbox)?;
                }
                if sends && self.rank == 0 {
                    endpoint.send(DATA, outbox)?;
                }
            }
            // Otherwise the senders would run ahead of the receiver's clock.
            self.meet()
        })?;
        if receives {
            pattern::check(inbox, self.seed(1 - self.rank))?;
        }
        Ok(Timing {
            seconds,
            messages: (1 + usize::from(replies)) * turn.iterations,
            payload: usize::from(sends) * (turn.warm_up() + turn.iterations) * turn.bytes,
        })
    }

    fn put(&self, turn: &Turn, buffers: &mut Buffers) -> Result<Timing> {
        let outbox = buffers.outbox.bytes();
        pattern::fill(outbox, self.seed(0));
        let timing =
            self.time_on_rank_0(turn, turn.bytes, || buffers.partners_inbox.put(outbox))?;
        if self.rank == 1 {
            pattern::check(buffers.inbox.bytes(), self.seed(0))?;
        }
        Ok(timing)
    }

    fn get(&self, turn: &Turn, buffers: &mut Buffers) -> Result<Timing> {
        if self.rank == 1 {
            pattern::fill(buffers.inbox.bytes(), self.seed(1));
        }
        let local = buffers.outbox.bytes();
        let timing = self.time_on_rank_0(turn, turn.bytes, || buffers.partners_inbox.get(local))?;
        if self.rank == 0 {
            pattern::check(local, self.seed(1))?;
        }
        Ok(timing)
    }

    fn fetch_add(&self, turn: &Turn, buffers: &mut Buffers) -> Result<Timing> {
        ensure!(turn.bytes == 8, "atomics are timed on 8 bytes");
        buffers.inbox.bytes().fill(0);
        let mut expected = 0;
        self.time_on_rank_0(turn, 0, || {
            let found = buffers.partners_inbox.fetch_and_increment()?;
            ensure!(found == expected, "an atomic fetched a wrong value");
            expected += 1;
            Ok(())
        })
    }

    /// Meanwhile rank 1 progresses, as a target inside an MPI call would.
    fn time_on_rank_0(
        &self,
        turn: &Turn,
        bytes: usize,
        mut operation: impl FnMut() -> Result<()>,
    ) -> Result<Timing> {
        self.meet()?;
        let timing = match self.rank {
            0 => Timing {
                seconds: turn.time(|n| (0..n).try_for_each(|_| operation()))?,
                messages: turn.iterations,
                payload: (turn.warm_up() + turn.iterations) * bytes,
            },
            _ => Timing::default(),
        };
        self.meet()?;
        Ok(timing)
    }
}
