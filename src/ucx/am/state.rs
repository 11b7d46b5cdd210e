//! An interface's state, and each endpoint's connection to its peer's mailbox.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::descriptors::Descriptors;
use super::held::Held;
use super::sizes;
use crate::am::{Connect, Contents, Full, Preparation, Receiver, SendParams, Sender};
use crate::cpu::tuning::{self, PREWRITE_WAIT_POLLS, STARVED_REFUSALS};
use crate::error::{Error, Result};
use crate::peer::mailboxes::MappedMailbox;
use crate::peer::remote::Peer;
use crate::peer::wire::Address;
use crate::report::counters::{Counter, Counters};
use crate::rma::access::Access;
use crate::rma::staging::Offered;
use crate::shm::arena::Block;
use crate::ucx::abi::Status;
use crate::ucx::base::objects::{Ep, State};
use crate::ucx::quirks;

/// Beside an active message's id: its handler may want to keep it.
pub const BUFFERED: u8 = 1 << 7;
/// Beside an active message's id: its first 8 bytes are the number of a ticket.
pub const TICKETED: u8 = 1 << 6;
/// A shortage that keeps us from connecting for longer than this ends the endpoint.
const LONGEST_SHORTAGE: Duration = Duration::from_secs(5);

#[repr(C)]
pub struct Am {
    pub(super) receiver: Receiver,
    pub(super) access: Access,
    pub(super) descriptors: Descriptors,
    /// Private memory, for callbacks that are not to be given the shared. Untouched until it is needed.
    pub(super) scratch: Cell<Vec<u8>>,
    /// The endpoint whose ring is made ready for its next message, after some idle polls.
    pub(super) to_prepare: Cell<Option<Rc<Ep<Self>>>>,
    pub(super) idle_polls_to_prepare: Cell<u8>,
    /// The ids and callbacks of its messages are UCP's, and no other user's of UCT.
    pub(super) belongs_to_ucp: bool,
    /// How many more widened fragments may be sent before the next poll.
    pub(super) fragments_until_poll: Cell<u32>,
    pub(super) address: Address,
    pub(super) block: Block,
}

#[derive(Default)]
#[repr(C)]
pub struct EpState {
    /// Empty while the peer does not answer, or we are short of something.
    pub(super) connection: OnceCell<Connection>,
    pub(super) held: Held,
    /// How many more buffered messages are expected to be long.
    pub(super) likely_long_packs: Cell<u8>,
    pub(super) fragments: sizes::Fragments,
    pub(super) offered: Offered,
    refusals: Cell<u32>,
    short_since: OnceCell<Instant>,
}

impl State for Am {
    type EpState = EpState;
}

#[repr(C)]
pub struct Connection {
    /// The interface's, which a short message then need not visit.
    pub counters: Arc<Counters>,
    pub sender: Sender,
    pub peer: Arc<Peer>,
    /// Until the receiver has gone.
    mailbox: Cell<Option<Arc<MappedMailbox>>>,
}

impl Connection {
    pub fn open(access: &Access, address: Address) -> Result<Self> {
        let context = &access.context;
        let peer = context.directory.find(address.process)?;
        let connect = Connect {
            serial: address.serial,
            us: peer.us,
            own_token: context.local.id.token,
            distant: context.local.settings.distant,
            writing: tuning::Writing::of_processor(),
        };
        let mailbox = peer.map_mailbox(address)?;
        Ok(Self {
            counters: Arc::clone(&access.counters),
            sender: Sender::new(&mailbox.0, connect)?,
            peer,
            mailbox: Cell::new(Some(mailbox)),
        })
    }

    /// Once the receiver has gone: keeps nothing of its memory.
    pub fn let_go(&self) {
        self.sender.forget_last();
        self.mailbox.take();
    }

    pub fn is_open(&self) -> bool {
        self.peer.is_alive() && self.sender.is_open()
    }
}

impl Ep<Am> {
    #[inline(always)]
    pub(super) fn connection(&self) -> Option<&Connection> {
        self.state.connection.get().or_else(|| self.connect_late())
    }

    #[cold]
    fn connect_late(&self) -> Option<&Connection> {
        let iface = self.iface();
        let short_for = || self.state.short_since.get_or_init(Instant::now).elapsed();
        match Connection::open(&iface.state.access, self.address) {
            Ok(connection) => return Some(self.state.connection.get_or_init(|| connection)),
            Err(Error::NoAnswer) => {}
            Err(error) if error.may_pass() && short_for() < LONGEST_SHORTAGE => {}
            Err(error @ Error::System(..)) if self.is_working().is_ok() => {
                iface.plugin.libuct.report(&error);
                self.fail(error);
            }
            Err(_) => self.fail(Error::PeerGone),
        }
        None
    }

