//! The `xpshm` domain: messages, and the one-sided operations that need a mapping.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::CStr;
use std::rc::Rc;
use std::sync::Arc;

use super::cost::{self, Cost};
use super::descriptors::Descriptors;
use super::domain::Domain;
use super::ep::Ep;
use super::iface::Iface;
use super::sys::flags::{atomic_op, iface, md};
use super::sys::{AtomicCaps, IfaceAttr, IfaceOps, IfaceParams, Status};
use super::wireup::may_connect_later;
use super::{messages, one_sided};
use crate::am::{Contents, Full, Geometry, MAX_MESSAGE, Preparation, Receiver, SendParams, Sender};
use crate::error::{Error, Result};
use crate::peer::remote::Peer;
use crate::peer::wire::Address;
use crate::report::counters::Counter;
use crate::rma::access::Access;
use crate::rma::key::{Mappable, RemoteKey};
use crate::runtime::{Block, Process};
use crate::span::Span;

/// Any number works, but UCP puts an array of this length on its stack, and asserts that it is short.
const MAX_IOV: usize = 16;
/// UCP lets an active message's header be nearly this long, and for `am_zcopy` copies it unchecked to
/// a buffer of 8 KiB (`UCX_SEG_SIZE`).
const MAX_BCOPY: usize = 8 << 10;
/// A sender that finds no room so many times in a row tells the receiver.
const STARVED_AFTER: u32 = 4096;
/// Each look at how far the receiver has read takes a cache line from it.
const IDLE_POLLS_FOR_ROOM: u8 = 64;

pub struct QueueDomain {
    receiver: Receiver,
    pub access: Access,
    pub descriptors: Descriptors,
    /// Untouched until it is needed.
    bounce: Cell<Vec<u8>>,
    /// The endpoint whose ring is made ready for its next message, after some idle polls.
    to_prepare: Cell<Option<Rc<Ep<Self>>>>,
    idle_polls_to_prepare: Cell<u8>,
    /// Endpoints that hold a lane, or whose last message may not have been handled.
    reviewed: RefCell<Vec<Rc<Ep<Self>>>>,
    block: Block,
}

pub struct Link {
    /// Empty while a peer that has to be asked for its memory does not answer.
    connection: OnceCell<Connection>,
    refusals: Cell<u32>,
    /// How many more buffered messages are expected to be long.
    pub likely_long_packs: Cell<u8>,
}

pub struct Connection {
    sender: Sender,
    peer: Arc<Peer>,
}

impl Connection {
    fn open(process: &'static Process, address: Address) -> Result<Self> {
        let peer = process.directory.find(process, address.process)?;
        let mailbox = peer.map(address.offset, address.len as usize)?;
        Ok(Self {
            sender: Sender::new(mailbox.into(), peer.our_owner_id, process.settings.distant)?,
            peer,
        })
    }
}

impl Ep<QueueDomain> {
    /// See [`Sender::send`].
    #[inline(always)]
    pub fn send(
        &self,
        draft: SendParams,
        contents: impl Contents,
    ) -> std::result::Result<usize, Status> {
        self.takes_message()?;
        let connection = self.connection().ok_or(Status::NO_RESOURCE)?;
        self.send_over(connection, draft, contents)
    }

    /// The connection, if nothing stands between a message and a slot of its lane.
    #[inline(always)]
    pub fn clear_way(&self) -> Option<&Connection> {
        let connection = self.link.connection.get()?;
        (connection.sender.has_slot_at_hand() && self.is_unhindered() && !self.iface().traces())
            .then_some(connection)
    }

    #[inline(always)]
    pub fn send_over(
        &self,
        connection: &Connection,
        draft: SendParams,
        contents: impl Contents,
    ) -> std::result::Result<usize, Status> {
        let state = &self.iface().state;
        let sent = match connection
            .sender
            .send(&state.receiver.pace, draft, contents)
        {
            Ok(sent) => sent?,
            Err(Full) => {
                self.note_refusal(connection);
                return Err(Status::NO_RESOURCE);
            }
        };
        state.access.counters.add(Counter::Queue, sent.len);
        if sent.past_caches {
            state.access.counters.add(Counter::Uncached, sent.len);
        }
        if sent.must_wake {
            connection.peer.wake(self.address.offset);
        }
        if sent.needs_review {
            state.reviewed.borrow_mut().push(self.shared());
        }
        if sent.worth_preparing {
            self.prepare_when_idle();
        }
        Ok(sent.len)
    }

