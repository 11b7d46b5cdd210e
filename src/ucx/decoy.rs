//! The `xpshm_decoy` domain, which keeps UCX's own xpmem transport from taking large messages.
//!
//! UCP gives each endpoint one lane for `rkey_ptr`. Whenever a message's key is good for that lane,
//! it makes the copy by itself, whatever else is on offer. This domain wins the lane, and registers
//! no kind of memory. So no key is good for it, and UCP goes on to zero-copy. Towards a peer without
//! the plugin the lane stays with xpmem.

use std::ffi::CStr;
use std::rc::Rc;

use super::cost::{self, Cost};
use super::domain::Domain;
use super::ep::Ep;
use super::iface::Iface;
use super::neighbours::Neighbours;
use super::sys::flags::md;
use super::sys::{IfaceAttr, IfaceOps, IfaceParams};
use crate::error::Result;
use crate::peer::wire::Address;
use crate::rma::key::{ErrorMode, RemoteKey};
use crate::runtime::{Block, Process};

pub struct DecoyDomain {
    /// Never touched. It gives the interface an address.
    block: Block,
}

impl Domain for DecoyDomain {
    const NAME: &'static str = "xpshm_decoy";
    const CONFIG_PREFIX: &'static CStr = c"XPSHM_DECOY_";
    const KIND: u32 = 4;
    const HOLDS_SETTINGS: bool = false;
    const PREFERS_WINDOWS: bool = false;
    const TAKES_RKEY_PTR_LANE: bool = true;

    type Link = ();

    /// Without XPMEM of our own, UCX's is the better path.
    fn is_offered(process: &Process, neighbours: Neighbours) -> bool {
        neighbours.have_xpmem && process.xpmem.is_ok()
    }

    /// By default xpmem stays out of peer-failure mode too.
    fn caution(_: &Process) -> ErrorMode {
        ErrorMode::None
    }

    fn memory_flags(_: &Process) -> u64 {
        md::REG | md::NEED_RKEY | md::RKEY_PTR
    }

    fn serves(_: &'static Process, _: &RemoteKey) -> bool {
        false
    }

    fn describe(_: &mut IfaceAttr) {}

    /// The old protocols take the switch to rendezvous from this lane.
    fn cost(_: &Process, operation: Option<u32>) -> Cost {
        cost::of_zcopy(true, operation)
    }

    fn add_operations(_: &mut IfaceOps) {}

    fn open(process: &'static Process, _: &IfaceParams) -> Result<Self> {
        let (block, _) = process.share(1)?;
        Ok(Self { block })
    }

    fn block(&self) -> &Block {
        &self.block
    }

    fn poll(_: &Iface<Self>) -> usize {
        0
    }

    fn glances(&self) -> u32 {
        u32::MAX
    }

    fn looks_idle(&self) -> bool {
        true
    }

    fn tick(&self) {}

    fn arm(&self) -> bool {
        true
    }

    fn connect(&self, _: &'static Process, _: Address) -> Result<()> {
        Ok(())
    }

    fn check(_: &Ep<Self>) -> Result<()> {
        Ok(())
    }

    fn has_room(_: &Ep<Self>) -> bool {
        true
    }

    fn disconnect(_: &Rc<Ep<Self>>) {}
}