    /// The connection, if nothing stands between a short message and the mailbox.
    #[inline(always)]
    pub(super) fn clear_way(&self) -> Option<&Connection> {
        (self.state.connection.get()).filter(|_| self.is_unhindered() && !self.traces())
    }

    /// Whether the bound on floods has a say in a buffered message.
    #[inline(always)]
    pub(super) fn is_held_back(&self, connection: &Connection) -> bool {
        connection.sender.is_congested() || self.state.held.has_gate.get()
    }

    #[inline(always)]
    pub(super) fn send_over(
        &self,
        connection: &Connection,
        params: SendParams,
        contents: impl Contents,
    ) -> std::result::Result<usize, Status> {
        let traffic = &self.iface().state.receiver.traffic;
        let sent = (connection.sender.send(traffic, params, contents))
            .map_err(|Full| self.note_refusal(connection))?;
        let (state, id) = (&self.iface().state, params.am_id & !(BUFFERED | TICKETED));
        let (counters, len) = (&connection.counters, sent.len);
        match id {
            quirks::EAGER_ONLY => sizes::count(counters, quirks::EAGER_ONLY, len),
            quirks::EAGER_MIDDLE | quirks::RENDEZVOUS_DATA => counters.add(Counter::Queue, len),
            _ => state.note_other_message(id, len),
        }
        if sent.non_temporal {
            counters.add(Counter::Uncached, len);
        }
        if sent.may_sleep {
            self.wake_if_asleep(connection);
        }
        if sent.worth_preparing {
            self.prepare_when_idle();
        }
        Ok(sent.len)
    }

    #[inline(never)]
    pub(super) fn wake_if_asleep(&self, connection: &Connection) {
        if connection.sender.must_wake() {
            connection.peer.wake(self.address.offset);
        }
    }

    #[inline(never)]
    fn prepare_when_idle(&self) {
        let state = &self.iface().state;
        state.to_prepare.set(Some(self.shared()));
        state.idle_polls_to_prepare.set(1);
        self.iface().end_quick_polls();
    }

    /// A full queue is where a dead receiver would hang us, and where dead senders would.
    #[inline(never)]
    pub(super) fn note_refusal(&self, connection: &Connection) -> Status {
        if !connection.is_open() {
            self.fail(Error::PeerGone);
        }
        let refusals = &self.state.refusals;
        refusals.set(refusals.get().wrapping_add(1));
        if refusals.get().is_multiple_of(STARVED_REFUSALS) {
            connection.sender.report_starvation();
            self.wake_if_asleep(connection);
        }
        Status::NO_RESOURCE
    }
}

impl Am {
    #[inline(never)]
    fn note_other_message(&self, id: u8, len: usize) {
        sizes::count(&self.access.counters, id, len);
        if !quirks::carries_data(id) {
            self.receiver.traffic.expect_slow_reply();
        }
        if id == quirks::READY_TO_SEND {
            self.access.context.outgoing.add(1);
        }
    }

    pub(super) fn with_scratch<T>(&self, len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
        let mut buffer = self.scratch.take();
        buffer.resize(len.max(buffer.len()), 0);
        let outcome = work(&mut buffer[..len]);
        self.scratch.set(buffer);
        outcome
    }

    /// After a poll that found nothing.
    #[inline(never)]
    pub(super) fn prepare_soon(&self) {
        self.idle_polls_to_prepare
            .set(self.idle_polls_to_prepare.get() - 1);
        if self.idle_polls_to_prepare.get() == 0
            && let Some(ep) = self.to_prepare.take()
            && let Some(connection) = ep.state.connection.get()
        {
            self.idle_polls_to_prepare
                .set(match connection.sender.prepare() {
                    Preparation::GoesOn => 1,
                    Preparation::Later => PREWRITE_WAIT_POLLS,
                    Preparation::Finished => return,
                });
            self.to_prepare.set(Some(ep));
        }
    }
}

impl Drop for Am {
    fn drop(&mut self) {
        if !self.access.context.local.is_inherited() {
            self.block.keep_for_peers(self.receiver.close());
        }
    }
}
