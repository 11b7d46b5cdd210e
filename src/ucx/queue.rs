//! The `xpshm` domain: messages, and the one-sided operations that need a mapping.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::CStr;
use std::rc::Rc;
use std::sync::Arc;

use super::cost::Cost;
use super::descriptors::Descriptors;
use super::domain::Domain;
use super::ep::Ep;
use super::iface::Iface;
use super::sys::flags::{atomic_op, ep_op, iface, md};
use super::sys::{AtomicCaps, IfaceAttr, IfaceOps, IfaceParams, Status};
use super::{messages, one_sided};
use crate::error::{Error, Result};
use crate::os::span::Span;
use crate::transport::access::Access;
use crate::transport::counters::Counter;
use crate::transport::key::{Mappable, RemoteKey};
use crate::transport::peer::Peer;
use crate::transport::process::{Block, Process};
use crate::transport::queue::{Full, Geometry, MAX_MESSAGE, Receiver, Sender};
use crate::transport::wire::Address;

/// A sender that finds no room so many times in a row tells the receiver.
const STARVED_AFTER: u32 = 4096;

pub struct QueueDomain {
    receiver: Receiver,
    pub access: Access,
    pub descriptors: Descriptors,
    /// For callbacks that must not be given memory that can fault. Untouched until it is needed.
    pub bounce: Cell<Vec<u8>>,
    leaseholders: RefCell<Vec<Rc<Ep<Self>>>>,
    block: Block,
}

pub struct Link {
    /// Empty while a peer that has to be asked for its memory does not answer.
    connection: OnceCell<Connection>,
    refusals: Cell<u32>,
}

struct Connection {
    sender: Sender,
    peer: Arc<Peer>,
}

impl Connection {
    fn open(process: &'static Process, address: Address) -> Result<Self> {
        let peer = process.directory.find(process, address.process)?;
        let mailbox = peer.map(address.offset, address.len as usize)?;
        Ok(Self {
            sender: Sender::new(mailbox.into(), peer.our_witness)?,
            peer,
        })
    }
}

impl Ep<QueueDomain> {
    /// See [`Sender::send`].
    #[inline(always)]
    pub fn send(
        &self,
        label: u16,
        capacity: usize,
        fill: impl FnOnce(Span) -> Result<usize>,
    ) -> std::result::Result<usize, Status> {
        self.is_next()?;
        let connection = self.connection().ok_or(Status::NO_RESOURCE)?;
        let sent = match connection.sender.send(label, capacity, fill) {
            Ok(sent) => sent?,
            Err(Full) => {
                self.note_refusal(connection);
                return Err(Status::NO_RESOURCE);
            }
        };
        let state = &self.iface().state;
        state.access.counters.add(Counter::Queue, sent.len);
        if sent.must_wake {
            connection.peer.wake(self.address.offset);
        }
        if sent.leased {
            state.leaseholders.borrow_mut().push(self.shared());
        }
        Ok(sent.len)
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

impl Domain for QueueDomain {
    const NAME: &'static str = "xpshm";
    const CONFIG_PREFIX: &'static CStr = c"XPSHM_";
    const KIND: u32 = 1;
    const HOLDS_SETTINGS: bool = true;

    type Link = Link;

    fn memory_flags(process: &Process) -> u64 {
        md::ALLOC | md::NEED_RKEY | if process.xpmem.is_ok() { md::REG } else { 0 }
    }

    fn serves(key: &RemoteKey) -> bool {
        !matches!(key.mappable, Mappable::No)
    }

    fn describe(attr: &mut IfaceAttr) {
        attr.flags |= iface::AM_SHORT | iface::AM_BCOPY | iface::CB_SYNC | iface::ATOMIC_CPU;
        attr.flags |= iface::PUT_SHORT | iface::PUT_BCOPY | iface::GET_SHORT | iface::GET_BCOPY;
        (attr.am.max_short, attr.am.max_bcopy, attr.am.max_iov) =
            (MAX_MESSAGE, MAX_MESSAGE, usize::MAX);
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
        let overhead = match operation {
            Some(ep_op::AM_BCOPY | ep_op::AM_ZCOPY) => 10e-9,
            _ => 5e-9,
        };
        Cost {
            overhead,
            latency: 60e-9,
            bandwidth: 20e9,
        }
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
            bounce: Cell::default(),
            leaseholders: RefCell::new(Vec::with_capacity(32)),
            block,
        })
    }

    fn block(&self) -> &Block {
        &self.block
    }

    #[inline(always)]
    fn poll(iface: &Iface<Self>) -> usize {
        iface
            .state
            .receiver
            .poll(&|message| messages::deliver(iface, message))
    }

    fn tick(&self) {
        let keeps_lane = |ep: &Rc<Ep<Self>>| {
            ep.link
                .connection
                .get()
                .is_some_and(|connection| connection.sender.review_lease())
        };
        self.leaseholders.borrow_mut().retain(keeps_lane);
    }

    fn arm(&self) -> bool {
        self.receiver.arm()
    }

    fn connect(&self, process: &'static Process, address: Address) -> Result<Link> {
        let connection = match Connection::open(process, address) {
            Err(Error::NoAnswer) => OnceCell::new(),
            connection => OnceCell::from(connection?),
        };
        Ok(Link {
            connection,
            refusals: Cell::new(0),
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
        ep.iface()
            .state
            .leaseholders
            .borrow_mut()
            .retain(|holder| !Rc::ptr_eq(holder, ep));
    }
}
