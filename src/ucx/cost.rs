//! What we tell UCP that our operations cost. It ranks transports by this, and from it works out
//! where eager messages end and rendezvous begins.
#![allow(unsafe_code)]

use super::boundary::{Fields, status};
use super::domain::Domain;
use super::iface::Iface;
use super::release::PerfField;
use super::sys::flags::{ep_op, perf_attr_field as field};
use super::sys::{PerfAttr, Status};

/// In seconds, and bytes a second.
#[derive(Clone, Copy)]
pub struct Cost {
    pub overhead: f64,
    pub latency: f64,
    pub bandwidth: f64,
}

impl Cost {
    /// Just enough dearer to lose a tie.
    pub fn runner_up(self) -> Self {
        Self {
            overhead: self.overhead * 1.1,
            bandwidth: self.bandwidth * 0.9,
            ..self
        }
    }
}

/// What an interface reports.
pub fn of<D: Domain>(iface: &Iface<D>, operation: Option<u32>) -> Cost {
    let cost = D::cost(iface.process, operation);
    if D::HAS_MESSAGES && iface.plugin.neighbours().stage_for_gpu {
        // Behind sysv and posix, even if only one end has a GPU, and still ahead of any network.
        return Cost {
            overhead: cost.overhead.max(150e-9),
            bandwidth: 10e9,
            ..cost
        };
    }
    cost
}

/// The cost of an operation, which UCP's new protocols go by. Without one, the interface's own
/// figures, by which UCP picks transports and its old protocols switch to rendezvous.
pub fn of_queue(operation: Option<u32>) -> Cost {
    let (overhead, latency, bandwidth) = match operation {
        // All three kinds of message take one copy, but UCP adds one of its own to all but `am_zcopy`.
        // An overhead that outweighs it leaves to `am_short` all that fits, and makes `am_zcopy`
        // the choice for the fragments of the rest.
        Some(ep_op::AM_ZCOPY) => (1.7e-6, 60e-9, 20e9),
        Some(ep_op::AM_BCOPY) => (1.75e-6, 60e-9, 20e9),
        Some(_) => (5e-9, 60e-9, 20e9),
        // Given any latency, the old protocols use rendezvous for all that outgrows one message. So
        // it is counted as the overhead of both ends, which ranks us between `self` and `posix`.
        None => (30e-9, 0.0, 20e9),
    };
    Cost {
        overhead,
        latency,
        bandwidth,
    }
}

/// As [`of_queue`]. UCP takes eager messages to run at 3 GB/s, where the queue does 7 to 40, so the
/// true start-up cost of a microsecond would bring in rendezvous far too early. These figures put
/// the switch where the two were measured to meet: about 30 KiB for mapped memory, and 100 KiB for
/// `process_vm_*`. The old protocols get only to 80 KiB, as more would rank us below knem.
pub fn of_zcopy(has_xpmem: bool, operation: Option<u32>) -> Cost {
    let (overhead, latency, bandwidth) = match (has_xpmem, operation) {
        (true, Some(_)) => (4e-6, 60e-9, 40e9),
        (true, None) => (1e-6, 60e-9, 40e9),
        (false, Some(_)) => (20e-6, 60e-9, 24e9),
        (false, None) => (1e-6, 9.2e-6, 36e9),
    };
    Cost {
        overhead,
        latency,
        bandwidth,
    }
}

pub unsafe extern "C" fn estimate_perf<D: Domain>(iface: &Iface<D>, attr: *mut PerfAttr) -> Status {
    status(|| {
        // SAFETY: UCX passes its release's struct, which starts like ours.
        let start = unsafe { &mut *attr };
        let wanted = start.field_mask;
        let cost = of(
            iface,
            (wanted & field::OPERATION != 0).then_some(start.operation),
        );
        let bandwidth = [cost.bandwidth, 0.0];
        for (flag, place, value) in [
            (
                field::SEND_PRE_OVERHEAD,
                &mut start.send_pre_overhead,
                cost.overhead,
            ),
            (
                field::SEND_POST_OVERHEAD,
                &mut start.send_post_overhead,
                0.0,
            ),
            (
                field::RECV_OVERHEAD,
                &mut start.recv_overhead,
                cost.overhead,
            ),
        ] {
            if wanted & flag != 0 {
                *place = value;
            }
        }
        if wanted & field::BANDWIDTH != 0 {
            start.bandwidth = bandwidth;
        }

        let layout = iface.plugin.release.perf;
        let last = layout.flags.unwrap_or(layout.max_inflight_eps);
        // SAFETY: the release's struct ends with that field.
        let rest = unsafe { Fields::at(attr.cast(), last.offset + 8) };
        let offset = |field: Option<PerfField>| {
            field
                .filter(|field| wanted & 1 << field.bit != 0)
                .map(|field| field.offset)
        };
        offset(layout.path_bandwidth).inspect(|&at| rest.set(at, bandwidth));
        offset(Some(layout.latency)).inspect(|&at| rest.set(at, [cost.latency, 0.0]));
        offset(Some(layout.max_inflight_eps)).inspect(|&at| rest.set(at, usize::MAX));
        offset(layout.flags).inspect(|&at| rest.set(at, 0u64));
        Ok(())
    })
}