    #[inline(never)]
    fn prepare_when_idle(&self) {
        let state = &self.iface().state;
        state.to_prepare.set(Some(self.shared()));
        state.idle_polls_to_prepare.set(1);
        self.iface().end_glances();
    }

    /// Returns whether it needs another review. UCP's keep-alive starts only once a peer has
    /// answered, so one that goes before it has read our first message must be noticed here.
    fn review(&self) -> bool {
        let Some(Connection { sender, .. }) = self.link.connection.get() else {
            return false;
        };
        match QueueDomain::check(self) {
            Ok(()) => return sender.review(),
            Err(error) if sender.is_unheard() => self.fail(error),
            Err(_) => {}
        }
        // It stays listed, as a message that is sent later would not list it again.
        self.is_working().is_ok()
    }

    #[inline(always)]
    fn connection(&self) -> Option<&Connection> {
        self.link.connection.get().or_else(|| self.connect_late())
    }

    #[cold]
    fn connect_late(&self) -> Option<&Connection> {
        match Connection::open(self.iface().process, self.address) {
            Ok(connection) => return Some(self.link.connection.get_or_init(|| connection)),
            Err(Error::NoAnswer) => {}
            Err(_) => self.fail(Error::PeerGone),
        }
        None
    }

    /// A full queue is where a dead receiver would hang us, and where dead senders would.
    #[inline(never)]
    fn note_refusal(&self, connection: &Connection) {
        QueueDomain::check(self).unwrap_or_else(|error| self.fail(error));
        self.link
            .refusals
            .set(self.link.refusals.get().wrapping_add(1));
        if self.link.refusals.get().is_multiple_of(STARVED_AFTER)
            && connection.sender.report_starvation()
        {
            connection.peer.wake(self.address.offset);
        }
    }
}

impl QueueDomain {
    /// Lends private memory, for a callback that is not to be given the shared.
    pub fn with_bounce<T>(&self, len: usize, work: impl FnOnce(Span) -> T) -> T {
        let mut buffer = self.bounce.take();
        buffer.resize(len.max(buffer.len()), 0);
        let outcome = work(Span::of_mut(&mut buffer[..len]));
        self.bounce.set(buffer);
        outcome
    }

    #[inline(never)]
    fn prepare_soon(&self) {
        self.idle_polls_to_prepare
            .set(self.idle_polls_to_prepare.get() - 1);
        if self.idle_polls_to_prepare.get() == 0
            && let Some(ep) = self.to_prepare.take()
            && let Some(connection) = ep.link.connection.get()
        {
            self.idle_polls_to_prepare
                .set(match connection.sender.prepare() {
                    Preparation::GoesOn => 1,
                    Preparation::Blocked => IDLE_POLLS_FOR_ROOM,
                    Preparation::Finished => return,
                });
            self.to_prepare.set(Some(ep));
        }
    }
}

impl Drop for QueueDomain {
    fn drop(&mut self) {
        if !self.access.process.is_inherited() {
            self.block.spare(self.receiver.close());
        }
    }
}

impl Domain for QueueDomain {
    const NAME: &'static str = "xpshm";
    const CONFIG_PREFIX: &'static CStr = c"XPSHM_";
    const KIND: u32 = 1;
    const HOLDS_SETTINGS: bool = true;
    const PREFERS_WINDOWS: bool = true;
    const HAS_MESSAGES: bool = true;

    type Link = Link;

    fn memory_flags(process: &Process) -> u64 {
        md::ALLOC | md::NEED_RKEY | if process.xpmem.is_ok() { md::REG } else { 0 }
    }

    fn serves(_: &'static Process, key: &RemoteKey) -> bool {
        !matches!(key.mappable, Mappable::No)
    }

