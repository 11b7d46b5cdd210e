//! How the component with messages appears to UCX.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::Arc;

use nix::errno::Errno;

use super::descriptors::Descriptors;
use super::held::Then;
use super::state::{Am, Connection, EpState};
use super::{one_sided, packed, receive, send};
use crate::am::{Geometry, MAX_IN_RING, MAX_PAYLOAD, Receiver};
use crate::cpu::tuning::{FRAGMENTS_BETWEEN_POLLS, MAILBOX_PADDING_BYTES};
use crate::error::{Error, Result};
use crate::os::guard::Cover;
use crate::os::host::{page_size, random};
use crate::peer::wire::Address;
use crate::rma::access::Access;
use crate::rma::remote_key::{Mappable, RemoteKey};
use crate::runtime::Runtime;
use crate::ucx::abi::flags::{atomic_op, iface, iface_param_field, md};
use crate::ucx::abi::{AtomicCaps, Function, IfaceAttr, IfaceOps, IfaceParams, Status, library};
use crate::ucx::base::cost::{self, Cost};
use crate::ucx::base::objects::{Ep, Iface};
use crate::ucx::base::pending::{Notice, Request};
use crate::ucx::base::transport::{Completions, Endpoints, Interface, Offer};
use crate::ucx::plugin::Node;
use crate::ucx::quirks;

const SET_UP_BYTES: usize = 56 << 10;

impl Offer for Am {
    const NAME: &'static str = "xpshm";
    const CONFIG_PREFIX: &'static CStr = c"XPSHM_";
    const KIND: u32 = 1;
    const HAS_MESSAGES: bool = true;

    fn memory_flags(node: Node) -> u64 {
        md::ALLOC | md::NEED_RKEY | if node.uses_xpmem { md::REG } else { 0 }
    }

    fn accepts(_: &Runtime, key: &mut RemoteKey) -> bool {
        // The shortest path has no time to cover itself.
        if matches!(key.mappable, Mappable::Arena(_)) && Cover::enter().outlasts_itself() {
            key.allow_direct();
        }
        !matches!(key.mappable, Mappable::No)
    }

    fn describe(attr: &mut IfaceAttr) {
        attr.flags |= iface::AM_SHORT | iface::AM_BCOPY | iface::AM_ZCOPY | iface::CB_SYNC;
        attr.flags |= iface::PUT_SHORT | iface::PUT_BCOPY | iface::GET_SHORT | iface::GET_BCOPY;
        attr.flags |= iface::ATOMIC_CPU;
        (attr.am.max_short, attr.am.max_bcopy) = (send::MAX_SHORT, quirks::MAX_BCOPY);
        (attr.am.max_zcopy, attr.am.max_hdr) = (MAX_PAYLOAD, MAX_PAYLOAD);
        attr.am.max_iov = quirks::MAX_IOV;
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

    fn cost(node: Node, operation: Option<u32>) -> Cost {
        let cost = cost::of_messages(node.switch_points, operation);
        if node.neighbours.stage_for_gpu {
            cost.behind_ucx()
        } else {
            cost
        }
    }

    fn add_operations(ops: &mut IfaceOps) {
        send::add_operations(ops);
        ops.ep_am_bcopy = packed::am_bcopy as Function;
        one_sided::add_operations(ops);
    }
}

impl Interface for Am {
    fn open(runtime: &Arc<Runtime>, _: Node, params: &IfaceParams) -> Result<Self> {
        let (local, settings) = (runtime.local(), &runtime.local().settings);
        let geometry = Geometry {
            fastboxes: settings.lanes,
            slots: settings.slots,
            large_cells: settings.cells,
        };
        let padding = random() as usize % MAILBOX_PADDING_BYTES / page_size() * page_size();
        let block = local.arena.allocate(geometry.bytes() + padding)?;
        // A failed allocation would abort, so the room for those that follow is asked for first.
        let (mut scratch, len) = (Vec::new(), one_sided::MAX_BCOPY.max(MAX_IN_RING));
        (scratch.try_reserve_exact(len + SET_UP_BYTES))
            .map_err(|_| Error::System("allocating memory", Errno::ENOMEM))?;
        scratch.shrink_to(len);
        let address = local.address_of(&block, Self::KIND);
        let names = (local.id.token, address.serial);
        let receiver = Receiver::new(block.mapping(), geometry, names, settings.max_unexpected, 0);
        runtime.prepare_for_messages();
        Ok(Self {
            descriptors: Descriptors::new(params, &receiver.backlog)?,
            receiver,
            access: Access::new(&runtime.context),
            scratch: Cell::new(scratch),
            to_prepare: Cell::new(None),
            idle_polls_to_prepare: Cell::new(0),
            belongs_to_ucp: params.field_mask & iface_param_field::ERR_HANDLER != 0
                && library::is_in_libucp(params.err_handler),
            fragments_until_poll: Cell::new(u32::MAX),
            address,
            block,
        })
    }

