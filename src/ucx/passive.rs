//! An interface that carries nothing. It has two uses.
//!
//! As the `xpshm_decoy` component, it keeps UCX's own xpmem transport from taking large messages. UCP
//! gives each endpoint one lane for `rkey_ptr`, and whenever a key is good for that lane it makes the copy
//! by itself. The decoy wins the lane and registers no kind of memory, so UCP goes on to zero-copy.
//! Towards a peer without the plugin the lane stays with xpmem.
//!
//! It also stands in for an interface that could not be set up, where an error would fail the worker.

use std::ffi::CStr;
use std::sync::Arc;

use super::abi::flags::md;
use super::abi::{IfaceAttr, IfaceOps, IfaceParams};
use super::base::cost::{self, Cost};
use super::base::objects::{Ep, Iface, State};
use super::base::transport::{Completions, Endpoints, Interface, Offer};
use super::plugin::Node;
use crate::error::Result;
use crate::peer::wire::Address;
use crate::rma::remote_key::{ErrorMode, RemoteKey};
use crate::runtime::Runtime;

pub struct Passive {
    address: Address,
}

impl State for Passive {
    type EpState = ();
}

impl Offer for Passive {
    const NAME: &'static str = "xpshm_decoy";
    const CONFIG_PREFIX: &'static CStr = c"XPSHM_DECOY_";
    const KIND: u32 = 4;
    const TAKES_RKEY_PTR_LANE: bool = true;

    /// Without XPMEM of our own, UCX's is the better path.
    fn is_offered(node: Node) -> bool {
        node.neighbours.have_xpmem && node.uses_xpmem
    }

    /// By default xpmem stays out of peer-failure mode too.
    fn error_mode(_: Node) -> ErrorMode {
        ErrorMode::None
    }

    fn memory_flags(_: Node) -> u64 {
        md::REG | md::NEED_RKEY | md::RKEY_PTR
    }

    fn accepts(_: &Runtime, _: &mut RemoteKey) -> bool {
        false
    }

    fn describe(_: &mut IfaceAttr) {}

    /// The old protocols take the switch to rendezvous from this lane.
    fn cost(node: Node, operation: Option<u32>) -> Cost {
        cost::of_zcopy(node.switch_points, true, operation)
    }

    fn add_operations(_: &mut IfaceOps) {}
}

impl Interface for Passive {
    fn open(runtime: &Arc<Runtime>, _: Node, _: &IfaceParams) -> Result<Self> {
        let address = runtime.local().address_without_memory(Self::KIND);
        Ok(Self { address })
    }

    fn address(&self) -> Address {
        self.address
    }

    fn poll(_: &Iface<Self>) -> usize {
        0
    }

    fn looks_idle(&self) -> bool {
        true
    }
}

impl Endpoints for Passive {
    fn connect(&self, _: Address) -> Result<()> {
        Ok(())
    }

    fn check(_: &Ep<Self>) -> Result<()> {
        Ok(())
    }

    fn has_room(_: &Ep<Self>) -> bool {
        true
    }
}

impl Completions for Passive {}