    fn describe(attr: &mut IfaceAttr) {
        attr.flags |= iface::AM_SHORT | iface::AM_BCOPY | iface::CB_SYNC | iface::ATOMIC_CPU;
        attr.flags |= iface::AM_ZCOPY;
        attr.flags |= iface::PUT_SHORT | iface::PUT_BCOPY | iface::GET_SHORT | iface::GET_BCOPY;
        (attr.am.max_short, attr.am.max_bcopy, attr.am.max_iov) = (MAX_MESSAGE, MAX_BCOPY, MAX_IOV);
        (attr.am.max_zcopy, attr.am.max_hdr) = (MAX_MESSAGE, MAX_MESSAGE);
        for caps in [&mut attr.put, &mut attr.get] {
            (caps.max_short, caps.max_bcopy) = (u32::MAX as usize, one_sided::MAX_BCOPY);
        }
        let op_flags =
            1 << atomic_op::ADD | 1 << atomic_op::AND | 1 << atomic_op::OR | 1 << atomic_op::XOR;
        attr.atomic32 = AtomicCaps {
            op_flags,
            fop_flags: op_flags | 1 << atomic_op::SWAP | 1 << atomic_op::CSWAP,
        };
        attr.atomic64 = attr.atomic32;
    }

    fn cost(_: &Process, operation: Option<u32>) -> Cost {
        cost::of_queue(operation)
    }

    fn add_operations(ops: &mut IfaceOps) {
        messages::add_operations(ops);
        one_sided::add_operations(ops);
    }

    fn open(process: &'static Process, params: &IfaceParams) -> Result<Self> {
        let settings = &process.settings;
        let geometry = Geometry {
            lanes: settings.lanes,
            slots: settings.slots,
            large_cells: settings.cells,
        };
        let (block, mapping) = process.share(geometry.bytes())?;
        Ok(Self {
            receiver: Receiver::new(mapping.into(), geometry, process.id.token, 0),
            access: Access::new(process),
            descriptors: Descriptors::new(params)?,
            bounce: Cell::new(Vec::with_capacity(one_sided::MAX_BCOPY)),
            to_prepare: Cell::new(None),
            idle_polls_to_prepare: Cell::new(0),
            reviewed: RefCell::new(Vec::with_capacity(256)),
            block,
        })
    }

    fn block(&self) -> &Block {
        &self.block
    }

    #[inline(always)]
    fn poll(iface: &Iface<Self>) -> usize {
        let state = &iface.state;
        let count = state
            .receiver
            .poll(&|message| messages::deliver(iface, message));
        if count == 0 && state.idle_polls_to_prepare.get() > 0 {
            state.prepare_soon();
        }
        count
    }

    #[inline(always)]
    fn poll_briefly(iface: &Iface<Self>) -> Option<usize> {
        iface.state.receiver.poll_watched(
            #[inline(always)]
            |message| messages::deliver(iface, message),
        )
    }

    #[inline(always)]
    fn glances(&self) -> u32 {
        if self.idle_polls_to_prepare.get() > 0 {
            0
        } else {
            self.receiver.focus()
        }
    }

    #[inline(always)]
    fn looks_idle(&self) -> bool {
        self.receiver.looks_idle()
    }

    #[cold]
    fn beat(&self) {
        if self.receiver.cool() {
            self.block.wake();
        }
    }

    fn tick(&self) {
        self.reviewed.borrow_mut().retain(|ep| ep.review());
    }

    fn arm(&self) -> bool {
        self.receiver.arm()
    }

    fn connect(&self, process: &'static Process, address: Address) -> Result<Link> {
        let connection = match Connection::open(process, address) {
            Err(error) if may_connect_later(error) => OnceCell::new(),
            connection => OnceCell::from(connection?),
        };
        Ok(Link {
            connection,
            refusals: Cell::new(0),
            likely_long_packs: Cell::new(0),
        })
    }

    fn check(ep: &Ep<Self>) -> Result<()> {
        match ep.connection() {
            Some(Connection { sender, peer }) if !peer.is_alive() || !sender.is_open() => {
                Err(Error::PeerGone)
            }
            _ => Ok(()),
        }
    }

    fn has_room(ep: &Ep<Self>) -> bool {
        ep.connection().is_some_and(|connection| {
            let has_room = connection.sender.has_room();
            if !has_room {
                ep.note_refusal(connection);
            }
            has_room
        })
    }

    fn disconnect(ep: &Rc<Ep<Self>>) {
        if let Some(connection) = ep.link.connection.get() {
            connection.sender.return_lane();
        }
        let state = &ep.iface().state;
        state.to_prepare.take();
        state
            .reviewed
            .borrow_mut()
            .retain(|other| !Rc::ptr_eq(other, ep));
    }
}