    fn address(&self) -> Address {
        self.address
    }

    #[inline(always)]
    fn poll(iface: &Iface<Self>) -> usize {
        let state = &iface.state;
        let count = state
            .receiver
            .poll(&|message| receive::deliver(iface, message));
        if count == 0 && state.idle_polls_to_prepare.get() > 0 {
            state.prepare_soon();
        }
        state.fragments_until_poll.set(match count {
            0 => u32::MAX,
            _ => FRAGMENTS_BETWEEN_POLLS,
        });
        count
    }

    fn is_poll_due(&self) -> bool {
        self.fragments_until_poll.get() == 0
    }

    #[inline(always)]
    fn quick_polls(&self) -> u32 {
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

    #[inline(always)]
    fn poll_quickly(iface: &Iface<Self>) -> usize {
        #[inline(never)]
        fn poll_all(iface: &Iface<Am>) -> usize {
            iface.end_quick_polls();
            Am::poll(iface)
        }
        if iface.state.receiver.scans_several() {
            return poll_all(iface);
        }
        if iface.state.receiver.awaits_reply() {
            iface.prefetch_handler(quirks::EAGER_ONLY);
        }
        iface.state.receiver.poll_watched(
            #[inline(always)]
            |message| receive::deliver(iface, message),
        )
    }

    #[cold]
    fn beat(&self) {
        if self.receiver.beat() {
            (self.access.context.local.wakeups).wake_own(self.address.offset);
        }
    }

    fn tick(&self) {
        self.receiver.tick();
        self.descriptors.shrink();
        let context = &self.access.context;
        context.outgoing.forget();
        context.stager.tick();
        if self.receiver.traffic.is_crowded() && !context.local.is_inherited() {
            context.stager.rest(&context.local);
        }
        self.access.tidy();
    }

    fn arm(&self) -> bool {
        self.receiver.arm()
    }
}

impl Endpoints for Am {
    fn connect(&self, address: Address) -> Result<EpState> {
        let state = EpState::default();
        match Connection::open(&self.access, address) {
            Ok(connection) => _ = state.connection.set(connection),
            Err(error) if quirks::may_connect_later(error) || error.is_want_of_descriptors() => {}
            Err(error) => return Err(error),
        }
        (self.receiver.traffic).note_peers(self.access.context.directory.len());
        Ok(state)
    }

    fn check(ep: &Ep<Self>) -> Result<()> {
        (ep.connection().is_none_or(Connection::is_open))
            .then_some(())
            .ok_or(Error::PeerGone)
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

    /// UCP's keep-alive starts only once a peer has answered, so one that goes before it has read our
    /// first message must be noticed here.
    fn review(ep: &Ep<Self>) {
        if ep.pending.is_empty() {
            (ep.state.fragments).finish(&ep.iface().state.access.counters);
        }
        let Some(connection @ Connection { sender, .. }) = ep.state.connection.get() else {
            return;
        };
        if connection.is_open() {
            return sender.review();
        }
        if sender.is_unheard() {
            ep.fail(Error::PeerGone);
        }
        connection.let_go();
    }

    fn disconnect(ep: &Ep<Self>) {
        (ep.state.fragments).finish(&ep.iface().state.access.counters);
        if let Some(connection) = ep.state.connection.get() {
            connection.sender.give_back_fastbox();
        }
        ep.iface().state.to_prepare.take();
    }
}

/// A message has arrived when its call returns. Only those that are [held](super::held) complete later.
impl Completions for Am {
    fn is_busy(ep: &Ep<Self>) -> bool {
        !ep.state.held.is_empty()
    }

    fn advance(ep: &Ep<Self>) -> usize {
        if ep.is_working().is_err() {
            Self::hurry(ep);
        }
        let finish = |then| match then {
            Then::Complete(notice) => notice.fire(Status::OK),
            Then::Resume(request) => ep.pending.push_back(request),
        };
        std::iter::from_fn(|| ep.state.held.take_due())
            .map(finish)
            .count()
    }

    /// Nobody wakes us when a ticket is redeemed.
    fn arm_completions(ep: &Ep<Self>) -> bool {
        ep.state.held.is_empty()
    }

    fn hurry(ep: &Ep<Self>) {
        ep.state
            .held
            .release_all(|request| ep.pending.push_back(request));
    }

    fn notify_when_idle(ep: &Ep<Self>, notice: Notice) {
        ep.state.held.push(None, Then::Complete(notice));
    }

    fn park(ep: &Ep<Self>, request: Request) -> Option<Request> {
        ep.state.held.park(request)
    }
}
